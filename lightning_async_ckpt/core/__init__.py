"""The saver, which knows no framework and no training loop."""
