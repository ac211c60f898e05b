"""Matches the ranks' calls by name, and runs them on a thread. It knows no framework."""
