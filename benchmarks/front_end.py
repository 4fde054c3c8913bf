"""The processor time that the server takes for each streamed token, with no model behind it.

256 clients stream requests the size of `mixed` from a real server, whose device is a timer. The
time is the kernel's count for each process, so it includes HTTP, system calls and each request's
own cost.
"""

import argparse
import asyncio
import json
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from ferrule.api.engine_args import DEFAULT_MODEL
from ferrule.cli.table import format_table
from ferrule.server import loop

NUM_CLIENTS = 256
ROUTES = ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"]
WORDS = ["open", "the", "file", "and", "read", "it", "again", "now"]  # a token each
SERVER = (
    "import sys; from ferrule.cluster import engine_process; from ferrule.cli import main\n"
    "engine_process.MAIN_MODULE = 'fake_engine'; sys.exit(main())"
)


class Client(asyncio.Protocol):
    """It only counts events, so that it is never the one to fall behind."""

    def __init__(self, requests: list[bytes]) -> None:
        self.requests = requests
        self.num_chunks = 0
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        transport.write(self.requests.pop())

    def data_received(self, data: bytes) -> None:
        self.num_chunks += data.count(b"data: {")
        if b'"error":{' in data:
            self.done.set_exception(RuntimeError(data))
        elif data.endswith(b"0\r\n\r\n") and self.requests:
            self.transport.write(self.requests.pop())
        elif data.endswith(b"0\r\n\r\n"):
            self.transport.close()
            self.done.set_result(self.num_chunks)


def make_requests(count: int, route: str) -> tuple[list[bytes], int]:
    draw, requests, num_tokens = random.Random(0), [], 0
    for _ in range(count):
        prompt = draw.choices(range(1000, 30_000), k=draw.randint(100, 1024))
        num_tokens += (max_tokens := draw.randint(100, 1024))
        chat = [{"role": "user", "content": " ".join(WORDS[i % len(WORDS)] for i in prompt)}]
        fields = {
            "/v1/completions": {"prompt": prompt, "max_tokens": max_tokens},
            "/v1/responses": {"input": chat, "max_output_tokens": max_tokens},
        }.get(route, {"messages": chat, "max_tokens": max_tokens})
        body = json.dumps(fields | {"ignore_eos": True, "stream": True}).encode()
        head = f"POST {route} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
        requests.append(head.encode() + body)
    return requests, num_tokens


async def stream_all(port: int, requests: list[bytes]) -> int:
    connect = asyncio.get_running_loop().create_connection
    opening = (connect(lambda: Client(requests), "127.0.0.1", port) for _ in range(NUM_CLIENTS))
    clients = await asyncio.gather(*opening)
    return sum(await asyncio.gather(*(client.done for _, client in clients)))


@contextmanager
def fake_server(model: str, step_ms: float, *flags: str) -> Iterator[tuple[psutil.Process, int]]:
    """The front end's process and its port."""
    command = [sys.executable, "-c", SERVER, "serve", model, "--port", "0", *flags]
    environment = os.environ | {"STEP_MS": str(step_ms), "PYTHONPATH": str(Path(__file__).parent)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            said = ""
            while not (ready := re.search(r"Serving .*:(\d+)\b", line := server.stderr.readline())):
                assert line, f"the server did not start:\n{said}"
                said += line
            log = subprocess.Popen(["cat"], stdin=server.stderr, stdout=subprocess.DEVNULL)
            yield psutil.Process(server.pid), int(ready[1])
        finally:
            server.terminate()
    log.wait()


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def measure(args: argparse.Namespace, step_ms: float, route: str, *, has_text: bool) -> list[str]:
    requests, num_tokens = make_requests(args.requests, route)
    flags = [] if has_text else ["--skip-tokenizer-init"]
    with fake_server(args.model, step_ms, *flags) as (front, port):
        processes = [front, *front.children()]
        before, began = list(map(cpu_seconds, processes)), time.perf_counter()
        num_chunks = loop.run(stream_all(port, requests))
        seconds = time.perf_counter() - began
        used = [cpu_seconds(each) - then for each, then in zip(processes, before, strict=True)]
    return [
        *("text" if has_text else "ids", route, f"{step_ms:g}"),
        *(f"{num_tokens / seconds:,.0f}", f"{num_tokens / num_chunks:.2f}"),
        *(f"{1e6 * each / num_tokens:.1f}" for each in used),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="it lends its tokenizer")
    parser.add_argument("--step-ms", type=float, nargs="+", default=[6.4, 0], help="a step's time")
    parser.add_argument("--endpoints", nargs="+", choices=ROUTES, default=ROUTES, metavar="ROUTE")
    parser.add_argument("--requests", type=int, default=1024)
    args = parser.parse_args()
    if args.requests < NUM_CLIENTS:
        parser.error(f"--requests is {args.requests}; give at least {NUM_CLIENTS}, one a client")
    streams = [(ROUTES[0], False), *((route, True) for route in args.endpoints)]
    rows = [measure(args, ms, x, has_text=text) for ms in args.step_ms for x, text in streams]
    header = [
        "stream",
        "route",
        "step, ms",
        "tokens/s",
        "tokens/chunk",
        "front end, µs",
        "engine, µs",
    ]
    print(format_table(header, rows))


if __name__ == "__main__":
    main()
