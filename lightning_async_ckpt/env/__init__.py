"""The environment variables, and what they switch on in an unchanged script."""
