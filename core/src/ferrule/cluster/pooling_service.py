"""Driving a pooling model's engine by messages from another process."""

import time

from ferrule.ipc.channel import Channel
from ferrule.scheduling.pooling import AnyPoolingEngine

from .engine_messages import Abort, AddTexts, Command, PoolingReport, PrefixCacheReset
from .engine_service import IDLE_SECONDS, STATS_SECONDS, receive


def serve_pooling(engine: AnyPoolingEngine, channel: Channel[Command]) -> None:
    """Runs until the other end hangs up, which raises `EOFError`."""
    reported, reported_at = engine.stats(), 0.0
    while True:
        if not engine.has_unfinished:
            channel.poll(IDLE_SECONDS)
        for command in receive(channel):
            match command:
                case AddTexts(job_id, texts):
                    engine.add_texts(job_id, texts)
                case Abort(jobs):
                    for job_id, _ in jobs:
                        engine.abort(job_id)
                case _:
                    channel.send(PrefixCacheReset(engine.reset_prefix_cache()))
        results, now = engine.pool(), time.monotonic()
        if results or (now > reported_at + STATS_SECONDS and engine.stats() != reported):
            reported, reported_at = engine.stats(), now
            channel.send(PoolingReport(results, reported))
