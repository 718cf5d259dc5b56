"""The tables as DataFrames, for the readers that still build those."""
