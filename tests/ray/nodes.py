"""Ray nodes on this machine, which listen on loopback and call nobody outside."""

import secrets
import socket
import subprocess
import sys
from contextlib import suppress

import psutil

from tests.support.server import wait_for

ENV = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: take loopback for the node's address
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_raylet_start_wait_time_s": "180",
    "RAY_agent_register_timeout_ms": "180000",
}
# Unless these are given, a node gives up on an agent that a busy machine is slow to start.
AGENT_PORTS = (
    "runtime-env-agent",
    "dashboard-agent-grpc",
    "dashboard-agent-listen",
    "metrics-export",
)
# Even with the dashboard and usage statistics off, the dashboard's process asks the clouds'
# metadata services where it is, and reports that statistics are off. So it is never started.
# To join a cluster, `ray start` needs clusters on, and must then be kept to loopback by hand.
RAY = """
from unittest.mock import patch
from ray._private.node import Node
from ray.scripts.scripts import main
with (
    patch.object(Node, "start_api_server"),
    patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True),
    patch("ray._private.services.get_node_ip_address", return_value="127.0.0.1"),
):
    main()
"""


class Node:
    def __init__(self, log_path, num_cpus, *words):
        command = [sys.executable, "-u", "-c", RAY, "start", "--block", "--disable-usage-stats"]
        command += ["--node-ip-address=127.0.0.1", f"--num-cpus={num_cpus}", "--num-gpus=0"]
        command += [f"--object-store-memory={2**28}", *words]
        command += [f"--{name}-port={free_port()}" for name in AGENT_PORTS]
        self._log_path = log_path
        with log_path.open("w") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log)

    def wait_until_ready(self):
        def is_ready():
            assert self._process.poll() is None, self._log_path.read_text()
            return "Ray runtime started" in self._log_path.read_text()

        wait_for(is_ready, 180)

    def processes(self):
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self._process.pid)
            return [root, *root.children(recursive=True)]
        return []

    def kill(self, spare=()):
        if self._process.poll() is None:
            for process in self.processes():
                with suppress(psutil.NoSuchProcess):
                    if process not in spare:
                        process.kill()
        self._process.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
