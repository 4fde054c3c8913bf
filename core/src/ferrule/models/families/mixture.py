"""What the mixtures of experts share: their config's fields, and two layouts of their tensors."""

from typing import Literal

from ferrule.backend import ExpertsSpec
from ferrule.weights.stored import Matrix

from ..loader import Loader
from .llama import Llama


def read_experts(
    family: Llama, inner_size: int, routing: Literal["softmax", "normalised", "sparse_mixer"]
) -> ExpertsSpec:
    config = family.config
    key = "num_local_experts" if "num_local_experts" in config.fields else "num_experts"
    num_experts, num_active = config.size(key), config.size("num_experts_per_tok")
    if num_active > num_experts:
        raise config.error(f"num_experts_per_tok={num_active}, more than {key}={num_experts}")
    return ExpertsSpec(
        num_experts=num_experts,
        num_active=num_active,
        hidden_size=family.spec.hidden_size,
        inner_size=inner_size,
        activation=family.mlp.activation,
        routing=routing,
    )


def take_experts(
    load: Loader, name: str, spec: ExpertsSpec, parts: tuple[str, str, str]
) -> list[tuple[Matrix, Matrix, Matrix]]:
    """Stacked in two tensors, or one by one, with `parts` the names of the gate, up and down."""
    count, inner, hidden = spec.num_experts, spec.inner_size, spec.hidden_size
    if f"{name}.gate_up_proj" in load.checkpoint:
        fused = load.matrices(f"{name}.gate_up_proj", count, 2 * inner, hidden)
        gates, ups = zip(*(matrix.split(inner, inner) for matrix in fused), strict=True)
        downs = load.matrices(f"{name}.down_proj", count, hidden, inner)
        return list(zip(gates, ups, downs, strict=True))
    gate, up, down = parts
    return [
        (
            load.matrix(f"{name}.{index}.{gate}", inner, hidden),
            load.matrix(f"{name}.{index}.{up}", inner, hidden),
            load.matrix(f"{name}.{index}.{down}", hidden, inner),
        )
        for index in range(count)
    ]
