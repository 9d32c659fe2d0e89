"""Copies that are nearer than the store."""
