"""Ferrule: a language-model inference engine for any chip."""
