"""What the mixtures of experts share: their config's fields, and two layouts of their tensors."""

from dataclasses import replace
from typing import Any, Literal

from ferrule.backend import ExpertMLPSpec, RouteSpec
from ferrule.weights.stored import Matrix

from ..loader import Loader
from ..traced import Traced
from .llama import Llama

_COUNTS = ("n_routed_experts", "num_local_experts")
_PARTS, _NUMBERED_PARTS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
STACKS = ("gate_up_proj", "down_proj")


class Mixture:
    """A router that picks a few gated MLPs for each token."""

    is_transposed = False
    """Whether transformers holds the stacks of experts as [experts, width, rows]."""

    def __init__(
        self,
        family: Llama,
        inner_size: int,
        routing: Literal["softmax", "normalised", "sigmoid", "normalised_sigmoid", "sparse_mixer"],
        jitter: float = 0.0,
        **options: Any,
    ) -> None:
        """`options` are further fields of `ExpertMLPSpec`."""
        config = family.config
        key = next((key for key in _COUNTS if key in config.fields), "num_experts")
        num_experts, num_active = config.size(key), config.size("num_experts_per_tok")
        if num_active > num_experts:
            raise config.error(f"num_experts_per_tok={num_active}, more than {key}={num_experts}")
        self._route = RouteSpec(num_active=num_active, routing=routing, jitter=jitter)
        self.experts = ExpertMLPSpec(
            num_experts=num_experts,
            num_active=num_active,
            hidden_size=family.spec.hidden_size,
            inner_size=inner_size,
            activation=family.mlp.activation,
            **options,
        )

    def __call__(
        self, load: Loader, x: Traced, router: str = "gate", bias: str | None = None
    ) -> Traced:
        shares = self.shares(load, x, router, bias)
        matrices = take_experts(load.at("experts"), self.experts, transposed=self.is_transposed)
        return load.experts(x, shares, self.experts, matrices)

    def shares(self, load: Loader, x: Traced, router: str, bias: str | None = None) -> Traced:
        """Where the experts have biases, so has the router's matmul."""
        spec = self.experts
        scores = load.linear(x, router, spec.num_experts, bias=spec.has_bias, role="exact")
        return load.route(scores, self._route, bias)


class DeepSeekMixture(Mixture):
    """Sigmoid routing in groups, with a bias that balances the load, beside shared experts."""

    def __init__(self, family: Llama) -> None:
        config = family.config
        size, normalises = config.size("moe_intermediate_size"), config.flag("norm_topk_prob", True)
        super().__init__(family, size, "normalised_sigmoid" if normalises else "sigmoid")
        num_groups, num_active_groups = config.size("n_group", 1), config.size("topk_group", 1)
        self._route = replace(
            self._route, num_groups=num_groups, num_active_groups=num_active_groups
        )
        self._family, self._shared_size = family, size * config.size("n_shared_experts", 1)
        self._scale = config.number("routed_scaling_factor", 1.0)

    def with_shared(self, load: Loader, x: Traced) -> Traced:
        """The routed experts come last, where their scale costs a GPU no kernel of its own."""
        shared = self._family.gated_mlp(load.at("shared_experts"), x, self._shared_size)
        return shared + self(load, x, bias="gate.e_score_correction_bias") * self._scale


def take_experts(
    load: Loader, spec: ExpertMLPSpec, *, transposed: bool = False
) -> list[tuple[Matrix, Matrix, Matrix]]:
    """Each one's gate, up and down: stacked in two tensors, or one by one under either naming.

    An update may hold any one of the tensors, so each of them tells the layout.
    """
    count, inner, hidden = spec.num_experts, spec.inner_size, spec.hidden_size
    if any(name in load for name in STACKS):
        return take_stacked(load, spec, *STACKS, transposed=transposed)
    numbered = (f"{index}.{part}.weight" for index in range(count) for part in _NUMBERED_PARTS)
    gate, up, down = _NUMBERED_PARTS if any(name in load for name in numbered) else _PARTS
    return [
        (
            load.matrix(f"{index}.{gate}", inner, hidden, bias=spec.has_bias),
            load.matrix(f"{index}.{up}", inner, hidden, bias=spec.has_bias),
            load.matrix(f"{index}.{down}", hidden, inner, bias=spec.has_bias),
        )
        for index in range(count)
    ]


def take_stacked(
    load: Loader, spec: ExpertMLPSpec, gate_up: str, down: str, *, transposed: bool = False
) -> list[tuple[Matrix, Matrix, Matrix]]:
    """The shapes say which way round they lie. For a square one alone, `transposed` does."""
    count, inner, hidden = spec.num_experts, spec.inner_size, spec.hidden_size
    shapes = {gate_up: (2 * inner, hidden), down: (hidden, inner)}  # one at most is square
    if any(name in load and num_rows != width for name, (num_rows, width) in shapes.items()):
        transposed = any(load.is_transposed(name, *shape) for name, shape in shapes.items())
    fused, downs = (
        load.matrices(name, count, *shape, transposed=transposed) for name, shape in shapes.items()
    )
    gates, ups = zip(*(matrix.split(inner, inner) for matrix in fused), strict=True)
    return list(zip(gates, ups, downs, strict=True))
