"""Which experiment a folder holds, which job owns it, and which of its checkpoints stay."""
