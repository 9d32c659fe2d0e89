"""The model in a checkpoint of any kind, without its optimizer."""
