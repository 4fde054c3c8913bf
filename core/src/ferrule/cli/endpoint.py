"""The client's side of HTTP.

A stream's chunks are read and timed in the event loop's own callback. A general client would wake
a task for each one, which costs more than all the rest and blurs the time of arrival.
"""

import asyncio
import json
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlsplit

import httptools

from ferrule import __version__
from ferrule.text import checks

Reader = Callable[[bytes, float], None]
"""Takes the next piece of a reply, and the `perf_counter` of its arrival."""

_MAX_ERROR_BYTES = 1 << 16
_MAX_ERROR_CHARS = 300


class RequestError(RuntimeError):
    """The message may quote a server, so it is made short and safe to print."""

    def __init__(self, message: str) -> None:
        line = " ".join(message.split())[:_MAX_ERROR_CHARS]
        super().__init__("".join(char if char.isprintable() else "?" for char in line))


class Endpoint:
    """An OpenAI-compatible API. Each request has its own connection, as separate users do."""

    def __init__(
        self, url: str, api_key: str | None, timeout_seconds: float, flag: str = "--base-url"
    ) -> None:
        try:
            parts = urlsplit(url)
            port, host = parts.port, parts.netloc.encode("idna").decode()
        except ValueError as error:
            raise checks.invalid(flag, url, f"a URL ({error})") from None
        if "@" in host or parts.query:  # the message must not show either
            raise ValueError(f"{flag} takes no password or query; pass a key with --api-key")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise checks.invalid(flag, url, "a URL such as http://127.0.0.1:8000")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ValueError("the API key must be printable ASCII; look for a stray line end")

        path = quote(parts.path, safe="/%:").rstrip("/").removesuffix("/completions")
        self._root = path.removesuffix("/v1")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._address = parts.hostname, port or (443 if self._tls else 80)
        self._headers = (
            f"Host: {host}\r\nUser-Agent: ferrule/{__version__}\r\nConnection: close\r\n"
            + (f"Authorization: Bearer {api_key}\r\n" if api_key else "")
        )
        self._timeout_seconds = timeout_seconds
        self.url = f"{parts.scheme}://{host}{self._root}/v1"

    async def request(self, path: str, body: bytes | None, read: Reader) -> None:
        """A POST, or without a body a GET. `read` gets a 200's body; all else is `RequestError`."""
        head = f"{'POST' if body else 'GET'} {self._root}{path} HTTP/1.1\r\n{self._headers}"
        if body:
            head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(self._timeout_seconds):
                transport, reply = await loop.create_connection(
                    lambda: _Reply(read), *self._address, ssl=self._tls
                )
        except OSError as error:
            raise RequestError(f"no connection: {str(error) or 'timed out'}") from None
        try:
            transport.write(f"{head}\r\n".encode() + (body or b""))
            await reply.wait(self._timeout_seconds)
        finally:
            transport.abort()

    async def detokenize(self, model: str, token_ids: list[int]) -> str:
        """vLLM's route. The text makes about as many tokens again."""
        body, asked = bytearray(), json.dumps({"model": model, "tokens": token_ids}).encode()
        try:
            await self.request("/detokenize", asked, lambda data, _: body.extend(data))
            return json.loads(body)["prompt"]
        except (RequestError, ValueError, LookupError, TypeError) as error:
            raise RequestError(f"a chat's text needs the server's /detokenize: {error}") from None

    async def model_card(self, name: str | None = None) -> dict[str, Any]:
        """What the server lists of that model, or of its first."""
        body = bytearray()
        try:
            await self.request("/v1/models", None, lambda data, _: body.extend(data))
            cards = json.loads(body)["data"]
            name = name or checks.text("a model's id", cards[0]["id"])
            return next((card for card in cards if card["id"] == name), {"id": name})
        except RequestError as error:
            raise RequestError(f"{self.url}/models: {error}; check the URL and the key") from None
        except (ValueError, LookupError, TypeError):
            raise RequestError(f"{self.url}/models lists no model; name it with --model") from None


class _Reply(asyncio.Protocol):
    """The `on_` methods are the parser's callbacks."""

    def __init__(self, read: Reader) -> None:
        self._read = read
        self._parser = httptools.HttpResponseParser(self)
        self._status = 0
        self._error_body = b""
        self._heard_at = time.perf_counter()
        self._outcome: asyncio.Future[Exception | None] = asyncio.Future()

    async def wait(self, timeout_seconds: float) -> None:
        while not self._outcome.done():
            seconds_left = self._heard_at + timeout_seconds - time.perf_counter()
            if seconds_left <= 0:
                raise RequestError(f"nothing arrived for {timeout_seconds:g} s (--timeout)")
            await asyncio.wait([self._outcome], timeout=seconds_left)
        if error := self._outcome.result():
            raise error

    def data_received(self, data: bytes) -> None:
        self._heard_at = time.perf_counter()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._end(RequestError(f"the reply is not HTTP/1: {error}"))

    def connection_lost(self, exc: Exception | None) -> None:
        """Some servers end a body this way, so the reader judges whether it is whole."""
        if self._status >= 200:
            self.on_message_complete()
        else:
            self._end(RequestError("the connection closed before any reply"))

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        if self._status != 200:
            self._error_body = (self._error_body + data)[:_MAX_ERROR_BYTES]
            return
        try:
            self._read(data, self._heard_at)
        except Exception as error:  # raised again by `wait`
            self._end(error)

    def on_message_complete(self) -> None:
        if self._status == 200:
            self._end(None)
        elif self._status > 200:
            self._end(RequestError(f"HTTP {self._status}: {error_message(self._error_body)}"))

    def _end(self, error: Exception | None) -> None:
        if not self._outcome.done():
            self._outcome.set_result(error)


def error_message(body: bytes) -> str:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return str(json.loads(body)["error"]["message"])
    return body.decode(errors="replace")
