"""The `inspect` recipe."""
