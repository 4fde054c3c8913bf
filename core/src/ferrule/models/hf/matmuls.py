"""Handing a model's matmuls to the backend."""

from collections.abc import Collection, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ferrule.backend import Collectives, Linear, LinearSpec, Weight
from ferrule.weights.stored import Matrix

from ..partition import share
from ..unloaded import Role, UnloadedLinear
from ..weight_loader import WeightLoader
from .code import PreTrained
from .recognize import holds_plain_experts


def matrices(model: PreTrained) -> Iterator[tuple[str, Matrix]]:
    """A subclass may compute anything, so it is not among them. Each may be replaced in turn."""
    for name in [name for name, _ in model.named_modules(remove_duplicate=False)]:
        module = model.get_submodule(name)
        if type(module) in (nn.Linear, Conv1D):
            data = module.weight.data.T if type(module) is Conv1D else module.weight.data
            bias = None if module.bias is None else module.bias.data
            yield name, Matrix(name, data.shape[1], Weight(data), bias)


def hand_over(model: PreTrained, weights: WeightLoader, *, but: Collection[str]) -> None:
    """As in the zoo, `quantization` spares routers, and leaves the head 8 bits or more."""
    place, head = weights.partition.placement, model.get_output_embeddings()

    def sharded(whole: Matrix, role: Role) -> _Matmul:
        num_ranks = place.tensor_size if whole.num_rows >= place.tensor_size else 1
        shares = [share(whole.num_rows, rank, num_ranks) for rank in range(num_ranks)]
        part = whole.rows(shares[place.tensor_rank % num_ranks])
        op: object = UnloadedLinear([part], role)
        is_as_stored = num_ranks == 1 and not weights.setup.options.quantization
        if role == "vocabulary" and is_as_stored:  # it may be tied to the embedding
            op = Linear(
                LinearSpec(in_features=part.width, out_features=part.num_rows),
                part.weight,
                part.bias,
            )
        return _Matmul(weights.lowered(op, whole.name), shares, weights.collectives)

    def experts(name: str, stack: Tensor) -> list[_Matmul]:
        each = (Matrix(f"{name}.{i}", x.shape[1], Weight(x)) for i, x in enumerate(stack.data))
        return [sharded(matrix, "layer") for matrix in each]

    for name, matrix in matrices(model):
        if name not in but:
            role: Role = "exact" if name.endswith((".gate", ".router")) else "layer"
            is_head = model.get_submodule(name) is head
            model.set_submodule(name, sharded(matrix, "vocabulary" if is_head else role))
    for name, module in list(model.named_modules()):
        if holds_plain_experts(module):
            ups, downs = (
                experts(f"{name}.{x}", getattr(module, x)) for x in ("gate_up_proj", "down_proj")
            )
            del module.gate_up_proj, module.down_proj
            model.set_submodule(name, _Experts(module, ups, downs))


class _Matmul(nn.Module):
    """A `Linear`, or whatever the backend makes of it, in the place of an `nn.Linear`."""

    def __init__(
        self, linear: nn.Module, shares: list[range], collectives: Collectives | None
    ) -> None:
        super().__init__()
        self.linear, self._shares, self._collectives = linear, shares, collectives

    def forward(self, x: Tensor) -> Tensor:
        y = gather(self.linear(x.reshape(-1, x.shape[-1])), self._shares, self._collectives)
        return y.view(*x.shape[:-1], y.shape[1])


class _Experts(nn.Module):
    """The experts that have tokens, one after another."""

    def __init__(self, original: PreTrained, ups: list[_Matmul], downs: list[_Matmul]) -> None:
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
