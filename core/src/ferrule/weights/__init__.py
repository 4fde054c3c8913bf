"""Model files: where they are, and reading tensors from them."""
