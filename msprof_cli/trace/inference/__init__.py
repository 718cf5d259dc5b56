"""The layers of a transformer, read from the order of its kernels. docs/structure.md describes the method."""
