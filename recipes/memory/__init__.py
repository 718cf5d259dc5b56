"""`msprof-cli memory`."""
