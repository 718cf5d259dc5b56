"""The click group and the options that commands share. Nothing here imports pandas at start-up."""
