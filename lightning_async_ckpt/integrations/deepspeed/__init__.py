"""The adapter for a DeepSpeed engine without Lightning."""
