"""Quantised safetensors checkpoints: a reader for each scheme."""
