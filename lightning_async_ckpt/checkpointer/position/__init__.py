"""The RNG state and the place in the data, which make a resume exact."""
