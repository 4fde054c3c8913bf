"""vLLM's module path for the helper that programs make request ids with."""

import uuid

__all__ = ["random_uuid"]


def random_uuid() -> str:
    return uuid.uuid4().hex
