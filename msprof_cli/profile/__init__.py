"""From traces to the small tables that recipes work on: per rank in a worker, then merged in the driver."""
