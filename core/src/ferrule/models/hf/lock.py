"""Keeps the tokenizer's thread and the model's from importing transformers at once.

Two threads that import one package can each be handed it half made.
"""

import threading

TRANSFORMERS_LOCK = threading.RLock()
