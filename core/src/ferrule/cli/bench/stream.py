"""Reading one streamed reply, and noting when its tokens arrive."""

from array import array

import msgspec

from ..endpoint import RequestError, error_message


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct, gc=False):
    index: int = 0
    delta: _Delta | None = None
    text: str | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: object = None


class _EventUsage(msgspec.Struct, gc=False):
    input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    output_tokens: int = 0


class _Reply(msgspec.Struct, gc=False):
    usage: _EventUsage | None = None


class _Event(msgspec.Struct, gc=False):
    type: str
    usage: _EventUsage | None = None
    message: _Reply | str | None = None
    response: _Reply | None = None


_decode = msgspec.json.Decoder(_Chunk).decode
_decode_event = msgspec.json.Decoder(_Event).decode
_LAST_EVENTS = ("response.completed", "response.incomplete", "message_delta")


class Stream:
    """Times are `perf_counter` values. Token counts are the server's: a chunk may hold several."""

    def __init__(self, num_samples: int) -> None:
        self.num_samples = num_samples
        self.first_at: dict[int, float] = {}  # by the sample's index
        self.last_at: dict[int, float] = {}
        self.gap_seconds = array("f")
        self.num_prompt_tokens = self.num_output_tokens = 0
        self._has_usage = False
        self._finished: set[int] = set()
        self._unended_line = b""

    def read(self, data: bytes, now: float) -> None:
        *lines, self._unended_line = (self._unended_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._take(line[5:], now)

    def check_whole(self) -> None:
        self.read(b"\n", max(self.last_at.values(), default=0.0))
        if not self.first_at:
            raise RequestError("the reply is not a stream of completions, or has none")
        if len(self._finished) < self.num_samples:
            raise RequestError("the stream ended before every sample had a finish_reason")
        if not self._has_usage:
            raise RequestError("the stream has no usage; the server ignores stream_options")

    def _take(self, event: bytes, now: float) -> None:
        try:
            chunk = _decode(event)
        except (ValueError, RecursionError) as error:
            if event.strip() in (b"[DONE]", b""):
                return
            raise RequestError(f"a chunk is malformed: {error}") from None
        if chunk.error is not None:
            raise RequestError(f"error in the stream: {error_message(event)}")
        for choice in chunk.choices or ():
            index, delta = choice.index, choice.delta
            has_text = (delta.content or delta.reasoning) if delta else choice.text
            if choice.finish_reason:
                if choice.finish_reason in ("error", "abort"):
                    raise RequestError(f"a sample has finish_reason {choice.finish_reason!r}")
                self._finished.add(index)
                if index in self.last_at and not (has_text or choice.token_ids):
                    continue  # some servers give the reason a chunk of its own
            elif delta and not has_text:
                continue  # a chat's role
            self._note_token(index, now)
        if usage := chunk.usage:
            self._has_usage = True
            self.num_prompt_tokens = usage.prompt_tokens
            self.num_output_tokens = usage.completion_tokens

    def _note_token(self, index: int, now: float) -> None:
        if index in self.last_at:
            self.gap_seconds.append(now - self.last_at[index])
        else:
            self.first_at[index] = now
        self.last_at[index] = now


class EventStream(Stream):
    """One of the Responses or the Messages API, which has one sample and named events."""

    def _take(self, event: bytes, now: float) -> None:
        try:
            parsed = _decode_event(event)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"an event is malformed: {error}") from None
        if parsed.type.endswith((".delta", "block_delta")):
            return self._note_token(0, now)
        if parsed.type in ("error", "response.failed"):
            raise RequestError(f"error in the stream: {error_message(event)}")
        reply = parsed.response or parsed.message
        if usage := reply.usage if isinstance(reply, _Reply) else parsed.usage:
            self.num_output_tokens = usage.output_tokens
            if usage.input_tokens is not None:
                self.num_prompt_tokens = usage.input_tokens + (usage.cache_read_input_tokens or 0)
        if parsed.type in _LAST_EVENTS:
            self._has_usage = usage is not None
            self._finished.add(0)
            if not self.first_at:  # its tokens had no text
                self._note_token(0, now)
