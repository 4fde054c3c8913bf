"""Starting the two halves: the engine with its model, and the text side with its tokenizer.

What talks to other processes is imported on use: an engine in one process needs no msgspec.
"""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from ferrule._garbage import few_full_collections
from ferrule.api.engine_args import (
    EngineArgs,
    has_draft_model,
    is_pooling,
    model_source,
    tokenizer_source,
)
from ferrule.api.logs import show_logs
from ferrule.cluster.loading import import_backend
from ferrule.cluster.startup import has_worker_processes, start_engine
from ferrule.models.hf.lock import TRANSFORMERS_LOCK
from ferrule.scheduling.interface import AnyEngine
from ferrule.text import checks
from ferrule.text.chat import load_chat_template
from ferrule.text.checks import InputError
from ferrule.text.tokenizer import Tokenizer

from .inputs import InputProcessor
from .model_defaults import ModelDefaults

logger = logging.getLogger(__name__)

_Args = TypeVar("_Args", bound=EngineArgs)


@contextmanager
def logged(args: EngineArgs) -> Iterator[None]:
    """Around all of an engine's start: downloads, imports, the tokenizer, weights and warm-up."""
    began = time.perf_counter()
    show_logs()
    logger.info("Starting an engine for %r", args.model)
    with few_full_collections():
        yield
    logger.info("The engine started in %.1f s", time.perf_counter() - began)


def pin_revisions(args: _Args) -> _Args:
    """Replace the hub's branches with commits, so that every process loads the same files.

    It settles `runner` too, while the hub's list of those files is at hand.
    """
    model, tokenizer = model_source(args), tokenizer_source(args)
    pinned = model.pinned(args.load_format)
    if (tokenizer.name, tokenizer.revision or "main") == (model.name, model.revision or "main"):
        tokenizer = pinned
    elif not args.skip_tokenizer_init:
        tokenizer = tokenizer.pinned()
    runner = "pooling" if is_pooling(args, model) else "generate"
    return replace(
        args, revision=pinned.revision, tokenizer_revision=tokenizer.revision, runner=runner
    )


def check_template_file(args: EngineArgs) -> None:
    """Fail before any download. A plain word may name one of the tokenizer's own templates."""
    template = args.chat_template and load_chat_template(args.chat_template)
    if template and "{" not in template and not template.isidentifier():
        raise InputError(
            f"chat_template={checks.show(args.chat_template)} is not a Jinja template, nor a file "
            "with one; check the path, or leave it out to use the model's own",
            "chat_template",
        )


def start(args: EngineArgs) -> tuple[AnyEngine, InputProcessor]:
    """Both in this process. Importing transformers takes seconds, which the weights' load hides."""
    check_template_file(args)
    args = pin_revisions(args)
    defaults = ModelDefaults.load(args)  # first, so that a wrong folder fails at once
    is_alone = args.data_parallel_size == 1
    is_here = is_alone and (not has_worker_processes(args) or has_draft_model(args))
    if is_here and not args.skip_tokenizer_init:
        import_backend(args.device)  # two threads that import a package can each get it half made
    with ThreadPoolExecutor(1, "ferrule-tokenizer") as pool:
        tokenizer = pool.submit(load_tokenizer, args)
        engine = start_engine(args)
        try:
            return engine, InputProcessor(args, engine.info, tokenizer.result(), defaults)
        except BaseException:
            engine.close()
            raise


def load_tokenizer(args: EngineArgs) -> Tokenizer | None:
    if args.skip_tokenizer_init:
        return None
    # Given a name, transformers would ask the hub again, and take its errors for absent files.
    source = tokenizer_source(args).local()
    with TRANSFORMERS_LOCK:
        return Tokenizer.load(source, trust_remote_code=args.trust_remote_code)
