"""`accl doctor`: checks a machine, or the ranks of a job, and says what to change."""
