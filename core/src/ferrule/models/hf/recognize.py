"""Knowing a module by the numbers that it gives, whatever it is called."""

from collections.abc import Callable
from itertools import permutations, product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ferrule.backend import ExpertMLPSpec, Norm, NormSpec
from ferrule.backend.ops.pointwise import ACTIVATIONS, ActivationName

_USUAL_EPSILONS = (1e-5, 1e-6)


class Activate(NamedTuple):
    name: ActivationName


class Normalize(NamedTuple):
    """A norm whose gain is `offset` plus the weight of that name, or 1."""

    spec: NormSpec
    gain: str | None
    bias: str | None
    offset: float


def recognize_activation(
    function: Callable[[Tensor], Tensor], shape: torch.Size
) -> Activate | None:
    x = _probe(shape)
    given = torch.stack([function(each.clone()) for each in x])
    return next(
        (Activate(name) for name, known in ACTIVATIONS.items() if agree(given, known(x))), None
    )


def recognize_norm(
    function: Callable[[Tensor], Tensor],
    shape: torch.Size,
    weights: dict[str, Tensor],
    numbers: list[float],
) -> Normalize | None:
    """`weights` must be random. Its epsilon may be any of `numbers`."""
    x = _probe(shape)
    given = torch.stack([function(each.clone()) for each in x])
    size = next((each.numel() for each in weights.values()), shape[-1])
    if shape[-1] % size or any(each.shape != (size,) for each in weights.values()):
        return None
    epsilons = dict.fromkeys((*numbers, *_USUAL_EPSILONS))
    for offset, kind, names, eps in product(
        (0.0, 1.0), ("rms", "layer"), permutations(weights), epsilons
    ):
        gain, bias = [*names, None, None][:2]
        spec = NormSpec(kind=kind, size=size, eps=eps)
        known = Norm(
            spec, weights[gain] + offset if gain else torch.ones(size), weights.get(bias or "")
        )
        if agree(given, known(x)):
            return Normalize(spec, gain, bias, offset)
    return None


def recognize_experts(module: nn.Module) -> ExpertMLPSpec | None:
    """Gated MLPs with no bias. How many are active is left for the caller to find."""
    if not holds_plain_experts(module):
        return None
    num_experts, hidden_size, inner_size = module.get_parameter("down_proj").shape
    x = _probe(torch.Size([2 * inner_size]))
    given, (gate, up) = module._apply_gate(x.clone()), x.chunk(2, dim=1)  # type: ignore[operator]
    for name, known in ACTIVATIONS.items():
        if agree(given, known(gate) * up):
            return ExpertMLPSpec(
                num_experts=num_experts,
                num_active=0,
                hidden_size=hidden_size,
                inner_size=inner_size,
                activation=name,
            )
    return None


def holds_plain_experts(module: nn.Module) -> bool:
    """transformers puts these flags on the modules whose `forward` any kernel may replace."""
    extras = ("has_bias", "is_transposed", "has_post_expert_norm")
    return (
        hasattr(module, "_apply_gate")
        and getattr(module, "has_gate", False)
        and not any(getattr(module, flag, False) for flag in extras)
        and {name for name, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"}
    )


def _probe(shape: torch.Size) -> Tensor:
    """Inputs of several sizes: from those that an epsilon outweighs to those that a clamp cuts."""
    sizes = torch.tensor([1e-6, 1e-3, 1, 3, 1e3]).view(-1, *[1] * len(shape))
    noise = torch.randn(len(sizes), *shape, generator=torch.Generator().manual_seed(0))
    return sizes * (noise + 0.5)


def agree(given: Tensor, known: Tensor) -> bool:
    """Each probe's error counts against its own largest value."""
    if given.shape != known.shape:
        return False
    errors, sizes = ((x.flatten(1).abs().amax(1)) for x in (given - known, known))
    return bool((errors <= 1e-5 * sizes).all())
