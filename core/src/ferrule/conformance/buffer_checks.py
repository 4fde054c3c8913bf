"""The `Buffers` part, as programs see it."""

from collections.abc import Iterator

import numpy as np
import torch

from .check import DTYPES, Check, make_check, require
from .programs import Programs
from .target import Target, open_backend, part_setup

_SHAPE = (3, 2, 5)


def _contents(target: Target, dtype: str) -> None:
    """A program reads what `put` was given, and what `write` changes after it was compiled. All
    axes but the last count as rows, and the values may be one row, or one number, for them all."""
    backend = open_backend(target, dtype=dtype)
    setup = part_setup(backend, dtype=dtype)
    buffers, values = setup.buffers, torch.arange(-10, 20).to(setup.dtype)
    written = {
        "floats": buffers.zeros(_SHAPE, setup.dtype),
        "ints": buffers.zeros(_SHAPE, torch.int32),
    }
    weight = buffers.put("weight", values.view(_SHAPE).clone())
    read, expected = Programs(backend, setup).reader(weight=weight, **written), np.zeros((6, 5))

    for rows, given in (
        ([], None),
        ([4, 1], values[:10].view(5, 2).T),
        ([0, 4, 5], values[-5:]),
        ([5, 2], values[:1]),
    ):
        if given is not None:
            expected[rows] = given.float()
            for buffer in written.values():
                buffers.write(buffer, np.array(rows, np.int32), given.to(buffer.dtype))
        held, *contents = read()
        require(held.ravel().tolist() == values.tolist(), f"put was given {values}, and has {held}")
        for got in contents:
            require(
                np.array_equal(got, expected.reshape(_SHAPE)),
                f"with rows {rows} written, a buffer of shape {_SHAPE} has {got.ravel()}, "
                f"not {expected.ravel()}",
            )


def checks() -> Iterator[Check]:
    for dtype in DTYPES:
        yield make_check(f"buffers/{dtype}", "buffers", _contents, dtype)
