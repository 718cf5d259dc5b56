"""Single operators, with their checks, values and kernels."""
