"""Finding profiles under a path, and one module per format that yields the vendor-neutral model."""
