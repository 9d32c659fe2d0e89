"""The subprocess that turns bytes in shared memory into committed checkpoints. It never imports torch."""
