"""JSON schemas: what a token mask enforces of one, and the check of the rest."""
