"""The engine's process, as its parent sees it."""

import dataclasses
import logging
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from ferrule.engine.channel import Channel
from ferrule.engine.messages import Event, Failure, Ready, Start
from ferrule.text.checks import InputError
from ferrule.worker.protocol import WorkerInfo

from .engine_args import EngineArgs

MAIN_MODULE = "ferrule.api.engine_main"
_EXIT_SECONDS = 5


class EngineProcess:
    """It starts loading at once, and ends when this process does, however that comes about."""

    def __init__(self, args: EngineArgs) -> None:
        ours, theirs = socket.socketpair()
        self.channel = Channel[Event](ours, Event)
        self._is_ready = False
        fields = {field.name: getattr(args, field.name) for field in dataclasses.fields(EngineArgs)}
        with theirs:
            try:
                self.channel.send(Start(fields, logging.getLogger("ferrule").getEffectiveLevel()))
            except (TypeError, OverflowError) as error:
                self.channel.close()
                raise InputError(f"engine arguments must hold only JSON data: {error}") from None
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", MAIN_MODULE, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )

    @property
    def has_ended(self) -> bool:
        return self._child.poll() is not None

    def wait_until_ready(self) -> WorkerInfo:
        """Raises what the start-up raised."""
        try:
            event = self.channel.receive(wait=True)[0]
        except EOFError:
            raise RuntimeError(f"{self.describe_end()} while it loaded the model") from None
        if isinstance(event, Failure):
            raise event.as_error()
        assert isinstance(event, Ready)
        self._is_ready = True
        return event.info

    def describe_end(self) -> str:
        """For when it has hung up without a word."""
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(0.5)
        status = self._child.returncode
        if status == -signal.SIGKILL:
            return "the engine's process was killed (SIGKILL: is the machine out of memory?)"
        if status is not None and status < 0:
            return f"the engine's process died ({signal.strsignal(-status)})"
        return "the engine's process exited" + ("" if status is None else f" with status {status}")

    def stop(self) -> None:
        """Any thread may call this. Once it returns, the device's memory is free."""
        self.channel.hang_up()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_EXIT_SECONDS if self._is_ready else 0)
        self._child.kill()
        self._child.wait()
