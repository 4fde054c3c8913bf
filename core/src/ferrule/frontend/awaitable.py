"""vLLM's `get_tokenizer` was a coroutine and is now a plain method. Programs use it both ways."""

from collections.abc import Generator
from typing import Any


def awaitable(value: Any) -> Any:
    """Stands for `value` in every way, and gives `value` itself when awaited."""

    async def itself() -> Any:
        return value

    def wait(_: object) -> Generator[Any, None, Any]:
        return itself().__await__()

    kind = type(value)
    methods = {"__await__": wait, "__reduce_ex__": lambda *_: (_same, (value,))}
    twin: Any = object.__new__(type(kind.__name__, (kind,), methods))
    object.__setattr__(twin, "__dict__", vars(value))
    return twin


def _same(value: Any) -> Any:
    return value
