"""The flags of `plan`, `explain` and `compile`, which start no engine."""

from __future__ import annotations

import argparse
import re
from dataclasses import replace
from typing import TYPE_CHECKING

from ferrule.api.engine_args import EngineArgs, has_draft_model, is_pooling, worker_config
from ferrule.cluster.pooling import check_pooling_args
from ferrule.text import checks

from .bench.shapes import ALL_SHAPES
from .flags import add_engine_flags, given_engine_options

if TYPE_CHECKING:
    from ferrule.models.config import ModelConfig
    from ferrule.worker.protocol import WorkerConfig

_UNITS = {"": 1, "B": 1} | {
    f"{prefix}{infix}B": base**power
    for power, prefix in enumerate("KMGT", 1)
    for infix, base in (("", 1000), ("I", 1024))
}


def add_model_name(parser: argparse.ArgumentParser) -> None:
    text = "a folder, a GGUF file, or a name on the hub"
    parser.add_argument("named", nargs="?", metavar="MODEL", help=text)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add_model_name(parser)
    parser.add_argument(
        "--shape", choices=ALL_SHAPES, help="a well-known model's dimensions instead"
    )
    add_engine_flags(parser)


def named_model(
    args: argparse.Namespace, command: str, *, may_pool: bool = False
) -> tuple[EngineArgs, WorkerConfig, ModelConfig]:
    """The worker's placement has the parallel sizes."""
    options, shape = given_engine_options(args), vars(args).get("shape")
    names = [name for name in (args.named, shape, options.get("model")) if name is not None]
    if len(names) != 1:
        other_way = ", or `--shape NAME` in its place" * ("shape" in args)
        raise ValueError(f"name one model: `ferrule {command} MODEL ...`{other_way}")
    engine_args = EngineArgs(**options | {"model": names[0]})
    if has_draft_model(engine_args):
        raise ValueError(f"a draft model is not counted; {command} each of the two by itself")
    config = worker_config(engine_args)

    from ferrule.backend import Placement
    from ferrule.models.config import ModelConfig
    from ferrule.worker.resolve import model_choices  # imports torch

    if shape:
        choices = replace(model_choices(config), source=None)
        model = ModelConfig(shape, {**ALL_SHAPES[shape], **config.hf_overrides}, choices)
    else:
        model = ModelConfig.load(config.source, config.hf_overrides, model_choices(config))
        if is_pooling(engine_args, config.source):
            if not may_pool:
                raise ValueError(
                    f"{names[0]!r} is a pooling model, and {command} takes only generators"
                )
            check_pooling_args(engine_args)
            config = worker_config(replace(engine_args, runner="pooling"))
    sizes = Placement(
        tensor_size=engine_args.tensor_parallel_size, num_stages=engine_args.pipeline_parallel_size
    )
    return engine_args, config.placed(sizes), model


def byte_size(word: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([A-Z]*)", word.strip().upper())
    size = int(float(found[1]) * _UNITS.get(found[2], 0)) if found else 0
    if size < 2**20:  # most likely a number of gigabytes with its unit left out
        raise argparse.ArgumentTypeError(
            f"{checks.show(word)} is not a size of 1MiB or more; write it like 96GiB or 80GB"
        )
    return size
