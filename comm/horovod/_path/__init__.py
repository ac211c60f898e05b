"""`accl run` puts this folder on PYTHONPATH."""
