"""One folder per analysis: a plain function that returns a `Report`, and a thin click command."""
