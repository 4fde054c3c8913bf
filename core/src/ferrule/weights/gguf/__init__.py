"""GGUF files, made to look like the config and the checkpoint that transformers would save."""
