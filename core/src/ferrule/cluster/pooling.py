"""Starting a pooling model's engine, and driving it by messages from another process."""

import time
from functools import partial

from ferrule.api.engine_args import EngineArgs, worker_config
from ferrule.ipc.channel import Channel
from ferrule.scheduling.pooling import AnyPoolingEngine, PoolingEngine
from ferrule.text.checks import InputError

from .engine_messages import Abort, AddTexts, Command, PoolingReport, PrefixCacheReset
from .engine_service import IDLE_SECONDS, STATS_SECONDS, receive
from .loading import import_worker
from .worker_group import ParallelSizes, placed

_NOT_FOR_POOLING = {
    "tensor_parallel_size": (1,),
    "pipeline_parallel_size": (1,),
    "distributed_executor_backend": (None, "uni"),
    "speculative_config": (None,),
    "enable_lora": (False,),
    "kv_offloading_size": (None, 0),
    "kv_cache_dtype": ("auto",),
    "disable_sliding_window": (False,),
}


def start_pooling(args: EngineArgs, replica: int | None = None) -> AnyPoolingEngine:
    """The whole engine, or one of its replicas."""
    for name, neutral in _NOT_FOR_POOLING.items():
        if (value := getattr(args, name)) not in neutral:
            raise InputError(
                f"{args.model!r} is a pooling model, which cannot run with {name}={value!r}; "
                "leave it out. For several devices there is data_parallel_size",
                name,
            )
    sizes = ParallelSizes(num_replicas=args.data_parallel_size, replica=replica or 0)
    if replica is None:
        sizes.check_fits_here()
    if replica is None and args.data_parallel_size > 1:
        from .engine_process import EngineProcess
        from .pooling_replicas import PoolingReplicas

        start, timeout = partial(EngineProcess, args), args.distributed_timeout_seconds
        return PoolingReplicas(start, args.data_parallel_size, timeout)
    config = placed(worker_config(args), sizes.placement(0))
    import_worker(config)
    from ferrule.worker.pooling import PoolingWorker

    return PoolingEngine(PoolingWorker(config, args.convert, args.pooler_config or {}))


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
