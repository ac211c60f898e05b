"""Measures which rules suit a group, and stores them in a profile."""
