"""A chat's history, which forgets its oldest turns when the context fills."""

import logging
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ferrule.text.chat import Message

logger = logging.getLogger(__name__)

MAX_TOKENS = 1024  # unless the model or the user says otherwise: a base model may never stop


class ContextFull(ValueError):
    pass


class Reply(NamedTuple):
    text: str
    num_prompt_tokens: int
    num_tokens: int
    is_whole: bool


class Model(Protocol):
    max_model_len: int | None

    def stream(self, messages: Sequence[Message]) -> Reply:
        """Print the reply as it comes. Raises `ContextFull` before it has printed anything."""


class Conversation:
    def __init__(self, model: Model, system: str | None) -> None:
        self._model = model
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._messages: list[Message] = []
        self._is_nearly_full = False

    def clear(self) -> None:
        self._messages, self._is_nearly_full = [], False

    def answer(self, text: str) -> None:
        """If it raises, the history is as it was."""
        kept = _later_half(self._messages) if self._is_nearly_full else self._messages
        question, began = {"role": "user", "content": text}, time.perf_counter()
        while True:
            try:
                reply = self._model.stream([*self._system, *kept, question])
                break
            except ContextFull:
                if not kept:
                    raise
                kept = _later_half(kept)

        cut = "" if reply.is_whole else ", cut off by --max-tokens or the context's length"
        rate = reply.num_tokens / (time.perf_counter() - began)
        logger.info("%d tokens at %.1f a second%s", reply.num_tokens, rate, cut)
        if num_dropped := (len(self._messages) - len(kept)) // 2:
            logger.warning(
                "The context was full, so the %d oldest turns are forgotten", num_dropped
            )
        self._messages = [*kept, question, {"role": "assistant", "content": reply.text}]
        if longest := self._model.max_model_len:
            room = longest - reply.num_prompt_tokens - reply.num_tokens
            self._is_nearly_full = room < min(MAX_TOKENS, longest // 4)


def _later_half(messages: list[Message]) -> list[Message]:
    """Of the exchanges. Dropping one at a time would miss the prefix cache at every turn."""
    return messages[len(messages) - len(messages) // 4 * 2 :]
