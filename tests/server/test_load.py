"""Clients that leave, lag or ask for too much, with and without a key and a middleware."""

import json
import socket
from contextlib import ExitStack, closing

import openai
import pytest

from tests.support.server import serve, wait_for

pytestmark = pytest.mark.xdist_group("server_load")

ENDLESS = {"prompt": [5, 6, 7], "max_tokens": 900_000, "ignore_eos": True}
MIDDLEWARE = """
async def stamp(request, call_next):
    response = await call_next(request)
    response.headers["x-stamp"] = "yes"
    return response
"""


@pytest.fixture(scope="module", params=["plain", "guarded"])
def server(request, tiny, tmp_path_factory):
    flags, options = ["--max-queued-requests", 4, "--max-body-bytes", "1K"], {}
    if request.param == "guarded":
        folder = tmp_path_factory.mktemp("middleware")
        (folder / "stamps.py").write_text(MIDDLEWARE)
        flags += ["--middleware", "stamps.stamp"]
        options = {"key": "key", "env": {"VLLM_API_KEY": "key", "PYTHONPATH": str(folder)}}
    with serve(*tiny, *flags, **options) as server:
        yield server
        assert "Traceback" not in server.log()


def begin(server, **fields):
    return closing(server.begin("POST", "/v1/completions", ENDLESS | fields))


def wait_for_gauges(server, running, waiting):
    names = ("vllm:num_requests_running", "vllm:num_requests_waiting")
    wait_for(lambda: tuple(map(server.metric, names)) == (running, waiting))


def test_token_ids_stream_without_a_tokenizer(server):
    body = ENDLESS | {"max_tokens": 300, "seed": 1}
    whole = server.post("/v1/completions", body)
    chunks = server.post("/v1/completions", body | {"stream": True}).events()
    token_ids = [i for chunk in chunks for i in chunk["choices"][0]["token_ids"]]
    assert token_ids == whole.json()["choices"][0]["token_ids"]
    assert len(token_ids) == 300
    assert whole.headers["x-stamp"] == ("yes" if server.key else None)
    assert server.get("/version", {"authorization": None}).status == (401 if server.key else 200)
    assert "skip_tokenizer_init" in server.post("/v1/completions", {"prompt": "Hi"}).text


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place_queued_or_running(server, stream):
    num_aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    with begin(server, stream=stream, n=2):
        wait_for_gauges(server, running=1, waiting=0)
        with begin(server, stream=stream):
            wait_for_gauges(server, running=1, waiting=1)
        wait_for_gauges(server, running=1, waiting=0)
        assert server.metric("vllm:kv_cache_usage_perc") > 0
    server.wait_until_idle()
    assert server.metric("vllm:request_success_total", finished_reason="abort") == num_aborted + 3


def test_a_client_that_leaves_in_the_middle_of_its_body_harms_nothing(server):
    server.begin("POST", "/v1/completions", b"{", {"content-length": "100"}).close()
    assert server.post("/v1/completions", {"prompt": [5]}).status == 200


def test_a_reader_that_stops_stalls_nobody_and_loses_nothing(server):
    """The reply outgrows the sockets' buffers, so the server's writes do wait."""
    fields = {"stream": True, "max_tokens": 3000, "logprobs": 20, "n": 2, "request_id": "x" * 256}
    with begin(server, **fields) as slow:
        slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        response = slow.getresponse()
        server.wait_until_idle(60)
        assert server.post("/v1/completions", {"prompt": [5]}).status == 200
        *frames, done, _ = response.read().split(b"\n\n")
    chunks = [json.loads(frame.removeprefix(b"data: ")) for frame in frames]
    assert sum(len(chunk["choices"][0]["token_ids"]) for chunk in chunks) == 6000
    assert done == b"data: [DONE]"


def test_a_full_queue_is_a_429_until_there_is_room(server):
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(begin(server))
        wait_for_gauges(server, running=2, waiting=1)
        with pytest.raises(openai.RateLimitError, match="--max-queued-requests"):
            server.client.completions.create(model="tiny", prompt=[[5], [6]])
        stack.enter_context(begin(server))
        wait_for_gauges(server, running=2, waiting=2)
        assert server.post("/v1/completions", ENDLESS).headers["retry-after"] == "1"
        assert server.get("/health").status == 200
    server.wait_until_idle()
    assert len(server.client.completions.create(model="tiny", prompt=[[5]] * 4).choices) == 4
    with pytest.raises(openai.BadRequestError, match="5 prompts and the whole queue holds 4"):
        server.client.completions.create(model="tiny", prompt=[[5]] * 5)


def test_a_large_body_is_a_413_whether_or_not_it_says_its_size(server):
    fitting = b'{"prompt": [5]}'.ljust(1024)
    assert server.post("/v1/completions", fitting).status == 200
    for body in (fitting + b" ", iter([fitting, b" "]), fitting * 4096):
        reply = server.post("/v1/completions", body)
        assert (reply.status, reply.json()["error"]["code"]) == (413, 413)
    assert server.post("/v1/completions", b"", {"content-length": str(2**40)}).status == 413
