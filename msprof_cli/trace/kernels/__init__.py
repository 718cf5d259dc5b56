"""How many FLOPs and bytes an op of a given shape needs. docs/efficiency.md gives the formulas and their limits."""
