"""DeepSpeed's checkpoint folders: saved, loaded, resharded and consolidated."""
