"""One adapter for each framework. They translate its hooks, and hold no policy."""
