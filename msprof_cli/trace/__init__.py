"""The vendor-neutral model of one rank, and pure passes over it."""
