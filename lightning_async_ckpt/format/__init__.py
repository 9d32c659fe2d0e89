"""What lies in a store, and how to read and check it, without torch."""
