"""What a kernel should cost on a chip."""
