"""Parallel, verified reads."""
