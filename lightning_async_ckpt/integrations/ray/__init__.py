"""The adapter for Ray Train, with or without Lightning."""
