"""The model zoo: one file a family."""
