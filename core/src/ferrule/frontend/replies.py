"""Reading the samples of a chat: their reasoning, answer and tool calls."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from ferrule.api.outputs import CompletionOutput
from ferrule.text.replies.model_format import ModelFormat
from ferrule.text.replies.parser import AnswerStart, Calling, ReplyParser
from ferrule.text.replies.pieces import Arguments, CallEnd, CallStart, Piece, Reasoning, Text
from ferrule.text.replies.thinking import Thinking
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils import random_uuid

from .inputs import Submission

ANSWER = ""
"""Stands for a reply that has no call, where a tool's name is expected."""


@dataclass(frozen=True, kw_only=True)
class ReplyReading:
    """How to read the replies to one prompt."""

    tokenizer: Tokenizer
    model_format: ModelFormat
    thinking: Thinking
    calling: Calling | None = None
    is_parallel: bool = True
    """If not, only the first call is passed on."""
    finish_reason: str = "tool_calls"
    """Of a reply that has only whole calls, and ends by itself."""
    check: Callable[[str, str], None] | None = None
    """Gets the name and the arguments of each whole call, or `ANSWER` and the text."""

    @property
    def is_plain(self) -> bool:
        """Whether a reader would give the text and the finish reason back as they are."""
        return (
            not (self.calling or self.model_format.format.text) and self.thinking is Thinking.OVER
        )

    @property
    def marker_ids(self) -> frozenset[int]:
        """The special tokens that a reader needs to find in the text."""
        if self.is_plain:
            return frozenset()
        return frozenset(self.model_format.special_ids(with_calls=bool(self.calling)).values())

    def attach(self, submission: Submission) -> Submission:
        """Have the markers kept in the text, and stop strings wait for the answer."""
        if self.is_plain:
            return submission
        answer_start = partial(AnswerStart, self.model_format.format, self.thinking)
        return replace(submission, marker_ids=self.marker_ids, new_answer_start=answer_start)

    def reader(self) -> "ReplyReader":
        return ReplyReader(self)


class ReplyReader:
    """Reads one sample, streamed or whole, with the same result."""

    def __init__(self, reading: ReplyReading) -> None:
        self.finish_reason: str | None = None
        self._reading, self._format = reading, reading.model_format.format
        self._parser = ReplyParser(
            self._format, reading.thinking, reading.calling, self._count_preamble
        )
        self._num_calls, self._are_whole, self._has_reasoning = 0, True, False
        self._name, self._checked = ANSWER, list[str]()
        self._num_preamble_bytes = 0
        self._token_ids: list[int] = []  # up to the answer's start, or a little further

    @property
    def num_reasoning_tokens(self) -> int:
        """With those of its markers."""
        if not self._has_reasoning:
            return 0
        tokenizer = self._reading.tokenizer
        unwritten = tokenizer.special_ids - self._reading.marker_ids
        sizes = {
            i: len(tokenizer.token_bytes(i)) * (i not in unwritten) for i in {*self._token_ids}
        }
        ends = list(accumulate(map(sizes.__getitem__, self._token_ids)))
        return bisect_right(ends, self._num_preamble_bytes)

    def add(self, sample: CompletionOutput) -> list[Piece]:
        if not self._parser.has_answer_begun:
            self._token_ids += sample.token_ids
        pieces = self._parser.add(sample.text, is_last=sample.finished())
        pieces = [piece for piece in pieces if self._takes(piece)]
        if sample.finish_reason:
            self.finish_reason = self._finish(sample)
        return pieces

    def _takes(self, piece: Piece) -> bool:
        """Note a piece, and say whether it is passed on."""
        reading = self._reading
        if isinstance(piece, Reasoning):
            self._has_reasoning = True
            return True
        self._num_calls += isinstance(piece, CallStart)
        if self._num_calls > 1 and not reading.is_parallel:
            return isinstance(piece, Text)
        match piece:
            case CallStart(name):
                piece.id, self._name, self._checked = self._new_id(), name, []
            case Arguments(text) | Text(text) if reading.check:
                self._checked.append(text)
            case CallEnd(is_whole):
                self._are_whole &= is_whole
                if is_whole and reading.check:
                    reading.check(self._name, "".join(self._checked))
        return True

    def _finish(self, sample: CompletionOutput) -> str | None:
        if sample.finish_reason != "stop":
            return sample.finish_reason
        was_cut = isinstance(sample.stop_reason, str)
        if not self._num_calls:
            if self._reading.check and not was_cut:
                self._reading.check(ANSWER, "".join(self._checked))
            return "stop"
        # Clients know only "length" to mean that a call's arguments are not all there.
        return self._reading.finish_reason if self._are_whole else "length"

    def _new_id(self) -> str:
        if self._format.call_ids == "short":
            return short_call_id(random_uuid())
        return f"call_{random_uuid()}"

    def _count_preamble(self, text: str) -> None:
        self._num_preamble_bytes += len(text.encode())


def short_call_id(call_id: str) -> str:
    """Make an id of nine letters and digits, as Mistral's templates demand."""
    if len(call_id) == 9 and call_id.isascii() and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
