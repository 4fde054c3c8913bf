"""The zoo: one file for each family of models."""
