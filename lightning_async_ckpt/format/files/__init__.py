"""File layouts: how the records of a snapshot become the bytes of a file. None of this needs torch."""
