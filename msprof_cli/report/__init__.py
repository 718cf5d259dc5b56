"""`Report`, and one writer per output format. Writers know no recipe."""
