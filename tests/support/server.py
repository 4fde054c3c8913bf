"""A real server, in a process of its own, on a free loopback port."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

SERVE = ("ferrule", "serve")
START_SECONDS = 180


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    def json(self):
        return json.loads(self.text)

    def events(self):
        """A stream's chunks. It must have ended properly."""
        *frames, done, rest = self.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", ""), self.text[-500:]
        return [json.loads(frame.removeprefix("data: ")) for frame in frames]


def wait_for(condition, seconds=20):
    """Its first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
    return value


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


class Server:
    def __init__(self, process, log_path, key):
        self.process, self.key = process, key
        self._log_path = log_path

    def wait_until_ready(self):
        def announcement():
            assert self.process.poll() is None, self.log()
            return re.search(r"Serving '(.*)' at (\S+)\n", self.log())

        self.model, self.url = wait_for(announcement, START_SECONDS).groups()

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    @cached_property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "-", max_retries=0)

    def async_client(self):
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=self.key or "-", max_retries=0)

    def begin(self, method, path, body=None, headers=None):
        """A connection on which the request has been sent. A header that is None is left out."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        usual = {
            "content-type": "application/json",
            "authorization": self.key and f"Bearer {self.key}",
        }
        given = {name: value for name, value in (usual | (headers or {})).items() if value}
        connection.request(method, path, data, given)
        return connection

    def request(self, method, path, body=None, headers=None):
        with closing(self.begin(method, path, body, headers)) as connection:
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read().decode())

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body, headers=None):
        return self.request("POST", path, body, headers)

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        found = [s for s in self.samples() if s.name == name and labels.items() <= s.labels.items()]
        assert found, f"no metric {name} with {labels}"
        return sum(sample.value for sample in found)

    def wait_until_idle(self, seconds=20):
        gauges = {f"vllm:num_requests_{state}" for state in ("running", "waiting")}
        gauges.add("vllm:kv_cache_usage_perc")
        wait_for(lambda: not any(s.value for s in self.samples() if s.name in gauges), seconds)

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def log(self):
        return self._log_path.read_text()


@contextmanager
def launch(*words, module=SERVE, key=None, env=None, python=sys.executable):
    """A server that may still be loading. `key` is what requests send, if it wants one."""
    command = [python, "-m", *module, *map(str, words)]
    for flag, value in (("--port", "0"), ("--device", "cpu")):
        command += [] if flag in command else [flag, value]
    inherited = {name: value for name, value in os.environ.items() if "_API_KEY" not in name}
    environment = inherited | {"FERRULE_LOGGING_LEVEL": "INFO"} | (env or {})
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        server = Server(process, Path(log.name), key)
        try:
            yield server
        finally:
            if "client" in vars(server):
                server.client.close()
            process.kill()  # its engine follows
            process.wait()


@contextmanager
def serve(*words, **options):
    with launch(*words, **options) as server:
        server.wait_until_ready()
        yield server
