"""What the models with recurrent layers share: their lists of layers, and Mamba 2's mixer."""

import math
import sys
from dataclasses import dataclass

from ferrule.backend import NormSpec, ScanSpec
from ferrule.backend.ops.pointwise import ActivationName

from ..config import ModelConfig
from ..loader import Loader
from ..traced import Traced
from .windows import FULL

LINEAR = "linear_attention"
_OLD_NAMES = {"mamba": LINEAR, "attention": FULL}
# JSON has no infinity, so each writer spells it in its own way.
_INFINITIES = math.inf, {"__float__": "Infinity"}, 1e308, sys.float_info.max
_NO_LIMITS = [[0, infinity] for infinity in _INFINITIES]


def mixer_types(config: ModelConfig, num_layers: int, usual: list[str], *others: str) -> list[str]:
    """Each layer's, of full attention and the `others`. `usual` stands for a missing list."""
    given, known = config.get("layer_types", usual), (FULL, *others)
    kinds = [_OLD_NAMES.get(x, x) for x in map(str, given)] if isinstance(given, list) else []
    if len(kinds) != num_layers or any(kind not in known for kind in kinds):
        raise config.error(f"layer_types={given}: need {num_layers} of {', '.join(known)}")
    return kinds


def check_step_limits(config: ModelConfig) -> None:
    for key in ("time_step_limit", "mamba_dt_limit"):
        if (limits := config.get(key)) and list(limits) not in _NO_LIMITS:
            raise config.error(f"{key}={limits}, but Ferrule supports only [0, Infinity]")


@dataclass(frozen=True, kw_only=True)
class Mamba2:
    scan: ScanSpec
    kernel_size: int
    activation: ActivationName
    eps: float
    conv_bias: bool
    bias: bool

    def __call__(self, load: Loader, x: Traced) -> Traced:
        scan = self.scan
        sizes = scan.value_width, scan.value_width + 2 * scan.key_width, scan.num_heads
        fused = load.matrix("in_proj", sum(sizes), x.width, bias=self.bias)
        gate, xbc, dt = (load.matmul(x, part) for part in fused.split(*sizes))
        xbc = load.convolve(
            xbc, "conv1d", self.kernel_size, bias=self.conv_bias, activation=self.activation
        )
        heads = load.ssm_scan(xbc, dt, scan) * gate.activate("silu")
        norm = NormSpec(kind="rms", size=scan.value_width // scan.num_key_heads, eps=self.eps)
        heads = load.norm_groups(heads, "norm", norm)
        return load.linear(heads, "out_proj", x.width, bias=self.bias)
