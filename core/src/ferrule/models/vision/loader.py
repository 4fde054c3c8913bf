"""Loading an image encoder, which is plain PyTorch around the backend's own matmuls and norms."""

import torch
from torch import Tensor, nn

from ferrule.backend import NormSpec
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.stored import Matrix

from ..reader import Reader
from ..unloaded import UnloadedLinear, UnloadedNorm
from ..weight_loader import WeightLoader


class TowerLoader(Reader):
    """What it makes is whole and unquantised, on the device, and already lowered."""

    def __init__(self, checkpoint: Checkpoint, weights: WeightLoader) -> None:
        super().__init__(checkpoint)
        self.setup, self._weights = weights.setup, weights

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """By default in the model's dtype. One number comes as a vector."""
        stored = torch.atleast_1d(self.stored(name, *shape))
        return self._weights.tensor(self.prefix + name, stored, dtype=dtype)

    def linear(self, matrix: Matrix) -> nn.Module:
        return self._weights.lowered(UnloadedLinear([matrix], "exact"), matrix.name)

    def norm(self, name: str, spec: NormSpec, *, offset: float = 0.0) -> nn.Module:
        gain = self.stored(f"{name}.weight", spec.size)
        bias = self.stored(f"{name}.bias", spec.size) if spec.kind == "layer" else None
        return self._norm(UnloadedNorm(spec, gain, bias, offset=offset, name=self.prefix + name))

    def plain_norm(self, spec: NormSpec) -> nn.Module:
        """One that has no weights."""
        return self._norm(UnloadedNorm(spec, torch.ones(spec.size), None, offset=0, name="norm"))

    def _norm(self, op: UnloadedNorm) -> nn.Module:
        return self._weights.lowered(op, op.name)
