"""Signals and other requests to save and stop, under each launcher."""
