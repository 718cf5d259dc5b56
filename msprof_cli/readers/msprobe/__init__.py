"""What msprobe dumps: each call's arguments and values, with no times."""
