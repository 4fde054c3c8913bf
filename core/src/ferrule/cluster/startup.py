"""Starting an engine: in this process, over ranks, or as replicas."""

from dataclasses import replace
from functools import partial
from typing import Any

from ferrule.api.engine_args import (
    EngineArgs,
    asked_drafts,
    draft_source,
    model_source,
    wants_default_drafts,
    worker_config,
)
from ferrule.backend import Placement
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.interface import AnyEngine
from ferrule.scheduling.pooling import PoolingEngine
from ferrule.text.checks import InputError
from ferrule.worker.protocol import WorkerConfig

from .loading import load_worker
from .pooling import check_pooling_args, load_pooling_worker
from .proposers import start_speculating
from .worker_group import LocalWorkerGroup, ParallelSizes, WorkerGroup, placed


def start_engine(args: EngineArgs) -> AnyEngine:
    if args.runner == "pooling":
        check_pooling_args(args)
    if _is_launched(args):
        return start_replica(args, 0)
    if args.distributed_executor_backend != "ray":
        _parallel_sizes(args, 0).check_fits_here()
    elif args.data_parallel_size > 1:
        from .ray_group import check_cluster

        check_cluster(args.device, _parallel_sizes(args, 0))
    if args.data_parallel_size == 1:
        return start_replica(args, 0)
    from .engine_process import EngineProcess
    from .pooling_replicas import PoolingReplicas
    from .replicas import Replicas

    if args.runner == "pooling":
        start, timeout = partial(EngineProcess, args), args.distributed_timeout_seconds
        return PoolingReplicas(start, args.data_parallel_size, timeout)
    return Replicas(
        partial(EngineProcess, _with_local_draft_model(args)),
        args.data_parallel_size,
        seed=args.seed,
        prefix_caching=args.enable_prefix_caching,
        timeout=args.distributed_timeout_seconds,
    )


def start_replica(args: EngineArgs, replica: int) -> AnyEngine:
    if args.runner == "pooling":
        return _start_pooling(args, replica)
    if args.tensor_parallel_size > 1:
        args = _with_local_draft_model(args)
    start_target = partial(_start_target, args, replica)
    if not (drafts := asked_drafts(args)):
        return start_target()
    config = placed(worker_config(args), _own_placement(args, replica))
    return start_speculating(drafts, config, start_target)


def _start_target(args: EngineArgs, replica: int, memory_share: float = 1.0) -> Engine:
    sizes, config = _parallel_sizes(args, replica), worker_config(args)
    utilization = memory_share * config.options.memory_utilization
    options = replace(config.options, memory_utilization=utilization)
    config = replace(config, options=options, replica=replica)
    policy: dict[str, Any] = {
        "seed": args.seed,
        "prefix_caching": args.enable_prefix_caching,
        "chunked_prefill": args.enable_chunked_prefill,
        "default_drafts": wants_default_drafts(args),
    }
    if _is_launched(args) and sizes.tensor_size > 1:
        from .launcher import start_in_lockstep

        return start_in_lockstep(args, config, **policy)
    if not has_worker_processes(args):
        return Engine(load_worker(placed(config, _own_placement(args, replica))), **policy)
    from .executor import RankEngine, RankExecutor

    group = _start_group(args, config, sizes)
    return RankEngine(RankExecutor(group, args.distributed_timeout_seconds), **policy)


def _start_pooling(args: EngineArgs, replica: int) -> PoolingEngine:
    sizes, config = _parallel_sizes(args, replica), worker_config(args)
    if not has_worker_processes(args):
        return PoolingEngine(load_pooling_worker(placed(config, _own_placement(args, replica))))
    from .pooling_rank import PoolingRank, PoolingRankEngine

    group = _start_group(args, config, sizes)
    return PoolingRankEngine(PoolingRank(group, args.distributed_timeout_seconds))


def _start_group(args: EngineArgs, config: WorkerConfig, sizes: ParallelSizes) -> WorkerGroup:
    if args.distributed_executor_backend != "ray":
        return LocalWorkerGroup(config, sizes)
    from .ray_group import RayWorkerGroup  # Ray is an extra

    return RayWorkerGroup(config, sizes)


def _with_local_draft_model(args: EngineArgs) -> EngineArgs:
    """Name the draft model by its path, or each process would resolve its branch for itself."""
    is_here = args.distributed_executor_backend != "ray"
    if not (args.speculative_config and "model" in args.speculative_config and is_here):
        return args
    draft = draft_source(model_source(args), args.speculative_config)
    path = draft.local("dummy" if args.load_format == "dummy" else "auto").name
    return replace(args, speculative_config=args.speculative_config | {"model": path})


def _parallel_sizes(args: EngineArgs, replica: int) -> ParallelSizes:
    return ParallelSizes(
        tensor_size=args.tensor_parallel_size,
        num_stages=args.pipeline_parallel_size,
        num_replicas=args.data_parallel_size,
        replica=replica,
    )


def _is_launched(args: EngineArgs) -> bool:
    return args.distributed_executor_backend == "external_launcher"


def _own_placement(args: EngineArgs, replica: int) -> Placement:
    if not _is_launched(args):
        return _parallel_sizes(args, replica).placement(0)
    from .launcher import launched_placement

    return launched_placement(args)


def has_worker_processes(args: EngineArgs) -> bool:
    if _is_launched(args):
        return False
    backend, num_ranks = args.distributed_executor_backend, _parallel_sizes(args, 0).num_ranks
    if backend == "uni" and num_ranks > 1:
        raise InputError(
            f"distributed_executor_backend='uni' runs one rank, and tensor_parallel_size times "
            f"pipeline_parallel_size is {num_ranks}; leave it out, or pass 'mp' or 'ray'",
            "distributed_executor_backend",
        )
    return num_ranks > 1 or backend in ("mp", "ray")
