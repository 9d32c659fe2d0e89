"""When to save. Pure state machines, without I/O."""
