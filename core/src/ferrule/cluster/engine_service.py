"""The step loop, driven by messages from another process."""

import time

from ferrule.ipc.channel import Channel
from ferrule.scheduling.control import Control
from ferrule.scheduling.interface import AnyEngine

from .engine_link import RequestReceiver
from .engine_messages import (
    Abort,
    Add,
    AddPiece,
    Command,
    DropAdapter,
    Failure,
    PrefixCacheReset,
    Report,
    ResetPrefixCache,
    Steer,
    Steered,
)

# Steps that give no update still change the statistics, which are never older than this.
STATS_SECONDS = 0.1
# An idle engine steps this often, which is when it notices a dead worker.
IDLE_SECONDS = 0.25
# A socket holds little, so a large message gets this long between two steps, or it would take many.
_READING_SECONDS = 0.01


def serve(engine: AnyEngine, channel: Channel[Command]) -> None:
    """Runs until the other end hangs up, which raises `EOFError`."""
    reported, reported_at = engine.stats(), 0.0
    receiver, control, is_held = RequestReceiver(), Control(engine), False
    while True:
        if is_held or not engine.has_unfinished:
            channel.poll(IDLE_SECONDS)
        commands = receive(channel)
        for command in commands:
            if isinstance(command, Steer):
                _steer(control, command, channel)
                is_held = control.is_holding
            else:
                _obey(engine, command, channel, receiver)
        updates, now = engine.step(), time.monotonic()
        is_stale = now > reported_at + STATS_SECONDS and engine.stats() != reported
        if updates or commands or is_stale:
            reported, reported_at = engine.stats(), now
            channel.send(Report(updates, reported, now))


def receive(channel: Channel[Command]) -> list[Command]:
    commands, deadline = channel.receive(), time.monotonic() + _READING_SECONDS
    while (
        channel.is_mid_message and (left := deadline - time.monotonic()) > 0 and channel.poll(left)
    ):
        commands += channel.receive()
    return commands


def _steer(control: Control, command: Steer, channel: Channel[Command]) -> None:
    try:
        value = getattr(control, command.action)(**command.arguments)
        channel.send(Steered(control.status, value))
    except Exception as error:
        channel.send(Steered(control.status, None, Failure.of(error)))


def _obey(
    engine: AnyEngine, command: Command, channel: Channel[Command], receiver: RequestReceiver
) -> None:
    match command:
        case Add():
            for request in receiver.requests(command):
                engine.add(request)
        case AddPiece() | DropAdapter():
            receiver.obey(command)
        case Abort(samples):
            for request_id, index in samples:
                engine.abort(request_id, index)
        case ResetPrefixCache():
            channel.send(PrefixCacheReset(engine.reset_prefix_cache()))
