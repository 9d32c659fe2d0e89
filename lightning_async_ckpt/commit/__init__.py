"""How a checkpoint of many files becomes current, and how checkpoints and their litter go."""
