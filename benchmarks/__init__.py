"""Whole-process benchmarks. Run them with `make bench`."""
