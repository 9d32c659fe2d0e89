"""Saves of a model in training, also those that a script makes by itself."""
