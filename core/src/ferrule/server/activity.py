"""A log line now and then about what the engine is doing."""

import asyncio
import logging
import time

from ferrule.api.async_llm import AsyncLLMEngine

logger = logging.getLogger(__name__)

_SECONDS = 10


async def log_activity(engine: AsyncLLMEngine) -> None:
    """Runs until cancelled. An idle server logs nothing."""
    before, began = engine._dispatcher.stats(), time.monotonic()
    while True:
        await asyncio.sleep(_SECONDS)
        stats, now = engine._dispatcher.stats(), time.monotonic()
        if stats.num_steps > before.num_steps:
            num_prompt_tokens = stats.num_prompt_tokens - before.num_prompt_tokens
            logger.info(
                "%.0f prompt and %.0f new tokens a second; %d requests run and %d wait; the KV "
                "cache is %.0f%% full, and had %.0f%% of the prompt tokens",
                num_prompt_tokens / (now - began),
                (stats.num_generated_tokens - before.num_generated_tokens) / (now - began),
                stats.num_running,
                stats.num_waiting,
                100 * stats.num_used_blocks / engine._info.num_blocks,
                100
                * (stats.num_cached_tokens - before.num_cached_tokens)
                / (num_prompt_tokens or 1),
            )
        before, began = stats, now
