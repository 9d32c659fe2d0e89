"""The life of a training run, for every framework."""
