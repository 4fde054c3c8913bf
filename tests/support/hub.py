"""Real models for tests, fetched once, and a mock of the hub."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import pytest

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA_14M = "EleutherAI/pythia-14m"
PYTHIA_160M = "EleutherAI/pythia-160m"

_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


@cache
def model_folder(name):
    """A local folder with the model. The hub is asked only if nothing on this machine has it.

    For a machine with no network, FERRULE_TEST_MODELS names a folder that holds `pythia-14m/`
    and so on.
    """
    if root := os.environ.get("FERRULE_TEST_MODELS"):
        folder = Path(root, name.partition("/")[2])
        if folder.is_dir():
            return folder

    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for filename in ("generation_config.json",) * (name == SMOL) + _FILES:
        path = try_to_load_from_cache(name, filename)
        if not isinstance(path, str):
            path = hf_hub_download(name, filename)
    return Path(path).parent


class Call(NamedTuple):
    method: str
    path: str
    token: str | None


class MockHub:
    """The routes that huggingface_hub reads a model through."""

    def __init__(self):
        self.calls = []
        self.before_call = lambda call: None
        """It may give a status to fail the call with."""
        self._commits, self._files = {}, {}  # by name and revision; by commit

    def push(self, name, folder, branch="main"):
        """Gives the commit."""
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        commit = hashlib.sha1(f"{name} {len(self._files)}".encode()).hexdigest()
        self._files[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        self._commits[name, branch] = self._commits[name, commit] = commit
        return commit

    def fail(self, status, ending=""):
        """From now on, the calls whose path ends so. None ends the failures."""
        self.before_call = lambda call: call.path.endswith(ending) and status

    def downloads(self):
        paths = (call.path for call in self.calls if call.method == "GET")
        return sorted(path.split("/", 5)[5] for path in paths if "/resolve/" in path)

    def answer(self, call):
        """The status, the headers and the body."""
        self.calls.append(call)
        if status := self.before_call(call):
            return status, {}, b""
        route = re.fullmatch(r"(?:/api/models)?/(\w+/[\w-]+)(?:/(\w+)/([^/]+)/?(.*))?", call.path)
        if not route or not any(name == route[1] for name, _ in self._commits):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        name, kind, revision, filename = route.groups()
        if not (commit := self._commits.get((name, revision or "main"))):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files, headers = self._files[commit], {"X-Repo-Commit": commit}
        if filename and filename not in files:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        if kind == "resolve":
            return 200, headers | {"ETag": _blob_id(files[filename])}, files[filename]
        if kind == "tree":
            body = [
                {"type": "file", "path": path, "size": len(data), "oid": _blob_id(data)}
                for path, data in files.items()
            ]
        else:
            body = {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
        return 200, headers, json.dumps(body).encode()


def _blob_id(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def mock_hub(cache_folder):
    """On loopback, with an empty cache, for this process and its children. No retry waits."""
    from huggingface_hub import constants

    hub = MockHub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(ConnectionError):  # the client has given up
                self.wfile.write(self.do_HEAD())

        def do_HEAD(self):
            path = unquote(urlsplit(self.path).path)
            status, headers, body = hub.answer(
                Call(self.command, path, self.headers["Authorization"])
            )
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def log_message(self, *_):
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "HF_HUB_CACHE": str(cache_folder),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            patch.setattr(constants, name, value)
            patch.setenv(name, str(value))
        patch.setenv("HF_ENDPOINT", url)
        patch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
        try:
            yield hub
        finally:
            server.shutdown()
