"""Loading an image encoder, which is plain PyTorch around the backend's own matmuls and norms."""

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

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._weights.tensor(name, self.stored(name, *shape))

    def linear(self, matrix: Matrix) -> nn.Module:
        return self._weights.lowered(UnloadedLinear([matrix], "exact"), matrix.name)

    def norm(self, name: str, spec: NormSpec) -> nn.Module:
        gain = self.stored(f"{name}.weight", spec.size)
        bias = self.stored(f"{name}.bias", spec.size) if spec.kind == "layer" else None
        return self._weights.lowered(UnloadedNorm(spec, gain, bias, offset=0, name=name), name)
