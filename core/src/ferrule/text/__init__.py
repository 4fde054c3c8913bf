"""Prompts in, text out: validation, chat templates, detokenising and stop strings."""
