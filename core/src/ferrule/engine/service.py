"""The step loop, driven by messages from another process."""

import time

from .channel import Channel
from .engine import Engine
from .messages import Abort, Add, Command, PrefixCacheReset, Report, ResetPrefixCache

# Steps that give no update still change the statistics, which are never older than this.
_STATS_SECONDS = 0.1


def serve(engine: Engine, channel: Channel[Command]) -> None:
    """Runs until the other end hangs up, which raises `EOFError`."""
    reported_at = 0.0
    while True:
        commands = channel.receive(wait=not engine.has_unfinished)
        for command in commands:
            _obey(engine, command, channel)
        updates, now = engine.step(), time.monotonic()
        if updates or commands or now > reported_at + _STATS_SECONDS:
            channel.send(Report(updates, engine.stats(), now))
            reported_at = now


def _obey(engine: Engine, command: Command, channel: Channel[Command]) -> None:
    match command:
        case Add(requests):
            for request in requests:
                engine.add(request)
        case Abort(samples):
            for request_id, index in samples:
                engine.abort(request_id, index)
        case ResetPrefixCache():
            channel.send(PrefixCacheReset(engine.reset_prefix_cache()))
