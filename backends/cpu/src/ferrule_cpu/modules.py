"""What lowering returns: modules whose `forward` is one native call."""

import torch
from torch import Tensor, nn

from ferrule.backend import MLP, Batch, Block, Decoder, Embedding, JoinedLinear, Linear, Norm, Setup

from . import _native
from ._native import INPUT, OUTPUT
from .attention import CpuAttention
from .builder import Builder, Packer, Part
from .memory import lazy_zeros


def lower(module: nn.Module, setup: Setup, packer: Packer) -> nn.Module:
    """`module` must be supported. `SelfAttention` stays, as each of its three parts is native."""
    builder = Builder(packer)
    match module:
        case Decoder():
            builder.decoder(module)
            return NativeDecoder(builder.program, module.spec.vocab_size, setup)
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
        case Linear() | JoinedLinear():
            builder.linear(module, INPUT, OUTPUT)
            return NativeLayer(builder.program, module.spec.out_features)
    return module


class NativeDecoder(nn.Module):
    """Its logits last until the next step."""

    def __init__(self, program: _native.Program, vocab_size: int, setup: Setup) -> None:
        super().__init__()
        limits = setup.limits
        logits = lazy_zeros((limits.max_num_seqs, vocab_size), torch.float32, huge_pages=True)
        self._program, self._logits = program, logits.numpy()
        workspace_bytes = program.workspace_bytes(limits.max_num_tokens, limits.max_num_seqs)
        self.peak_bytes = workspace_bytes + logits.nbytes

    def forward(self, batch: Batch) -> Tensor:
        logit_indices = batch.logit_indices.numpy()
        logits = self._logits[: len(logit_indices)]
        self._program.run(
            logits,
            token_ids=batch.token_ids.numpy(),
            logit_indices=logit_indices,
            layout=_layout(batch),
            linger=True,
        )
        return torch.from_numpy(logits)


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
        self._program.run(output.numpy(), rows.numpy(), layout=_layout(batch) if batch else None)
        return output.to(x.dtype).view(*x.shape[:-1], output.shape[1])


def _layout(batch: Batch) -> _native.Layout:
    assert isinstance(batch.attention, CpuAttention)
    return batch.attention.native_layout(batch)
