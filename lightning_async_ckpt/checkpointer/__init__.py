"""A run's life, for every framework: resume it, save it as the policy says, and stop it on a notice."""
