"""What a chunk costs `ferrule bench serve`, against a mock that only writes.

    python benchmarks/serving_client.py [CHUNKS_A_SECOND]

The mock runs in a process of its own. Like an engine, it writes one chunk to each open stream in
a step, so nearly every chunk costs the client a read of its own.
"""

import json
import multiprocessing
import re
import socket
import sys
import time

import uvloop

from ferrule.cli.bench.traffic import Traffic
from ferrule.cli.bench.workloads import Workload
from ferrule.cli.endpoint import Endpoint

WORKLOAD = Workload("steady", num_prompts=256, prompt_len=512, max_tokens=1000)
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def event(finish_reason=None, usage=None):
    choice = {"index": 0, "text": " word", "logprobs": None, "finish_reason": finish_reason}
    chunk = {"id": f"cmpl-{'0' * 32}", "object": "text_completion", "created": 1_800_000_000}
    chunk |= {"model": "mock", "choices": [choice | {"token_ids": [12345]}], "usage": usage}
    data = f"data: {json.dumps(chunk)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


def mock(listener, chunks_per_second):
    clients = [listener.accept()[0] for _ in range(WORKLOAD.num_prompts)]
    for client in clients:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        request = b""
        while not re.search(rb"\r\n\r\n\{.*\}\}$", request):
            request += client.recv(1 << 16)
        client.sendall(HEAD)
    usage = {"prompt_tokens": WORKLOAD.prompt_len, "completion_tokens": WORKLOAD.max_tokens}
    steps = [event()] * (WORKLOAD.max_tokens - 1) + [event("length", usage) + b"0\r\n\r\n"]
    began = time.perf_counter()
    for step, data in enumerate(steps):
        time.sleep(max(began + step * len(clients) / chunks_per_second - time.perf_counter(), 0))
        for client in clients:
            client.sendall(data)


def main(chunks_per_second=50_000):
    with socket.create_server(("127.0.0.1", 0), backlog=WORKLOAD.num_prompts) as listener:
        arguments = (listener, float(chunks_per_second))
        multiprocessing.Process(target=mock, args=arguments, daemon=True).start()
        endpoint = Endpoint(f"http://127.0.0.1:{listener.getsockname()[1]}", None, 30)

        run = uvloop.run(Traffic(endpoint, "mock").run(WORKLOAD, WORKLOAD.jobs(0)))
    if errors := {visit.error for visit in run.visits if visit.error}:
        sys.exit("\n".join(errors))
    gaps = [gap for visit in run.visits for gap in visit.stream.gap_seconds]
    num_chunks = len(gaps) + len(run.visits)
    print(f"{num_chunks / run.seconds:,.0f} chunks a second")
    print(f"{1 - gaps.count(0) / num_chunks:.0%} of them came in a read of their own")
    print(f"{1e6 * run.client_cpu_seconds / num_chunks:.1f} µs of the client's CPU for each")
    print(f"{run.client_cpu_seconds / run.seconds:.0%} of one core")


if __name__ == "__main__":
    main(*sys.argv[1:])
