"""All nodes upload together: each sends a share of the parts of rank 0's file."""
