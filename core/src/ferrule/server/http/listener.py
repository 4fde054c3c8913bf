"""The socket that clients connect to."""

import os
import socket
import ssl
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address

from ..args import ServerArgs


@contextmanager
def bound_socket(args: ServerArgs) -> Iterator[socket.socket]:
    """Bound before the model loads, to fail early. Until it listens, clients are refused."""
    if args.ssl_certfile:
        _check_tls(args.ssl_certfile, args.ssl_keyfile, args.ssl_ca_certs)
    try:
        listener = _bind_unix(args.uds) if args.uds else _bind_tcp(args.host, args.port)
    except OSError as error:
        place = args.uds or f"{args.host} port {args.port}"
        way_out = "--uds" if args.uds else "--host or --port"
        raise OSError(f"cannot listen on {place} ({error}); choose another {way_out}") from error
    try:
        with listener:
            yield listener
    finally:
        if args.uds:
            with suppress(FileNotFoundError):
                os.unlink(args.uds)


def is_loopback(listener: socket.socket) -> bool:
    return listener.family != socket.AF_UNIX and ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket, args: ServerArgs) -> str:
    if args.uds:
        return f"unix:{args.uds}"
    host, port = listener.getsockname()[:2]
    scheme = "https" if args.ssl_certfile else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _bind_tcp(host: str, port: int) -> socket.socket:
    """A name with addresses of both kinds, such as localhost, gets its IPv4 one."""
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return _bind(socket.socket(family, kind, protocol), address)


def _bind_unix(path: str) -> socket.socket:
    """A killed server leaves its socket's file behind, with nobody listening."""
    with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        if stat.S_ISSOCK(os.stat(path).st_mode):
            try:
                probe.connect(path)
            except ConnectionRefusedError:
                os.unlink(path)
    return _bind(socket.socket(socket.AF_UNIX), path)


def _bind(listener: socket.socket, address: str | tuple[object, ...]) -> socket.socket:
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError:
        listener.close()
        raise
    return listener


def _check_tls(certificate: str, key: str | None, authorities: str | None) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key)
        if authorities:
            context.load_verify_locations(authorities)
    except OSError as error:
        files = ", ".join(filter(None, (certificate, key, authorities)))
        raise OSError(f"the TLS files ({files}) cannot be used: {error}") from error
