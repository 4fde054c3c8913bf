"""Starting, stopping and dying."""

import http.client
import os
import signal
import socket
import ssl
import subprocess
from contextlib import closing
from shutil import which

import openai
import psutil
import pytest

from tests.support.server import has_ended, launch, serve, wait_for
from tests.support.text import write_tiny_model

ENDLESS = {"model": "tiny", "prompt": [5], "max_tokens": 900_000}
NO_EOS = {"ignore_eos": True}


def test_a_dead_engine_ends_requests_turns_health_red_and_then_ends_the_server(tiny):
    with serve(*tiny, "--shutdown-timeout", 3) as server:
        stream = server.client.completions.create(**ENDLESS, stream=True, extra_body=NO_EOS)
        with closing(server.begin("POST", "/v1/completions", ENDLESS | NO_EOS)) as unstreamed:
            wait_for(lambda: server.metric("vllm:num_requests_running") == 2)
            server.children()[0].kill()
            with pytest.raises(openai.APIError, match="was killed"):
                list(stream)
            assert unstreamed.getresponse().status == 503
        assert server.get("/health").status == 503
        assert server.post("/v1/completions", ENDLESS | {"stream": True}).status == 503
        assert server.process.wait(20) == 1


def test_sigterm_lets_open_requests_finish_until_the_timeout(tiny):
    with serve(*tiny, "--shutdown-timeout", 4) as server:
        (engine,) = server.children()
        engine.suspend()  # so that both are open when the signal comes
        endless, short = (
            server.client.completions.create(**ENDLESS | limit, stream=True, extra_body=NO_EOS)
            for limit in ({}, {"max_tokens": 50})
        )
        server.process.terminate()
        engine.terminate()  # as systemd does
        wait_for(lambda: "Waiting for connections" in server.log())
        engine.resume()
        with pytest.raises(ConnectionError):
            server.get("/health")
        assert sum(len(chunk.choices[0].token_ids) for chunk in short) == 50
        with pytest.raises(openai.APIError, match="shut down"):
            list(endless)
        assert server.process.wait(20) == 0
        assert has_ended(engine)
        assert "Traceback" not in server.log()


def test_the_engine_does_not_outlive_sigkill_and_the_port_is_free_again(tiny):
    with serve(*tiny) as server:
        (engine,) = server.children()
        with closing(server.begin("POST", "/v1/completions", ENDLESS | NO_EOS)):
            wait_for(lambda: server.metric("vllm:num_requests_running"))
            server.process.kill()
            wait_for(lambda: has_ended(engine))
    with launch(*tiny, "--port", server.port) as again:
        wait_for(again.children)  # it has bound the port by then


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_the_engine_ends_with_its_parent_while_it_loads(tiny, tmp_path, number):
    """Opening a pipe that nobody writes to stands for a load that takes minutes."""
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "def stall(event, details):\n"
        "    if event == 'import' and details[0] == 'torch':\n"
        f"        print('stalled', flush=True); open({str(pipe)!r})\n"
        "sys.addaudithook(stall)\n"
    )
    with launch(*tiny, env={"PYTHONPATH": str(tmp_path)}) as server:
        wait_for(lambda: "stalled" in server.log(), 60)
        (engine,) = server.children()
        server.process.send_signal(number)
        assert server.process.wait(20) in (-number, 128 + number)
        wait_for(lambda: has_ended(engine))
        assert "Traceback" not in server.log()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--port", "TAKEN"], "Address already in use"),
        (["--ssl-certfile", "missing.pem"], "missing.pem"),
        (["--middleware", "missing.name"], "cannot be imported"),
    ],
)
def test_a_mistake_is_one_line_before_the_model_loads(tmp_path, flags, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [taken.getsockname()[1] if flag == "TAKEN" else flag for flag in flags]
        with launch(write_tiny_model(tmp_path), *flags) as server:
            assert server.process.wait(60) == 1
            greeting, line = server.log().splitlines()
    assert "Ferrule" in greeting
    assert words in line


@pytest.mark.skipif(not which("openssl"), reason="needs openssl to make a certificate")
def test_tls_on_a_unix_socket(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    key, certificate, path = (str(folder / name) for name in ("key", "certificate", "socket"))
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=ferrule"]
    subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    with socket.socket(socket.AF_UNIX) as left_behind:
        left_behind.bind(path)
    with serve(*tiny, "--uds", path, "--ssl-keyfile", key, "--ssl-certfile", certificate) as server:
        context = ssl.create_default_context(cafile=certificate)
        with closing(http.client.HTTPConnection("ferrule")) as connection:
            connection.sock = context.wrap_socket(
                socket.socket(socket.AF_UNIX), server_hostname="ferrule"
            )
            connection.sock.connect(path)
            connection.request("GET", "/health")
            assert connection.getresponse().status == 200
        assert psutil.Process(server.process.pid).net_connections("inet") == []
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(20) == 0
    assert not os.path.exists(path)
