"""The `calibrate` recipe."""
