"""The loggers of a restarted run go on with the log that it has."""
