"""Finds out how a machine joins its GPUs, CPUs and NICs."""
