"""The way from a call of a pooling model to its engine, and back."""
