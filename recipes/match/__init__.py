"""The `match` recipe."""
