"""Starting the two halves: the engine with its model, and the text side with its tokenizer.

What talks to other processes is imported on use: an engine in one process needs no msgspec.
"""

import pkgutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ferrule.cluster.crew import Crew, LocalCrew, Team, placed
from ferrule.cluster.loading import load_worker
from ferrule.engine.engine import Engine
from ferrule.engine.interface import AnyEngine
from ferrule.models.hf.lock import TRANSFORMERS_LOCK
from ferrule.text.checks import InputError
from ferrule.text.tokenizer import Tokenizer
from ferrule.worker.discovery import discover

from .engine_args import EngineArgs, has_draft_model, model_source, tokenizer_source, worker_config
from .inputs import InputProcessor
from .logs import show_logs
from .model_defaults import ModelDefaults
from .proposers import start_speculating

_Args = TypeVar("_Args", bound=EngineArgs)


def pin_revisions(args: _Args) -> _Args:
    """Replace the hub's branches with commits, so that every process loads the same files."""
    model, tokenizer = model_source(args), tokenizer_source(args)
    pinned = model.pinned(args.load_format)
    if (tokenizer.name, tokenizer.revision or "main") == (model.name, model.revision or "main"):
        tokenizer = pinned
    elif not args.skip_tokenizer_init:
        tokenizer = tokenizer.pinned()
    return replace(args, revision=pinned.revision, tokenizer_revision=tokenizer.revision)


def start(args: EngineArgs) -> tuple[AnyEngine, InputProcessor]:
    """Both in this process. Importing transformers takes seconds, which the weights' load hides."""
    show_logs()
    args = pin_revisions(args)
    defaults = ModelDefaults.load(args)  # first, so that a wrong folder fails at once
    is_alone = args.data_parallel_size == 1
    is_here = is_alone and (not _has_worker_processes(args) or has_draft_model(args))
    if is_here and not args.skip_tokenizer_init:
        _import_worker(args.device)
    with ThreadPoolExecutor(1, "ferrule-tokenizer") as pool:
        tokenizer = pool.submit(load_tokenizer, args)
        engine = start_engine(args)
        try:
            return engine, InputProcessor(args, engine.info, tokenizer.result(), defaults)
        except BaseException:
            engine.close()
            raise


def start_engine(args: EngineArgs) -> AnyEngine:
    if args.distributed_executor_backend != "ray":
        _team(args, 0).check_fits_here()
    elif args.data_parallel_size > 1:
        from ferrule.cluster.ray_crew import check_cluster

        check_cluster(args.device, _team(args, 0))
    if args.data_parallel_size == 1:
        return start_replica(args, 0)
    from ferrule.cluster.replicas import Replicas

    from .engine_process import EngineProcess

    return Replicas(
        partial(EngineProcess, _with_local_draft_model(args)),
        args.data_parallel_size,
        seed=args.seed,
        prefix_caching=args.enable_prefix_caching,
        timeout=args.distributed_timeout_seconds,
    )


def start_replica(args: EngineArgs, replica: int) -> Engine:
    start_target = partial(_start_target, args, replica)
    if not args.speculative_config:
        return start_target()
    config = placed(worker_config(args), _team(args, replica).placement(0))
    return start_speculating(args.speculative_config, config, start_target)


def _start_target(args: EngineArgs, replica: int, memory_share: float = 1.0) -> Engine:
    team, config = _team(args, replica), worker_config(args)
    utilization = memory_share * config.options.memory_utilization
    config = replace(config, options=replace(config.options, memory_utilization=utilization))
    policy: dict[str, Any] = {
        "seed": args.seed,
        "prefix_caching": args.enable_prefix_caching,
        "chunked_prefill": args.enable_chunked_prefill,
    }
    if not _has_worker_processes(args):
        return Engine(load_worker(placed(config, team.placement(0))), **policy)
    from ferrule.cluster.executor import RankEngine, RankExecutor

    if args.distributed_executor_backend == "ray":
        from ferrule.cluster.ray_crew import RayCrew  # Ray is an extra

        crew: Crew = RayCrew(config, team)
    else:
        crew = LocalCrew(config, team)
    return RankEngine(RankExecutor(crew, args.distributed_timeout_seconds), **policy)


def load_tokenizer(args: EngineArgs) -> Tokenizer | None:
    if args.skip_tokenizer_init:
        return None
    # Given a name, transformers would ask the hub again, and take its errors for absent files.
    source = tokenizer_source(args).local()
    with TRANSFORMERS_LOCK:
        return Tokenizer.load(source, trust_remote_code=args.trust_remote_code)


def _with_local_draft_model(args: EngineArgs) -> EngineArgs:
    """Name the draft model by its path, or each replica would resolve its branch for itself."""
    if not (args.speculative_config and has_draft_model(args)):
        return args
    draft = replace(model_source(args), name=args.speculative_config["model"], revision=None)
    path = draft.local("dummy" if args.load_format == "dummy" else "auto").name
    return replace(args, speculative_config=args.speculative_config | {"model": path})


def _team(args: EngineArgs, replica: int) -> Team:
    return Team(
        tensor_size=args.tensor_parallel_size,
        num_stages=args.pipeline_parallel_size,
        num_replicas=args.data_parallel_size,
        replica=replica,
    )


def _has_worker_processes(args: EngineArgs) -> bool:
    backend, num_ranks = args.distributed_executor_backend, _team(args, 0).num_ranks
    if backend == "uni" and num_ranks > 1:
        raise InputError(
            f"distributed_executor_backend='uni' runs one rank, and tensor_parallel_size times "
            f"pipeline_parallel_size is {num_ranks}; leave it out, or pass 'mp' or 'ray'",
            "distributed_executor_backend",
        )
    return num_ranks > 1 or backend in ("mp", "ray")


def _import_worker(device: str) -> None:
    """Two threads that import one package can each be handed it half made.

    So what transformers and the worker both need (torch, a backend's compiler) is imported before
    the second thread starts.
    """
    pkgutil.resolve_name("ferrule.worker.worker")
    usable = (each.record for each in discover() if each.record and device in ("auto", each.name))
    if record := next(usable, None):
        with suppress(Exception):  # the worker will meet the same fault, and report it
            pkgutil.resolve_name(record.factory)
