"""Freeze training state: pickle its skeleton, and copy its storages into shared memory."""
