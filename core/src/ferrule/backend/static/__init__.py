"""Portable parts for a chip that compiles each shape: their shapes follow the bucket alone."""
