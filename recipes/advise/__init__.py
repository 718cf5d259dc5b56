"""`msprof-cli advise`."""
