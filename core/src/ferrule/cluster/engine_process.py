"""The engine's process, as its parent sees it."""

import dataclasses
import logging
import os
import socket
import subprocess
from contextlib import suppress

from ferrule.api.engine_args import EngineArgs
from ferrule.ipc.channel import Channel
from ferrule.ipc.processes import describe_end, start_module
from ferrule.text.checks import InputError
from ferrule.worker.protocol import WorkerInfo

from .engine_messages import Event, Failure, Ready, Start

MAIN_MODULE = "ferrule.cluster.engine_main"
_EXIT_SECONDS = 5


class EngineProcess:
    """It starts loading at once, and ends when this process does, however that comes about."""

    def __init__(self, args: EngineArgs, replica: int | None = None) -> None:
        """With `replica`, it is only that one of the engine's. The first logs for all."""
        ours, theirs = socket.socketpair()
        self.channel = Channel[Event](ours, Event)
        self._is_ready = False
        fields = {field.name: getattr(args, field.name) for field in dataclasses.fields(EngineArgs)}
        level = logging.getLogger("ferrule").getEffectiveLevel()
        if replica:
            level, fields["use_tqdm_on_load"] = max(level, logging.WARNING), False
        with theirs:
            try:
                self.channel.send(Start(fields, level))
            except (TypeError, OverflowError) as error:
                self.channel.close()
                raise InputError(f"engine arguments must hold only JSON data: {error}") from None
            arguments = [theirs.fileno(), os.getpid(), *([] if replica is None else [replica])]
            self._child = start_module(MAIN_MODULE, *arguments, descriptors=[theirs.fileno()])
        self._name = "the engine's process" if replica is None else f"replica {replica}'s process"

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
        return f"{self._name} {describe_end(self._child)}"

    def stop(self, *, at_once: bool = False) -> None:
        """Any thread may call this. Once it returns, the device's memory is free."""
        self.channel.hang_up()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_EXIT_SECONDS if self._is_ready and not at_once else 0)
        self._child.kill()
        self._child.wait()
