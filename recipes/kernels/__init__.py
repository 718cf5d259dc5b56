"""`msprof_cli.kernels`, which has no command."""
