"""The Ray actor that holds some devices of one node, and starts a worker on each."""

import hmac
import os
import socket
import time
from contextlib import closing, suppress

import psutil

from ferrule.ipc.processes import Process, describe_end

from .worker_group import INTERFACE_VARIABLES, start_worker, stop_workers

CONNECT_SECONDS = 30
_SECRET_SECONDS = 2
# A machine that vanishes closes no connection. Unanswered probes end one within this time.
_DEAD_LINK_SECONDS = 4


class Host:
    """Its port is open only until the engine has connected, twice for each worker."""

    def __init__(self) -> None:
        self._processes: list[Process] = []

    def listen(self, holds_store: bool) -> tuple[str, int, str | None]:
        """This node's address, the port for the engine, and the ranks' rendezvous if it is here."""
        from ray.util import get_node_ip_address

        self._address = address = get_node_ip_address()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family)
        self._store = socket.create_server((address, 0), family=family) if holds_store else None
        rendezvous = None
        if self._store:
            host = f"[{address}]" if ":" in address else address
            rendezvous = f"tcp://{host}:{self._store.getsockname()[1]}#{self._store.fileno()}"
        return address, self._listener.getsockname()[1], rendezvous

    def start(self, secrets: list[bytes]) -> list[int]:
        """Each worker has two secrets, for its steps and its lifeline. Gives the processes' ids."""
        with closing(self._listener):
            ends = accept_known(self._listener, secrets)
        interface = _interface(self._address)
        env = {name: os.environ.get(name, interface) for name in INTERFACE_VARIABLES}
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray's choice, which ignores idle cores
        for steps, lifeline in zip(ends[::2], ends[1::2], strict=True):
            # Probes are sent only on an idle connection, and pulses keep this end busy.
            limit = _DEAD_LINK_SECONDS * 1000
            lifeline.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit)
            shared = [self._store.fileno()] if self._store else []
            self._processes.append(start_worker(steps, lifeline, shared, env))
            if self._store:  # rank 0 has it now
                self._store.close()
                self._store = None
        return [process.pid for process in self._processes]

    def describe_end(self, index: int) -> str:
        return describe_end(self._processes[index])

    def stop(self) -> None:
        stop_workers(self._processes)


def connect(address: str, port: int, secret: bytes) -> socket.socket:
    connection = socket.create_connection((address, port), _DEAD_LINK_SECONDS)
    connection.sendall(secret)
    return _tuned(connection)


def is_listening(address: str, port: int) -> bool:
    """The kernel answers for a process however busy it is."""
    with suppress(OSError), socket.create_connection((address, port), _DEAD_LINK_SECONDS):
        return True
    return False


def accept_known(listener: socket.socket, secrets: list[bytes]) -> list[socket.socket]:
    """The connection that opens with each secret, which counts once. Any other is closed."""
    known: dict[bytes, socket.socket] = {}
    deadline = time.monotonic() + CONNECT_SECONDS
    while len(known) < len(secrets):
        if (remaining := deadline - time.monotonic()) <= 0:
            raise TimeoutError(f"the engine did not connect within {CONNECT_SECONDS} s")
        listener.settimeout(remaining)
        connection, _ = listener.accept()
        offer = _first_bytes(connection, len(secrets[0]))
        if offer not in known and any(hmac.compare_digest(offer, each) for each in secrets):
            known[offer] = _tuned(connection)
        else:
            connection.close()
    return [known[secret] for secret in secrets]


def _first_bytes(connection: socket.socket, count: int) -> bytes:
    connection.settimeout(_SECRET_SECONDS)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, count)
    with suppress(OSError):
        return connection.recv(count)
    return b""


def _tuned(connection: socket.socket) -> socket.socket:
    connection.setblocking(True)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 1),
        (socket.TCP_KEEPINTVL, 1),
        (socket.TCP_KEEPCNT, _DEAD_LINK_SECONDS - 1),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection


def _interface(address: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            return name
    return "lo"  # it has the whole of 127.0.0.0/8, and lists one address
