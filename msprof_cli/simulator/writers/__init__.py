"""Writing a simulated job in the formats of real profilers."""
