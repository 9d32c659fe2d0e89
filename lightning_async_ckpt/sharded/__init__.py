"""Checkpoints of which each rank saves a part."""
