"""What a `fit` needs to go on exactly, and Lightning leaves out of its checkpoints."""
