"""`ferrule embed`: a vector for each line of a file."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm

from ferrule.api.engine_args import EngineArgs
from ferrule.api.flags import add_option_flags, given_options
from ferrule.api.llm_engine import LLMEngine
from ferrule.api.pooling_params import PoolingParams
from ferrule.frontend.pooling.parts import Finished
from ferrule.frontend.pooling.results import width
from ferrule.frontend.startup import pin_revisions
from ferrule.text.files import read_text
from ferrule.utils import random_uuid

from .flags import add_engine_flags, given_engine_options

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "embed",
        help="give a vector for each line of a file",
        description="Give a vector for each line of a file, blank ones included. The default "
        f"model is {DEFAULT_MODEL}.",
        usage="%(prog)s FILE [-o FILE] [flags]",
    )
    add = parser.add_argument
    add("file", type=_path, metavar="FILE", help="a text a line")
    text = "a matrix if it ends with .npy, or else JSON lines (default: standard output)"
    add("--output-file", "-o", type=_path, metavar="FILE", help=text)
    add("--truncate", action="store_true", help="cut a line that is too long for the model")
    add_option_flags(parser, "vectors", PoolingParams, omit=["task"])
    add_engine_flags(parser, default_model=DEFAULT_MODEL)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    params = PoolingParams(**given_options(args, PoolingParams), task="embed")
    text, target = read_text(args.file, "the file"), args.output_file
    lines = text.removesuffix("\n").split("\n") if text else []
    if target and target.exists() and target.samefile(args.file):
        raise ValueError(f"{target} is the input too; name another output")
    with _opened(target) as output, _start(args) as engine:
        inputs = engine._inputs.require_pooling("embed")
        parts = [
            replace(part, first=part.first + 1, label="line {}", way_to_cut="--truncate")
            for part in inputs.parts("file", lines, params, {"truncation": args.truncate})
        ]
        done = _with_progress(engine._pool(parts), len(lines))
        if target and target.suffix == ".npy":
            _write_matrix(output, done, (len(lines), width(inputs.recipe, params)))
        else:
            _write_lines(output, done)
    return 0


def _path(word: str) -> Path:
    return Path(word).expanduser()


def _start(args: argparse.Namespace) -> LLMEngine:
    options: dict[str, Any] = {"model": DEFAULT_MODEL} | given_engine_options(args)
    engine_args = pin_revisions(EngineArgs(**options))
    if engine_args.runner != "pooling":
        raise ValueError(
            f"{engine_args.model!r} generates text; name an embedding model, or pass "
            "--runner pooling"
        )
    return LLMEngine(engine_args)


@contextmanager
def _opened(target: Path | None) -> Iterator[BinaryIO]:
    """A file that exists is replaced only by a whole result."""
    if target is None:
        yield sys.stdout.buffer
    elif target.exists() and not target.is_file():  # a pipe or a device
        with target.open("wb") as file:
            yield file
    else:
        target = target.resolve()
        draft = target.with_name(f"{target.name}.{random_uuid()[:8]}.tmp")
        try:
            with draft.open("wb") as file:
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _with_progress(done: Iterable[Finished], total: int) -> Iterator[Finished]:
    with tqdm(total=total, unit="line", disable=None) as bar:
        for each in done:
            yield each
            bar.update(len(each.rows))


def _write_matrix(output: BinaryIO, done: Iterable[Finished], shape: tuple[int, int]) -> None:
    header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(output, header)
    for each in done:
        output.write(each.rows.data)


def _write_lines(output: BinaryIO, done: Iterable[Finished]) -> None:
    import msgspec

    encode_lines = msgspec.json.Encoder().encode_lines
    for each in done:
        numbered = enumerate(each.rows.tolist(), each.part.first)
        output.write(encode_lines({"line": line, "embedding": row} for line, row in numbered))
