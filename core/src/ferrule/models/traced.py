"""What a family's `forward` computes with, in place of tensors."""

import traceback
from functools import partialmethod
from itertools import accumulate, pairwise, starmap
from pathlib import Path
from typing import Any, NoReturn

import torch

from ferrule.backend import (
    Activation,
    Add,
    Concat,
    Elementwise,
    ElementwiseSpec,
    MLPSpec,
    Mul,
    Split,
    SplitSpec,
    Value,
)
from ferrule.backend.ops.pointwise import ACTIVATIONS, ActivationName

from .recording import Recording

_RECORDER = ("traced", "loader", "unloaded")


class Traced:
    """A [num_tokens, width] tensor, of which each operation adds an op to the model's graph.

    It has a width but no values and no length, so one recording holds for every step. Whatever is
    neither here nor a method of `Loader` is an error that names its line.
    """

    def __init__(self, recording: Recording, value: Value) -> None:
        self.recording, self.value = recording, value

    @property
    def width(self) -> int:
        return self.value.width

    def apply(
        self, op: object, *others: "Traced | Value", width: int | None = None, name: str = ""
    ) -> "Traced":
        """Record `op(self, *others)`, whose result is as wide as this unless `width` is given."""
        if not (width := width or self.width):
            raise error_at_line("token ids and positions can only be embedded")
        inputs = [x.value if isinstance(x, Traced) else x for x in (self, *others)]
        return Traced(self.recording, *self.recording.add(op, inputs, width, name=name))

    def __add__(self, other: "Traced | float") -> "Traced":
        if not isinstance(other, Traced):
            return self if _number(other) == 0 else self._elementwise("shift", other)
        return self.apply(Add(), self._matching(other, self.width))

    def __mul__(self, other: "Traced | float") -> "Traced":
        """A factor that is one channel wide scales its whole row."""
        if not isinstance(other, Traced):
            return self if _number(other) == 1 else self._elementwise("scale", other)
        if self.width < other.width:
            return other * self
        return self.apply(Mul(), self._matching(other, self.width, 1))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Traced":
        return self * -1

    def __sub__(self, other: "Traced | float") -> "Traced":
        return self + -other

    def __rsub__(self, other: float) -> "Traced":
        return -self + other

    def __truediv__(self, divisor: float) -> "Traced":
        return self * (1 / _number(divisor))

    def activate(self, name: ActivationName) -> "Traced":
        if name not in ACTIVATIONS:
            raise error_at_line(f"{name!r} is no activation; use one of {', '.join(ACTIVATIONS)}")
        return self.apply(Activation(MLPSpec(activation=name, gated=False)))

    def soft_cap(self, cap: float | None) -> "Traced":
        """`cap * tanh(x / cap)`, or with no cap `x` itself."""
        return self._elementwise("soft_cap", cap) if cap else self

    def clamp(self, min: float | None = None, max: float | None = None) -> "Traced":
        x = self if min is None else self._elementwise("at_least", min)
        return x if max is None else x._elementwise("at_most", max)

    def split(self, *widths: int) -> list["Traced"]:
        """Runs of columns. To part a fused matrix's outputs, `Matrix.split` costs nothing."""
        if sum(widths) != self.width:
            raise error_at_line(f"{self.width} columns cannot be split into {list(widths)}")
        return self.columns(*starmap(range, pairwise(accumulate(widths, initial=0))))

    def columns(self, *runs: range) -> list["Traced"]:
        """Any runs of columns, which may overlap or leave some out."""
        for run in runs:
            if run.step != 1 or not 0 <= run.start < run.stop <= self.width:
                raise error_at_line(
                    f"{run} is no run of the {self.width} columns; to reorder a matmul's outputs, "
                    "use Matrix.take"
                )
        if runs == (range(self.width),):
            return [self]
        op = Split(SplitSpec(columns=tuple((run.start, run.stop) for run in runs)))
        parts = self.recording.add(op, [self.value], *map(len, runs))
        return [Traced(self.recording, part) for part in parts]

    def concat(self, *others: "Traced") -> "Traced":
        return self.apply(Concat(), *others, width=sum(x.width for x in (self, *others)))

    def _elementwise(self, function: Any, constant: float) -> "Traced":
        spec = ElementwiseSpec(function=function, constant=_number(constant))
        return self.apply(Elementwise(spec))

    def _matching(self, other: "Traced", *widths: int) -> "Traced":
        if other.width not in widths:
            raise error_at_line(f"widths of {self.width} and {other.width} do not match")
        return other

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        _refuse(f"torch's {function.__name__}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        _refuse(f"Tensor.{name}")

    def _refused(self, what: str, *_: object) -> NoReturn:
        _refuse(what)

    __getitem__ = __setitem__ = partialmethod(_refused, "indexing")
    __bool__ = __float__ = __int__ = partialmethod(_refused, "reading a value")
    __len__ = partialmethod(_refused, "counting the tokens")
    __lt__ = __le__ = __gt__ = __ge__ = partialmethod(_refused, "a comparison")
    __pow__ = __rpow__ = partialmethod(_refused, "a power")
    __matmul__ = __rmatmul__ = partialmethod(_refused, "the operator @")
    __rtruediv__ = partialmethod(_refused, "dividing by a Traced")

    def __eq__(self, other: object) -> bool:
        """Python's own answer to `x == 0` would be False, which counts as a factor of 0."""
        return self is other if not isinstance(other, int | float) else _refuse("a comparison")

    __hash__ = object.__hash__


def error_at_line(problem: str) -> ValueError:
    """An error that names the line of the family's `forward` which is being recorded."""
    here = Path(__file__).parent
    recorder = (*(str(here / f"{name}.py") for name in _RECORDER), str(Path(torch.__file__).parent))
    line = next(f for f in traceback.extract_stack()[::-1] if not f.filename.startswith(recorder))
    return ValueError(f"{line.filename}:{line.lineno}: `{line.line}`: {problem}")


def _refuse(what: str) -> NoReturn:
    raise error_at_line(
        f"{what} is outside the ops that a graph can hold; use the methods of Traced and Loader, "
        "or run the model with model_impl='transformers'"
    )


def _number(constant: object) -> float:
    if not isinstance(constant, int | float):
        _refuse(f"a {type(constant).__name__} in place of a number")
    return float(constant)
