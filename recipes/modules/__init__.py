"""The `modules` recipe."""
