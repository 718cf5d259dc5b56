"""`msprof-cli timeline`."""
