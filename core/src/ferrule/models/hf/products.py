"""Handing a model's matrix products to the backend."""

from collections.abc import Collection, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ferrule.backend import Collectives, Linear, LinearSpec, Weight
from ferrule.weights.convert import Converter
from ferrule.weights.stored import Matrix

from ..loader import Loader
from ..partition import share
from .code import PreTrained


def matrices(model: PreTrained) -> Iterator[tuple[str, Matrix]]:
    """A subclass may compute anything, so it is not among them. Each may be replaced in turn."""
    for name in [name for name, _ in model.named_modules(remove_duplicate=False)]:
        module = model.get_submodule(name)
        if type(module) in (nn.Linear, Conv1D):
            data = module.weight.data.T if type(module) is Conv1D else module.weight.data
            bias = None if module.bias is None else module.bias.data
            yield name, Matrix(name, data.shape[1], Weight(data), bias)


def hand_over(model: PreTrained, load: Loader, *, but: Collection[str]) -> None:
    """As in the zoo, `quantization` spares routers, and leaves the head 8 bits or more."""
    setup, place = load.setup, load.setup.options.placement
    convert = Converter(setup, {"dense", setup.options.quantization or "dense"})

    def product(whole: Matrix, format: str, *, may_share: bool = False) -> Product:
        num_ranks = place.tensor_size if whole.num_rows >= place.tensor_size else 1
        shares = [share(whole.num_rows, rank, num_ranks) for rank in range(num_ranks)]
        part = whole.rows(shares[place.tensor_rank % num_ranks])
        is_shared = may_share and format == "dense" and place.tensor_size == 1
        linear = Linear(
            LinearSpec(in_features=part.width, out_features=part.num_rows),
            part.weight if is_shared else convert.stack([part], format),
            None if part.bias is None else convert.tensor(part.bias),
        )
        return Product(linear, shares, load.collectives)

    def products(name: str, stack: Tensor) -> list[Product]:
        experts = [Matrix(name, data.shape[1], Weight(data)) for data in stack.data]
        return [product(each, convert.layer_format(each)) for each in experts]

    head = model.get_output_embeddings()
    for name, matrix in matrices(model):
        if name in but:
            continue
        if model.get_submodule(name) is head:  # which may be tied to the embedding
            made = product(matrix, convert.vocabulary_format(matrix), may_share=True)
        else:
            is_router = name.endswith((".gate", ".router"))
            made = product(matrix, "dense" if is_router else convert.layer_format(matrix))
        model.set_submodule(name, made)
    for name, module in list(model.named_modules()):
        if _holds_plain_experts(module):
            ups, downs = products(name, module.gate_up_proj), products(name, module.down_proj)
            del module.gate_up_proj, module.down_proj
            model.set_submodule(name, ExpertProducts(module, ups, downs))


def _holds_plain_experts(module: nn.Module) -> bool:
    """transformers puts these flags on the modules whose `forward` any kernel may replace."""
    extras = ("has_bias", "is_transposed", "has_post_expert_norm")
    names = {name for name, _ in module.named_parameters()}
    return (
        hasattr(module, "_apply_gate")
        and getattr(module, "has_gate", False)
        and not any(getattr(module, flag, False) for flag in extras)
        and names == {"gate_up_proj", "down_proj"}
    )


class Product(nn.Module):
    """A `Linear`, or whatever the backend makes of it, in the place of an `nn.Linear`."""

    def __init__(
        self, linear: nn.Module, shares: list[range], collectives: Collectives | None
    ) -> None:
        super().__init__()
        self.linear, self._shares, self._collectives = linear, shares, collectives

    def forward(self, x: Tensor) -> Tensor:
        y = gather(self.linear(x.reshape(-1, x.shape[-1])), self._shares, self._collectives)
        return y.view(*x.shape[:-1], y.shape[1])


class ExpertProducts(nn.Module):
    """The experts that have tokens, one after another."""

    def __init__(self, original: PreTrained, ups: list[Product], downs: list[Product]) -> None:
        super().__init__()
        self.original, self.ups, self.downs = original, nn.ModuleList(ups), nn.ModuleList(downs)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in top_k_index.unique().tolist():
            tokens, picks = torch.where(top_k_index == expert)
            inner = self.original._apply_gate(self.ups[expert](hidden_states[tokens]))
            output = self.downs[expert](inner).float()
            total.index_add_(0, tokens, output * top_k_weights[tokens, picks, None])
        return total.to(hidden_states.dtype)


def gather(x: Tensor, shares: list[range], collectives: Collectives | None) -> Tensor:
    """The whole of a matrix, of which each rank has its share of the columns."""
    if len(shares) == 1:
        return x
    assert collectives
    parts = collectives.all_gather(F.pad(x, (0, max(map(len, shares)) - x.shape[1])))
    return torch.cat([part[:, : len(own)] for part, own in zip(parts, shares, strict=True)], dim=1)
