"""The bytes that an image's URL names, from no place that the engine's owner has not allowed."""

import base64
import socket
import ssl
import threading
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import cache
from http.client import HTTPConnection, HTTPException, HTTPResponse
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, unquote_to_bytes, urljoin, urlsplit

from . import checks

_PORTS = {"http": 80, "https": 443}
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 5
_MAX_URL_CHARS = 8192
_URL_PUNCTUATION = "%/?:@!$&'()*+,;=[]"
_NAT64 = ip_network("64:ff9b::/96")

Address = tuple[socket.AddressFamily, tuple[Any, ...]]


class FetchError(Exception):
    """Its message goes on from the image's name."""


class Fetcher:
    """For one prompt, whose downloads share `timeout` seconds."""

    def __init__(
        self, *, folder: str, hosts: Collection[str] | None, timeout: float, max_bytes: int
    ) -> None:
        self._folder, self._hosts, self._max_bytes = folder, hosts, max_bytes
        self._timeout = self._seconds_left = timeout

    def fetch(self, url: str) -> bytes:
        scheme = url[:8].partition(":")[0].lower()
        if scheme != "data" and len(url) > _MAX_URL_CHARS:
            raise FetchError(
                f"has a URL of {len(url)} characters and the limit is {_MAX_URL_CHARS}; send "
                "base64 as 'data:image/png;base64,...'"
            )
        try:
            if scheme == "data":
                data = _inline(url)
            elif scheme == "file":
                data = self._read(url)
            elif scheme in _PORTS:
                data = self._download(url)
            else:
                raise FetchError(f"is {checks.show(url)}, not a data:, http:, https: or file: URL")
        except (OSError, ValueError, HTTPException) as error:
            # What a service of another protocol said is not for the client to read.
            cause = type(error).__name__ if isinstance(error, HTTPException) else error
            raise FetchError(f"cannot be read from {checks.show(url)} ({cause})") from None
        self._check_size(len(data))
        return data

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > self._max_bytes:
            raise FetchError(
                f"has more than {self._max_bytes} bytes; send a smaller one, or raise "
                "max_image_bytes (--max-image-bytes)"
            )

    def _read(self, url: str) -> bytes:
        parts, flag = urlsplit(url), "allowed_local_media_path (--allowed-local-media-path)"
        if not self._folder:
            raise FetchError(f"is a local file; send it as a data: URL, or set {flag}")
        path = Path(unquote(parts.path))
        try:
            path = path.resolve()
        except RuntimeError:  # a loop of links
            raise FetchError(f"is {checks.show(url)}, which is no file") from None
        is_local = parts.netloc in ("", "localhost")
        if not is_local or not path.is_relative_to(Path(self._folder).expanduser().resolve()):
            raise FetchError(f"is {checks.show(url)}, which is outside {flag}")
        if not path.is_file():
            raise FetchError(f"is {checks.show(url)}, which is no file")
        with path.open("rb") as file:
            return file.read(self._max_bytes + 1)

    def _download(self, url: str) -> bytes:
        deadline = time.monotonic() + self._seconds_left
        try:
            for _ in range(_MAX_REDIRECTS + 1):
                with self._get(url, deadline) as response:
                    if response.status not in _REDIRECTS:
                        return self._body(url, response)
                    url = urljoin(url, response.headers.get("location"))
            raise FetchError(f"is behind more than {_MAX_REDIRECTS} redirects; send its own URL")
        finally:
            self._seconds_left = deadline - time.monotonic()
            if self._seconds_left <= 0:  # whatever came of it, the connection was cut
                raise FetchError(
                    f"did not arrive from {checks.show(url)} within {self._timeout:g} seconds; "
                    "send it as a data: URL, or raise image_fetch_timeout (--image-fetch-timeout)"
                )

    def _body(self, url: str, response: HTTPResponse) -> bytes:
        if response.status != 200:
            raise FetchError(f"is {checks.show(url)}, which answers with status {response.status}")
        self._check_size(response.length or 0)
        return response.read(self._max_bytes + 1 if response.length is None else None)

    @contextmanager
    def _get(self, url: str, deadline: float) -> Iterator[HTTPResponse]:
        """The name is looked up once, so the address that was checked is the one that is used."""
        parts = urlsplit(url)
        if parts.scheme not in _PORTS or not parts.hostname:
            raise FetchError(f"leads to {checks.show(url)}, which is no http: or https: URL")
        host, port = parts.hostname, parts.port or _PORTS[parts.scheme]
        with (
            _connect(self._addresses(host, port, deadline), deadline) as plain,
            _cut_off(plain, deadline),
            closing(HTTPConnection(host, port)) as connection,
        ):
            connection.default_port = _PORTS[parts.scheme]
            is_tls = parts.scheme == "https"
            connection.sock = _tls().wrap_socket(plain, server_hostname=host) if is_tls else plain
            target = (parts.path or "/") + f"?{parts.query}" * bool(parts.query)
            headers = {"User-Agent": "ferrule", "Accept": "image/*", "Connection": "close"}
            connection.request("GET", quote(target, _URL_PUNCTUATION), headers=headers)
            with connection.getresponse() as response:
                yield response

    def _addresses(self, host: str, port: int, deadline: float) -> list[Address]:
        flag = "allowed_media_domains (--allowed-media-domains)"
        if self._hosts is not None and host not in (h.lower().strip("[]") for h in self._hosts):
            raise FetchError(f"is on the host {checks.show(host)}, which {flag} does not list")
        addresses = _resolve(host, port, deadline)
        if self._hosts is None and not all(is_public(address[0]) for _, address in addresses):
            raise FetchError(
                f"is on the host {checks.show(host)}, whose address is not public; send it as a "
                f"data: URL, or list the host in {flag}"
            )
        return addresses


def is_public(text: str) -> bool:
    """An IPv6 address that stands for an IPv4 one is judged as that."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if address.is_site_local:
            return False
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return address.is_global and not (address.is_multicast or address.is_reserved)


def _inline(url: str) -> bytes:
    header, _, payload = url.partition(",")
    data = unquote_to_bytes(payload)
    if not header.lower().endswith(";base64"):
        return data
    return base64.b64decode(data + b"==", altchars=b"-_")  # some clients leave the padding out


def _resolve(host: str, port: int, deadline: float) -> list[Address]:
    """The system's resolver takes no time limit, so a thread is left to wait for it."""
    found: Future[list[Address]] = Future()

    def look_up() -> None:
        try:
            entries = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            found.set_result([(family, address) for family, *_, address in entries])
        except Exception as error:
            found.set_exception(error)

    threading.Thread(target=look_up, name="ferrule-resolver", daemon=True).start()
    return found.result(deadline - time.monotonic())


def _connect(addresses: list[Address], deadline: float) -> socket.socket:
    """Each address gets a share of the time, so that a dead one does not use it all."""
    (family, address), *others = addresses
    try:
        connection = socket.socket(family, socket.SOCK_STREAM)
        try:
            connection.settimeout((deadline - time.monotonic()) / min(len(addresses), 2))
            connection.connect(address)
        except BaseException:
            connection.close()
            raise
    except OSError:
        if others:
            return _connect(others, deadline)
        raise
    connection.settimeout(None)
    return connection


@contextmanager
def _cut_off(connection: socket.socket, deadline: float) -> Iterator[None]:
    """A socket's own timeout starts anew with each byte that comes."""

    def cut() -> None:
        with suppress(OSError):
            twin.shutdown(socket.SHUT_RDWR)

    with connection.dup() as twin:  # TLS takes the first one over
        timer = threading.Timer(deadline - time.monotonic(), cut)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
