"""Ferrule's CPU backend. The core finds it through its entry point; nothing here is public."""
