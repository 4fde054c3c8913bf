"""Ferrule on TPUs: the portable parts, traced once for each bucket and replayed by XLA."""
