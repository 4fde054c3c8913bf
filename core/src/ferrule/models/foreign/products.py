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
    """Each rank keeps some rows of each matrix. Only the head is spared a `quantization`."""
    setup, place = load.setup, load.setup.options.placement
    convert = Converter(setup, {"dense", setup.options.quantization or "dense"})
    head = next((n for n, m in model.named_modules() if m is model.get_output_embeddings()), None)
    for name, whole in matrices(model):
        if name in but:
            continue
        num_ranks = place.tensor_size if whole.num_rows >= place.tensor_size else 1
        shares = [share(whole.num_rows, rank, num_ranks) for rank in range(num_ranks)]
        part = whole.rows(shares[place.tensor_rank % num_ranks])
        format = convert.vocabulary_format(part) if name == head else convert.layer_format(part)
        is_ready = name == head and format == "dense" and place.tensor_size == 1
        linear = Linear(
            LinearSpec(in_features=part.width, out_features=part.num_rows),
            part.weight if is_ready else convert.stack([part], format),  # a tied head stays tied
            None if part.bias is None else convert.tensor(part.bias),
        )
        model.set_submodule(name, Product(linear, shares, load.collectives))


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


def gather(x: Tensor, shares: list[range], collectives: Collectives | None) -> Tensor:
    """The whole of a matrix, of which each rank has its share of the columns."""
    if len(shares) == 1:
        return x
    assert collectives
    parts = collectives.all_gather(F.pad(x, (0, max(map(len, shares)) - x.shape[1])))
    return torch.cat([part[:, : len(own)] for part, own in zip(parts, shares, strict=True)], dim=1)
