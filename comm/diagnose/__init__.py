"""Explains a job by its ranks' records, for `accl verdict` and `accl top`."""
