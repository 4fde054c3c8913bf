"""A pooling model's request, checked and paid for, and the way to its reply."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ferrule.api.async_llm import AsyncLLMEngine
from ferrule.frontend.pooling.parts import Finished, Part


@dataclass(frozen=True, slots=True)
class PoolingReply:
    """Each part is written while the engine works on the next.

    Attributes:
        write: What the reply needs of a part.
        join: The reply's fields, from all that `write` gave.
    """

    parts: Sequence[Part]
    head: dict[str, Any]
    write: Callable[[Finished], Any]
    join: Callable[[list[Any]], dict[str, Any]]

    async def run(self, engine: AsyncLLMEngine, threads: ThreadPoolExecutor) -> dict[str, Any]:
        def write(done: Finished) -> tuple[int, Any]:
            return len(done.texts.token_ids), self.write(done)

        written = await engine._pool(self.parts, write, threads)
        num_tokens = sum(count for count, _ in written)
        usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
        return self.head | self.join([each for _, each in written]) | {"usage": usage}
