"""Rotary position embeddings and their scalings.

Beside transformers' types there is `divisors`, a list that divides each frequency as a GGUF file's
`rope_freqs` does. With longrope each sequence follows its own length, whatever is batched with it,
so short and long sequences share no cached blocks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ferrule.backend import RotarySpec
from ferrule.weights.stored import Matrix

from .config import ROPE_UNSCALED, ModelConfig

_ORIGINAL = "original_max_position_embeddings"


class Rotary:
    """The angles are float32, as in training: wider ones would drift from what the model saw."""

    def __init__(
        self, config: ModelConfig, *, head_dim: int, theta: float, share: float, max_positions: int
    ) -> None:
        """`theta` and `share` are the old spellings' values, which `rope_parameters` overrides."""
        given = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if not isinstance(given, dict) or any(isinstance(v, dict) for v in given.values()):
            raise config.error(f"rope parameters {given!r}, which must be one flat object")
        defaults = {
            "rope_type": given.get("type", "default"),
            "rope_theta": theta,
            "partial_rotary_factor": share,
            _ORIGINAL: config.get(_ORIGINAL, max_positions),
        }
        nested = config.get("rope_parameters") if config.get("rope_scaling") else None
        if isinstance(nested, dict):  # a scaling added by hand keeps the saved base and share
            defaults |= {key: nested[key] for key in ROPE_UNSCALED if key in nested}
        rope = ModelConfig(config.name, defaults | ModelConfig(config.name, given).fields)

        dim = int(head_dim * rope.number("partial_rotary_factor"))
        if dim % 2 or not 0 < dim <= head_dim:
            raise config.error(f"a rotary size of {dim}, which must be even, from 2 to {head_dim}")
        if rope.number("rope_theta") <= 1 or rope.number("factor", 1) == 0:
            raise config.error(f"rope parameters {rope.fields}: need theta > 1 and factor > 0")
        self.spec = RotarySpec(head_dim=head_dim, dim=dim)
        self.max_positions, self.parameters = max_positions, rope
        self.switch: int | None = None
        self._gain = self._long_gain = 1.0
        self._frequencies = 1 / rope.number("rope_theta") ** (torch.arange(0, dim, 2).float() / dim)
        self._long_frequencies = self._frequencies
        scalings: dict[str, Callable[[ModelConfig], None]] = {
            "default": lambda _: None,
            # Dynamic scaling starts past max_position_embeddings. From there on a key's angle
            # depends on when it was computed, so no cached answer is right: the context ends there.
            "dynamic": lambda _: None,
            "linear": self._linear,
            "llama3": self._llama3,
            "yarn": self._yarn,
            "longrope": self._longrope,
            "su": self._longrope,
            "divisors": self._divisors,
        }
        scale = rope.choice("rope_type", scalings)
        outer, inner = config.get(_ORIGINAL), rope.get(_ORIGINAL)
        if scale in (self._llama3, self._yarn, self._longrope) and outer not in (None, inner):
            raise config.error(
                f"{_ORIGINAL}={outer}, and {inner} in its rope parameters; make the two agree"
            )
        scale(rope)

    @classmethod
    def from_config(cls, config: ModelConfig, head_dim: int) -> "Rotary":
        """For a config whose fields are named as Llama's."""
        return cls(
            config,
            head_dim=head_dim,
            theta=config.number("rope_theta", 10_000),
            share=config.number("partial_rotary_factor", 1.0),
            max_positions=config.size("max_position_embeddings", 2048),
        )

    def switch_within(self, num_positions: int) -> int | None:
        """The length past which a sequence takes other angles, if one can get there."""
        return self.switch if self.switch and self.switch < num_positions else None

    def cos_sin(self, num_positions: int) -> Tensor:
        """With a switch, `switch` rows for short sequences come before those for long ones."""
        switch = self.switch_within(num_positions)
        table = _table(switch or num_positions, self._frequencies) * self._gain
        if not switch:
            return table
        return torch.cat((table, _table(num_positions, self._long_frequencies) * self._long_gain))

    def _divided(self, rope: ModelConfig, key: str) -> Tensor:
        divisors, count = rope.get(key), len(self._frequencies)
        is_whole = isinstance(divisors, list) and len(divisors) == count
        if not is_whole or not all(type(x) in (int, float) and 0 < x < math.inf for x in divisors):
            raise rope.error(f"{key}={divisors!r}, which must list {count} numbers above 0")
        return self._frequencies / torch.tensor(divisors, dtype=torch.float32)

    def _divisors(self, rope: ModelConfig) -> None:
        self._frequencies = self._divided(rope, "divisors")

    def _longrope(self, rope: ModelConfig) -> None:
        self.switch = rope.size(_ORIGINAL)
        self._long_frequencies = self._divided(rope, "long_factor")
        self._frequencies = self._divided(rope, "short_factor")
        factor = max(rope.number("factor", self.max_positions / self.switch), 1)
        gain = rope.number("attention_factor", (1 + math.log(factor, max(self.switch, 2))) ** 0.5)
        self._gain = rope.number("short_mscale", gain)
        self._long_gain = rope.number("long_mscale", gain)

    def _slow_down(self, factor: float, extent: Tensor) -> None:
        """Divide each frequency by `factor` where `extent` is 1, not at 0, and blend between."""
        self._frequencies = self._frequencies.lerp(self._frequencies / factor, extent.clamp(0, 1))

    def _linear(self, rope: ModelConfig) -> None:
        self._frequencies /= rope.number("factor")
        self.max_positions = int(self.max_positions * max(rope.number("factor"), 1))

    def _llama3(self, rope: ModelConfig) -> None:
        few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        turns = self._frequencies * rope.size(_ORIGINAL) / math.tau
        self._slow_down(rope.number("factor"), (many - turns) / (many - few))

    def _yarn(self, rope: ModelConfig) -> None:
        if rope.get("long_factor"):  # early Phi-3, whose own code and transformers differ on it
            raise rope.error("rope_type='yarn' with a long_factor; if it is longrope, call it so")
        original = rope.size(_ORIGINAL)
        factor, dim = rope.number("factor", self.max_positions / original), self.spec.dim

        def pair_that_turns(turns: float) -> float:
            return dim / 2 * math.log(original / (turns * math.tau), rope.number("rope_theta"))

        first = pair_that_turns(rope.number("beta_fast", 0) or 32)
        last = pair_that_turns(rope.number("beta_slow", 0) or 1)
        if rope.flag("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, dim - 1)
        self._slow_down(factor, (torch.arange(dim // 2) - first) / ((last - first) or 1e-3))

        def gain(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(factor, 1))

        above, below = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
        default_gain = gain(above) / gain(below) if above and below else gain(1)
        self._gain = rope.number("attention_factor", default_gain)
        self.max_positions = max(self.max_positions, int(original * factor))


class ProportionalRotary(Rotary):
    """A whole head's pairs and frequencies, of which only the fastest share rotates.

    Attributes:
        order: A head's channels, as they must lie for the op, which rotates the first.
    """

    order: Tensor

    @classmethod
    def from_config(cls, config: ModelConfig, head_dim: int) -> "ProportionalRotary":
        plain = config.get("rope_parameters") | {"rope_type": "default"}
        rotary = super().from_config(config.replace(rope_parameters=plain), head_dim)
        assert isinstance(rotary, cls)
        rope, dim = rotary.parameters, rotary.spec.dim
        frequencies = 1 / rope.number("rope_theta") ** (torch.arange(0, dim, 2).float() / head_dim)
        rotary._frequencies = frequencies / rope.number("factor", 1)
        turning, still = torch.arange(head_dim).view(2, -1).tensor_split([dim // 2], 1)
        rotary.order = torch.cat((turning.flatten(), still.flatten()))
        return rotary


class MRope(Rotary):
    """The frequencies take turns to follow time, height and width. In text, all three are one."""

    _axes: Tensor

    @classmethod
    def interleaved(cls, config: ModelConfig, head_dim: int, usual: list[int]) -> "MRope":
        """`usual` stands for a missing `mrope_section`: how many frequencies each axis has."""
        rotary = cast(MRope, cls.from_config(config, head_dim))
        rope = rotary.parameters
        rope.require(mrope_interleaved=True)
        sections = rope.get("mrope_section", usual)
        if not isinstance(sections, list) or [*map(type, sections)] != [int] * 3:
            raise rope.error(f"mrope_section={sections!r}, which must be three integers")
        if rotary.switch:
            raise rope.error("rope_type='longrope', which does not go with images")
        rotary._axes = torch.zeros(len(rotary._frequencies), dtype=torch.long)
        for axis in (1, 2):
            rotary._axes[axis : 3 * sections[axis] : 3] = axis
        return rotary

    def cos_sin_at(self, positions: Tensor) -> Tensor:
        """Rows like those of `cos_sin`, for [num_tokens, 3] times, heights and widths."""
        return cos_and_sin(positions[:, self._axes].float() * self._frequencies) * self._gain


class MRopeTable(NamedTuple):
    angles: MRope
    cos_sin: Tensor
    """The model's buffer. After the positions' rows it has a spare for each token of a step."""


@dataclass(frozen=True, eq=False)
class Unrotated:
    """Angles of zero."""

    spec: RotarySpec

    def cos_sin(self, num_positions: int) -> Tensor:
        return _table(num_positions, torch.zeros(self.spec.dim // 2))


@dataclass(frozen=True, eq=False)
class SharpenedAngles:
    """The rotation, times a gain that grows with the logarithm of the whole periods so far.

    Attributes:
        lead: The gain steps up so many positions early.
    """

    rotary: Rotary | Unrotated
    beta: float
    period: int
    lead: int = 0

    @property
    def spec(self) -> RotarySpec:
        return self.rotary.spec

    def switch_within(self, num_positions: int) -> None:
        return None

    def cos_sin(self, num_positions: int) -> Tensor:
        periods = (torch.arange(num_positions) + self.lead) // self.period
        return self.rotary.cos_sin(num_positions) * (1 + self.beta * periods.log1p())[:, None]


def evens_first(matrix: Matrix, head_dim: int) -> Matrix:
    """For a model that rotates neighbouring channels together, as `Rotary` pairs two halves."""
    return matrix.take(torch.arange(matrix.num_rows).view(-1, head_dim // 2, 2).mT.flatten())


def _table(num_positions: int, frequencies: Tensor) -> Tensor:
    return cos_and_sin(torch.outer(torch.arange(num_positions).float(), frequencies))


def cos_and_sin(angles: Tensor) -> Tensor:
    return torch.cat((angles.cos(), angles.sin()), dim=1)
