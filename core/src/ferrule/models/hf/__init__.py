"""Decoders outside the zoo: transformers' own model, with Ferrule's attention and products."""
