"""A model behind any server of OpenAI's Chat Completions, for `ferrule chat --url`."""

import asyncio
import json
import re
import sys
from collections.abc import Sequence
from typing import Any

from ferrule.text.chat import Message

from .conversation import ContextFull, Reply
from .endpoint import Endpoint, RequestError, error_message

_PATIENCE_SECONDS = 600
_OVERFLOW = re.compile(r"HTTP 400: .*context[ _](length|size|window)")
# With these a server could steer a terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ServedModel:
    def __init__(
        self, url: str, api_key: str | None, name: str | None, sampling: dict[str, Any]
    ) -> None:
        self._endpoint = Endpoint(url, api_key, _PATIENCE_SECONDS, flag="--url")
        card = asyncio.run(self._endpoint.model_card(name))
        longest = card.get("max_model_len")
        self.max_model_len = longest if isinstance(longest, int) else None
        self._fields = sampling | {
            "model": card["id"],
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def stream(self, messages: Sequence[Message]) -> Reply:
        body, printer = json.dumps(self._fields | {"messages": messages}).encode(), _Printer()
        try:
            asyncio.run(self._endpoint.request("/v1/chat/completions", body, printer.read))
        except RequestError as error:
            raise (ContextFull if _OVERFLOW.match(str(error)) else ValueError)(str(error)) from None
        finally:
            if printer.has_begun:
                print(flush=True)
        if printer.reason in (None, "error", "abort"):
            raise ValueError(f"the server's reply broke off (finish_reason={printer.reason!r})")
        return Reply(printer.text, *printer.counts, printer.reason != "length")


class _Printer:
    """The answer goes to stdout, and any reasoning to stderr."""

    def __init__(self) -> None:
        self.text, self.counts, self.has_begun = "", (0, 0), False
        self.reason: str | None = None
        self._unended_line = b""

    def read(self, data: bytes, _: float) -> None:
        *lines, self._unended_line = (self._unended_line + data).split(b"\n")
        for event in (line[5:].strip() for line in lines if line.startswith(b"data:")):
            try:
                if event != b"[DONE]":
                    self._take(json.loads(event))
            except (ValueError, LookupError, TypeError, AttributeError):
                raise RequestError(f"error in the stream: {error_message(event)}") from None

    def _take(self, chunk: Any) -> None:
        self.has_begun = True
        for choice in chunk["choices"] or ():
            delta = choice.get("delta") or {}
            thought = delta.get("reasoning") or delta.get("reasoning_content")
            text = delta.get("content")
            for stream, piece in ((sys.stderr, thought), (sys.stdout, text)):
                print(_CONTROLS.sub("", piece or ""), end="", file=stream, flush=True)
            self.text += text or ""
            self.reason = choice.get("finish_reason") or self.reason
        if usage := chunk.get("usage"):
            self.counts = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
