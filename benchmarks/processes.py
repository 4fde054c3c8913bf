"""Commands and servers that a benchmark starts, and that end with it."""

import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException

import psutil

EXIT_SECONDS = 10


class StageError(Exception):
    pass


@contextmanager
def running(log, *words, stdout=None):
    """A running command. Neither it nor its children outlive the block."""
    command = list(map(str, words))
    print("$", *command, file=log, flush=True)
    child = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout or log, stderr=log)
    try:
        yield child
    finally:
        if child.poll() is None:
            end(child, log)


def end(child, log):
    family = [child, *child.children(recursive=True)]
    child.terminate()
    for process in psutil.wait_procs(family, EXIT_SECONDS)[1]:
        print(f"process {process.pid} was still there {EXIT_SECONDS} s after SIGTERM", file=log)
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(family, EXIT_SECONDS)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def wait_until_healthy(server, port, timeout):
    deadline = time.monotonic() + timeout
    while server.poll() is None:
        connection = HTTPConnection("127.0.0.1", port, timeout=1)
        with suppress(OSError, HTTPException), closing(connection):
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return
        if time.monotonic() > deadline:
            raise StageError(f"the server was not ready in {timeout:g} s")
        time.sleep(0.1)
    raise StageError(f"the server ended with status {server.returncode} while it started")
