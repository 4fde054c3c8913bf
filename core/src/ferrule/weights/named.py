"""A checkpoint that is a dict of tensors."""

import re
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

from ferrule.backend import Weight

from .stored import Stored

DENSE_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class NamedTensors:
    """A checkpoint that lets go of each tensor as it is taken."""

    def __init__(self, model_name: str, tensors: dict[str, Tensor], stamp: Hashable = None) -> None:
        self.model_name, self._tensors, self.stamp = model_name, tensors, stamp

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> tuple[int, ...] | None:
        return tuple(self._tensors[name].shape) if name in self else None

    def is_idle(self, name: str) -> bool:
        """Whether any model may leave it unread."""
        return False

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = self._tensors.pop(name, None)
        if tensor is None:
            problem = "is missing"
        elif tensor.dtype not in DENSE_DTYPES:
            problem = f"has type {tensor.dtype}, and only unquantised weights are supported there"
        elif tensor.shape != shape:
            problem = f"has shape {list(tensor.shape)}, not {list(shape)}"
        else:
            return tensor
        raise self._mismatch(f"tensor {name} {problem}")

    def take_matrix(self, name: str, num_rows: int, width: int) -> Stored:
        return Weight(self.take(name, num_rows, width))

    def check_all_taken(self, but: str) -> None:
        if unknown := sorted(x for x in self if not (self.is_idle(x) or re.fullmatch(but, x))):
            names = ", ".join(unknown[:3]) + ", ..." * (len(unknown) > 3)
            raise self._mismatch(f"the model has no use for {len(unknown)} tensors ({names})")

    def _mismatch(self, problem: str) -> ValueError:
        return ValueError(
            f"cannot load {self.model_name!r}: {problem}; "
            "check that its config.json and its weights belong together"
        )
