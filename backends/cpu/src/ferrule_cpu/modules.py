"""What lowering returns: modules whose `forward` is one native call."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ferrule.backend import (
    MLP,
    Batch,
    Block,
    Decoder,
    DecoderSpec,
    Embedding,
    Experts,
    JoinedLinear,
    Linear,
    Norm,
    Setup,
)

from . import _native
from ._native import INPUT, OUTPUT
from .attention import CpuAttention
from .builder import Builder
from .memory import lazy_zeros
from .packer import Packer, Part, floats


def lower(module: nn.Module, setup: Setup, packer: Packer) -> nn.Module:
    """`module` must be supported. `SelfAttention` stays, as each of its parts is native."""
    builder = Builder(packer)
    match module:
        case Decoder():
            builder.decoder(module)
            return NativeDecoder(builder.program, module.spec, setup)
        case Embedding():
            builder.embedding(module, OUTPUT)
            return NativeEmbedding(builder.program, module.spec.hidden_size, setup.dtype)
        case Block():
            builder.block(module, INPUT, OUTPUT)
            return NativeLayer(builder.program)
        case Norm():
            builder.norm(module, INPUT, OUTPUT)
            return NativeLayer(builder.program)
        case MLP():
            down: Part = module.down
            builder.mlp(module, INPUT, OUTPUT)
            return NativeLayer(builder.program, down.spec.out_features)
        case Experts():
            builder.experts(module, INPUT, OUTPUT)
            return NativeLayer(builder.program)
        case Linear() | JoinedLinear():
            builder.linear(module, INPUT, OUTPUT)
            return NativeLayer(builder.program, module.spec.out_features)
    return module


class NativeDecoder(nn.Module):
    """Its output lasts until the next step."""

    def __init__(self, program: _native.Program, spec: DecoderSpec, setup: Setup) -> None:
        super().__init__()
        limits = setup.limits
        hidden = (limits.max_num_tokens, spec.hidden_size)
        shape = hidden if spec.ends_midway else (limits.max_num_seqs, spec.vocab_size)
        self._output = lazy_zeros(shape, torch.float32, huge_pages=True).numpy()
        self._program, self._ends_midway = program, spec.ends_midway
        self._reads_embeddings = spec.starts_midway or spec.takes_embeddings

        hidden_bytes = 4 * math.prod(hidden)
        self.peak_bytes = program.workspace_bytes(limits.max_num_tokens, limits.max_num_seqs)
        self.peak_bytes += self._output.nbytes + self._reads_embeddings * hidden_bytes
        if spec.is_sharded:  # the ranks' terms or logits, gathered, and a few copies on the way
            num_copies = setup.options.placement.tensor_size + 3
            self.peak_bytes += num_copies * max(hidden_bytes, self._output.nbytes)

    def forward(self, batch: Batch) -> Tensor:
        token_ids, logit_indices = batch.token_ids.numpy(), batch.logit_indices.numpy()
        output = self._output[: len(token_ids if self._ends_midway else logit_indices)]
        embeddings = batch.embeddings if self._reads_embeddings else None
        self._program.run(
            output,
            None if embeddings is None else floats(embeddings),
            token_ids=token_ids,
            logit_indices=logit_indices,
            layout=_layout(batch),
            rotary_rows=_ints(batch.rotary_rows),
            is_embedded=_ints(batch.is_embedded),
            adapter_slots=_ints(batch.adapter_slots),
            linger=not self._ends_midway,
        )
        return torch.from_numpy(output)


class NativeEmbedding(nn.Module):
    def __init__(self, program: _native.Program, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._program, self._width, self._dtype = program, width, dtype

    def forward(self, token_ids: Tensor) -> Tensor:
        output = torch.empty((len(token_ids), self._width), dtype=torch.float32)
        self._program.run(output.numpy(), token_ids=token_ids.contiguous().numpy())
        return output.to(self._dtype)


class NativeLayer(nn.Module):
    """Part of a model that PyTorch runs. Between calls the threads sleep and free the cores."""

    def __init__(self, program: _native.Program, width: int | None = None) -> None:
        """The output is as wide as the input, unless `width` is given."""
        super().__init__()
        self._program, self._width = program, width

    def forward(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).float().contiguous()
        output = torch.empty((len(rows), self._width or x.shape[-1]), dtype=torch.float32)
        self._program.run(
            output.numpy(),
            rows.numpy(),
            layout=_layout(batch) if batch else None,
            rotary_rows=_ints(batch.rotary_rows) if batch else None,
            adapter_slots=_ints(batch.adapter_slots) if batch else None,
        )
        return output.to(x.dtype).view(*x.shape[:-1], output.shape[1])


def _ints(tensor: Tensor | None) -> NDArray[np.int32] | None:
    return None if tensor is None else tensor.numpy()


def _layout(batch: Batch) -> _native.Layout:
    assert isinstance(batch.attention, CpuAttention)
    return batch.attention.native_layout(batch)
