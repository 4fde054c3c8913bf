"""A model as a list of ops, and the means to rewrite it."""
