"""Running a call's parts on an engine in another process."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, TypeVar

from ..dispatcher import Dispatcher
from .calls import PoolingInputs
from .parts import Finished, Part

_Result = TypeVar("_Result")

# So little is tokenised and written sooner than a thread wakes, and delays no other caller.
_MAX_INLINE_CHARS, _MAX_INLINE_TEXTS = 2048, 4


async def run_parts(
    dispatcher: Dispatcher,
    inputs: PoolingInputs,
    parts: Sequence[Part],
    consume: Callable[[Finished], _Result],
    threads: Executor | None = None,
) -> list[_Result]:
    """What `consume` makes of each, in their order. Cancelling this drops the rest of the work.

    Only a few parts are under way at once, so a large call keeps no other waiting for long.
    """
    loop, todo, results = asyncio.get_running_loop(), enumerate(parts), dict[int, _Result]()
    is_small = len(parts) == 1 and _is_small(parts[0]) and not inputs.recipe.is_by_token

    async def call(function: Callable[..., Any], *args: Any) -> Any:
        return function(*args) if is_small else await loop.run_in_executor(threads, function, *args)

    async def work() -> None:
        for index, part in todo:
            texts = await call(inputs.encode, part)
            rows = await dispatcher.pool(texts)
            results[index] = await call(lambda *x: consume(inputs.finish(*x)), part, texts, rows)

    if len(parts) <= 1:
        await work()
    else:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in parts[: inputs.window]:
                    group.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
    return [results[index] for index in range(len(parts))]


def _is_small(part: Part) -> bool:
    if len(part.items) > _MAX_INLINE_TEXTS or part.how.template is not None:
        return False
    texts = (text for item in part.items for text in (item if isinstance(item, tuple) else [item]))
    return len(part.prompt) + sum(map(len, texts)) <= _MAX_INLINE_CHARS
