"""Structured output: llguidance runs in its own process, and sends token masks."""
