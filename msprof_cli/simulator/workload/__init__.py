"""A job as the host records it, and its course in time on every rank."""
