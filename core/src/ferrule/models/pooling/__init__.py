"""Models that give vectors or scores in place of text."""
