"""What a check is, and how it ends."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .target import Target, Unsupported

DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Check:
    name: str
    """A path that begins with the capability, such as "attention/window"."""
    group: str
    """Checks of one group share an engine or its kernels: run them in one process, in a row."""
    _body: Callable[[Target], None]

    @property
    def capability(self) -> str:
        return self.name.partition("/")[0]

    def run(self, target: Target) -> None:
        """Return if the backend passes. Raise `Unsupported` to skip; anything else is a failure."""
        with torch.no_grad():
            self._body(target)


def make_check(name: str, group: str, body: Callable[..., None], *args: object) -> Check:
    """A check of `body(target, *args)`, whose failures carry the body's docstring."""

    def explained(target: Target) -> None:
        try:
            body(target, *args)
        except Unsupported:
            raise
        except Exception as error:
            error.add_note(f"{name} on {target.device}: {inspect.getdoc(body)}")
            raise

    return Check(name, group, explained)


def require(holds: object, fault: str) -> None:
    """An `assert` that `python -O` keeps."""
    if not holds:
        raise AssertionError(fault)
