"""The `simulate` recipe."""
