"""The `cluster` recipe."""
