"""Headers, origins and deadlines: the real protocol and middleware around a small application."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from ferrule.server import loop
from ferrule.server.app import make_middleware
from ferrule.server.args import ServerArgs
from ferrule.server.http.connections import limited_protocol

TIMEOUT = 0.2


async def measure(request):
    size = len(await request.body())
    await asyncio.sleep(float(request.query_params.get("sleep", 0)))
    return Response(f"{size} bytes")


async def flood(_):
    return StreamingResponse(iter(lambda: bytes(2**20), None))


@asynccontextmanager
async def connected(*, is_loopback=True, **options):
    args = ServerArgs(**options)
    routes = [Route("/", measure, methods=["POST"]), Route("/flood", flood)]
    app = Starlette(routes=routes, middleware=make_middleware(args, is_loopback=is_loopback))
    settings = {"lifespan": "off", "log_config": None, "timeout_keep_alive": TIMEOUT}
    config = uvicorn.Config(app, http=limited_protocol(args), **settings)
    config.load()
    state = uvicorn.server.ServerState()
    ours, theirs = socket.socketpair()
    await asyncio.get_running_loop().connect_accepted_socket(
        lambda: config.http_protocol_class(config, state, {}), theirs
    )
    reader, writer = await asyncio.open_connection(sock=ours)
    try:
        async with asyncio.timeout(20):
            yield reader, writer, state.connections
    finally:
        writer.transport.abort()


def head(target="/", **headers):
    fields = {"host": "localhost:8000", "connection": "close"} | headers
    lines = [f"{name.replace('_', '-')}: {value}" for name, value in fields.items()]
    return "\r\n".join([f"POST {target} HTTP/1.1", *lines, "", ""]).encode()


def ask(*pieces, pause=0, **options):
    """All that the server says before it closes the connection."""

    async def main():
        async with connected(**options) as (reader, writer, _):
            for piece in pieces:
                writer.write(piece)
                await asyncio.sleep(pause)
            return (await reader.read()).decode()

    return loop.run(main())


KEY = {"api_key": ["key"]}
PUBLIC = {"is_loopback": False}


@pytest.mark.parametrize(
    ("options", "headers", "flag"),
    [
        ({}, {"content_type": "application/x-www-form-urlencoded"}, None),
        ({}, {"host": "[::1]:80"}, None),
        ({}, {"host": "host.docker.internal:8000"}, None),
        ({}, {"origin": "http://localhost:3000"}, None),
        ({}, {"origin": "http://page.example", "content_type": "text/plain"}, "origins"),
        ({}, {"origin": "null"}, "origins"),
        ({}, {"origin": "http://localhost.page.example"}, "origins"),
        ({}, {"origin": "http://192.0.2.1"}, "origins"),
        ({}, {"host": "page.example:8000"}, "hosts"),
        ({}, {"host": "127.0.0.1.page.example"}, "hosts"),
        ({}, {"host": "["}, "hosts"),
        ({"allowed_hosts": ["LLM.example"]}, {"host": "llm.example:443"}, None),
        ({"allowed_hosts": ["*"]}, {"host": "llm.example"}, None),
        ({"allowed_origins": ["*"]}, {"origin": "http://page.example"}, None),
        ({"allowed_origins": ["http://a.example"]}, {"origin": "http://a.example"}, None),
        ({"allowed_origins": ["http://a.example"]}, {"origin": "http://localhost"}, "origins"),
        (KEY, {"host": "llm.example", "origin": "https://llm.example"}, None),
        (KEY, {"origin": "http://page.example"}, "origins"),
        (PUBLIC, {"host": "llm.example"}, None),
        (PUBLIC, {"host": "page.example", "origin": "http://page.example"}, "origins"),
        (PUBLIC | {"allowed_hosts": ["llm.example"]}, {"host": "page.example"}, "hosts"),
    ],
)
def test_a_foreign_page_or_host_is_refused(options, headers, flag):
    reply = ask(head(authorization="Bearer key", **headers), **options)
    assert reply.startswith("HTTP/1.1 403" if flag else "HTTP/1.1 200")
    assert (f"--allowed-{flag}" in reply) == bool(flag)
    assert ("access-control-allow-origin" in reply) == ("origin" in headers and not flag)


@pytest.mark.parametrize("piece_size", [100, 10_000])
def test_headers_have_a_limit_and_a_body_does_not_count(piece_size):
    def ask_in_pieces(data):
        pieces = (data[at : at + piece_size] for at in range(0, len(data), piece_size))
        return ask(*pieces, max_header_bytes=1024)

    room = 1024 - len(head(content_length=5000, x=""))
    assert ask_in_pieces(head(content_length=5000, x="a" * room) + bytes(5000)).endswith(
        "5000 bytes"
    )
    reply = ask_in_pieces(head(content_length=5000, x="a" * (room + 1)))
    assert reply.startswith("HTTP/1.1 431")
    assert "more than 1024 bytes; send fewer, or raise --max-header-bytes" in reply


def test_trailers_count_as_headers():
    data = head(transfer_encoding="chunked") + b"1\r\na\r\n0\r\nx: " + b"a" * 2048
    assert ask(data, max_header_bytes=1024).startswith("HTTP/1.1 431")


@pytest.mark.parametrize(
    ("first", "drip"),
    [
        (b"", b""),
        (b"POST / HTTP/1.1\r\nx: ", b"a"),
        (head(content_length=10**6), b"a"),
        (head(connection="keep-alive"), b"\r\n"),
        (head(connection="keep-alive", host="refused.example", content_length=10**6), b"a"),
        (b"GET /flood HTTP/1.1\r\n\r\n", b""),
        (head("/?sleep=60", connection="keep-alive") * 100, b""),
    ],
    ids=["silent", "headers", "body", "blank lines", "refused body", "unread", "pipelined"],
)
def test_a_client_cannot_keep_a_connection_by_doing_next_to_nothing(first, drip):
    async def main():
        async with connected(receive_timeout=TIMEOUT) as (_, writer, connections):
            writer.write(first)
            assert connections
            while connections:
                with suppress(RuntimeError):  # it is closed already
                    writer.write(drip)
                await asyncio.sleep(0.02)

    loop.run(main())


def test_a_long_answer_is_not_cut_off():
    assert ask(head(f"/?sleep={3 * TIMEOUT}"), receive_timeout=TIMEOUT).endswith("0 bytes")


def test_a_slow_but_steady_upload_is_not_cut_off():
    pieces = head(content_length=30 * 1024), *[bytes(1024)] * 30
    assert ask(*pieces, pause=0.05, receive_timeout=1).endswith("30720 bytes")
