"""Starts and watches the local ranks of `accl bench`, `accl tune` and `accl doctor`."""
