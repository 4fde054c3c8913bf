"""Ferrule on JAX."""
