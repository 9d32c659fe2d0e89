"""Checkpoints of many files, written by many ranks, committed through storage alone."""
