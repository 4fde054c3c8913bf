"""A sample's output as one stream of events, which every protocol then writes in its own form.

The events are the pieces of `text.replies.pieces`, in the order of the text, and then a `Finish`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ferrule.api.outputs import CompletionOutput
from ferrule.text.replies.pieces import Piece, Text


@dataclass(slots=True)
class Usage:
    num_prompt_tokens: int
    num_cached_tokens: int
    num_output_tokens: int = 0
    num_reasoning_tokens: int = 0
    """They are among the output tokens, as the cached ones are among the prompt's."""


@dataclass(slots=True)
class Finish:
    reason: str
    """As Chat Completions has it."""
    stop_reason: int | str | None
    usage: Usage


Event = Piece | Finish


class Parser(Protocol):
    """Finds the reasoning and the tool calls in one sample of a chat."""

    finish_reason: str | None

    @property
    def num_reasoning_tokens(self) -> int: ...

    def add(self, sample: CompletionOutput) -> list[Piece]: ...


class EventReader:
    """Reads one sample, in deltas or whole. Without a parser, all of it is `Text`."""

    def __init__(self, usage: Usage, parser: Parser | None) -> None:
        self.usage = usage
        """So far."""
        self._parser = parser

    def read(self, sample: CompletionOutput) -> Sequence[Event]:
        parser, reason = self._parser, sample.finish_reason
        self.usage.num_output_tokens += len(sample.token_ids)
        pieces: list[Piece] = parser.add(sample) if parser else [Text(sample.text)]
        if not reason:
            return pieces
        if parser:
            reason = parser.finish_reason or reason
            self.usage.num_reasoning_tokens = parser.num_reasoning_tokens
        return [*pieces, Finish(reason, sample.stop_reason, self.usage)]
