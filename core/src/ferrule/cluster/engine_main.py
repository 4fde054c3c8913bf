"""The engine's process: `python -m ferrule.cluster.engine_main SOCKET_FD PARENT_PID [REPLICA]`."""

import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing

from ferrule.api.engine_args import EngineArgs
from ferrule.api.logs import show_logs
from ferrule.ipc.channel import Channel
from ferrule.ipc.processes import keep_from_forks
from ferrule.scheduling.interface import AnyEngine
from ferrule.scheduling.pooling import AnyPoolingEngine

from .engine_messages import Command, Failure, Ready, Start
from .engine_service import serve
from .pooling_replicas import PoolingReplicas
from .pooling_service import serve_pooling
from .replicas import Replicas
from .startup import start_engine, start_replica

_PARENT_POLL_SECONDS = 0.25
_LAST_WORDS_SECONDS = 2


def main(start: Callable[[EngineArgs], AnyEngine] = start_engine) -> int:
    descriptor, parent_pid, *replica = map(int, sys.argv[1:])
    threading.Thread(target=_exit_with, args=[parent_pid], daemon=True).start()
    # A supervisor may signal every process of a service, and the parent needs this one to drain.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    connection = keep_from_forks(socket.socket(fileno=descriptor))
    with closing(Channel[Command](connection, Command)) as channel:
        try:
            (first,) = channel.receive(wait=True)
            assert isinstance(first, Start)
            logging.getLogger("ferrule").setLevel(first.log_level)
            show_logs()
            args = EngineArgs(**first.engine_args)
            engine = start_replica(args, *replica) if replica else start(args)
        except Exception as error:
            return _report(error, channel)
        if isinstance(engine, Replicas | PoolingReplicas):
            engine.wake_for(channel)
        gc.freeze()  # or each full collection would walk all of torch, in the middle of a step
        channel.send(Ready(engine.info))
        try:
            if isinstance(engine, AnyPoolingEngine):
                serve_pooling(engine, channel)
            else:
                serve(engine, channel)
        except EOFError:
            engine.close()
        except Exception as error:  # the device's state is unknown now
            return _report(error, channel)
    return 0


def _report(error: Exception, channel: Channel[Command]) -> int:
    channel.send(Failure.of(error))
    channel.flush(_LAST_WORDS_SECONDS)
    return 1


def _exit_with(parent_pid: int) -> None:
    """The socket cannot tell: nobody reads it during the load, and a fork may hold it open."""
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(main())
