"""Starting the two halves: the engine with its model, and the text side with its tokenizer."""

import pkgutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ferrule.engine.engine import Engine
from ferrule.text.tokenizer import Tokenizer
from ferrule.worker.discovery import discover

from .engine_args import EngineArgs, tokenizer_source, worker_config
from .inputs import InputProcessor
from .logs import show_logs
from .model_defaults import ModelDefaults


def start(args: EngineArgs) -> tuple[Engine, InputProcessor]:
    """Both in this process. Importing transformers takes seconds, which the weights' load hides."""
    show_logs()
    defaults = ModelDefaults.load(args)  # first, so that a misspelt model fails at once
    if not args.skip_tokenizer_init:
        _import_worker(args.device)
    with ThreadPoolExecutor(1, "ferrule-tokenizer") as pool:
        tokenizer = pool.submit(load_tokenizer, args)
        engine = start_engine(args)
        try:
            return engine, InputProcessor(args, engine.info, tokenizer.result(), defaults)
        except BaseException:
            engine.close()
            raise


def start_engine(args: EngineArgs) -> Engine:
    from ferrule.worker.worker import Worker  # imports torch

    return Engine(
        Worker(worker_config(args)),
        seed=args.seed,
        prefix_caching=args.enable_prefix_caching,
        chunked_prefill=args.enable_chunked_prefill,
    )


def load_tokenizer(args: EngineArgs) -> Tokenizer | None:
    if args.skip_tokenizer_init:
        return None
    return Tokenizer.load(tokenizer_source(args), trust_remote_code=args.trust_remote_code)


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
