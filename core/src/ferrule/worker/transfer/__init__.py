"""Weights that a trainer's process broadcasts to the workers, by vLLM's protocol."""
