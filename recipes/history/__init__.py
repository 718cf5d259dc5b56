"""The `history` recipe."""
