"""Times are whole nanoseconds. This stands apart from the model, so that reading a database needs no pandas."""

NO_TIME = -(2**62)
