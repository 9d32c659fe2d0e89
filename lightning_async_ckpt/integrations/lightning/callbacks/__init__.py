"""Callbacks that bring the plugin with them."""
