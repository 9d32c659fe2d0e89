"""Lightning in a Ray Train worker."""
