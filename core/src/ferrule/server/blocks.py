"""Replies that are a list of blocks, as in Responses and Messages: reasoning, text and calls."""

import io
from abc import abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from ferrule.frontend.events import Event, EventReader, Finish
from ferrule.text.replies.pieces import Arguments, CallEnd, CallStart, Reasoning, Text

from .bodies import measure_json
from .prepared import PreparedRequest
from .replies import Json, Reply, Samples, encode, sample_failure

_MAX_ARGUMENTS_DEPTH = 128


def event(data: Json) -> bytes:
    """Both protocols name each event twice."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), encode(data))


@dataclass(slots=True)
class Block:
    """A run of events of one kind. A call's text is its arguments."""

    index: int
    first: Text | Reasoning | CallStart
    written: io.StringIO = field(default_factory=io.StringIO)
    is_cut: bool = False
    """Whether the reply was ended in the middle of it."""

    @property
    def text(self) -> str:
        return self.written.getvalue()

    def arguments(self) -> Json | None:
        """Parse a call's text, if the model has written a JSON object."""
        with suppress(msgspec.DecodeError):
            if measure_json(data := self.text.encode()).depth <= _MAX_ARGUMENTS_DEPTH:
                return msgspec.json.decode(data, type=dict)
        return None


class BlocksReply(Reply):
    """There is one sample, and at most one block is open. The hooks give a stream's frames."""

    def __init__(self, prepared: PreparedRequest, reply_id: str) -> None:
        super().__init__(prepared, reply_id)
        self._blocks: list[Block] = []
        self._open: Block | None = None
        self._continuation: type[Event] | None = None  # the kind of event that the open block takes
        self._reader: EventReader | None = None

    def whole(self, samples: Samples) -> Json:
        """It is built as a stream is, so that the two cannot differ."""
        self.frames(samples)
        return self._whole(self._finish)

    def frames(self, samples: Samples) -> bytes:
        frames = []
        for _, sample in samples:
            if sample.error:
                raise sample_failure(sample)
            if self._reader is None:
                self._reader = self._new_reader(0)
                frames.append(self._on_first_token())
            for each in self._reader.read(sample):
                if type(each) is self._continuation:
                    frames.append(self._write(each.text))  # type: ignore[union-attr]
                else:
                    frames.append(self._change_block(each))
        return b"".join(frames)

    def ending(self) -> bytes:
        return self._on_finish(self._finish)

    def _write(self, text: str) -> bytes:
        assert self._open
        return self._on_text(text) if self._open.written.write(text) else b""

    def _change_block(self, each: Event) -> bytes:
        match each:
            case CallStart():
                return self._close() + self._begin(each, Arguments)
            case CallEnd(is_whole):
                return self._close(is_cut=not is_whole)
            case Finish():
                self._finish = each
                return self._close(is_cut=each.reason == "length")
            case Text(text) | Reasoning(text) if text:
                return self._close() + self._begin(each, type(each)) + self._write(text)
        return b""

    def _begin(self, first: Text | Reasoning | CallStart, continuation: type[Event]) -> bytes:
        self._open, self._continuation = Block(len(self._blocks), first), continuation
        self._blocks.append(self._open)
        return self._on_open(self._open)

    def _close(self, *, is_cut: bool = False) -> bytes:
        block, self._open, self._continuation = self._open, None, None
        if block is None:
            return b""
        block.is_cut = is_cut
        return self._on_close(block)

    @abstractmethod
    def _whole(self, finish: Finish) -> Json: ...

    def _on_first_token(self) -> bytes:
        return b""

    @abstractmethod
    def _on_open(self, block: Block) -> bytes: ...

    @abstractmethod
    def _on_text(self, text: str) -> bytes:
        """The hot path: more text for the open block."""

    @abstractmethod
    def _on_close(self, block: Block) -> bytes: ...

    @abstractmethod
    def _on_finish(self, finish: Finish) -> bytes: ...
