"""What a family defines, and the loader that it builds its layers with."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from ferrule.backend import (
    AttentionSpec,
    Decoder,
    DecoderSpec,
    Embedding,
    EmbeddingSpec,
    Linear,
    LinearSpec,
    Norm,
    NormSpec,
    SelfAttention,
    Setup,
    Weight,
    fp8,
)
from ferrule.backend.specs import Activation
from ferrule.weights.checkpoint import Checkpoint

from .config import ModelConfig
from .quantization import is_fp8_checkpoint
from .rotary import Rotary

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class Family(ABC):
    """Made from the config alone, so that the core can check a model before it reads weights."""

    spec: DecoderSpec
    attention: list[AttentionSpec]
    """One for each layer."""
    rotary: Rotary
    leftovers = r".*\.rotary_emb\.inv_freq"
    """Matches the buffers that old checkpoints hold beside the weights."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.is_fp8 = is_fp8_checkpoint(config)
        self.spec = DecoderSpec(
            vocab_size=config.size("vocab_size"), hidden_size=config.size("hidden_size")
        )

    @abstractmethod
    def build(self, load: "Loader") -> Decoder: ...


class Loader:
    """Makes layers from a checkpoint's tensors, on the device and in the dtype of `setup`."""

    def __init__(self, family: Family, checkpoint: Checkpoint, setup: Setup) -> None:
        self.checkpoint, self._family, self._setup = checkpoint, family, setup
        num_positions = setup.limits.max_seq_blocks * setup.block_size
        self._cos_sin = family.rotary.cos_sin(num_positions).to(setup.device)

    def embedding(self, name: str) -> Embedding:
        vocab_size, hidden_size = self._family.spec.vocab_size, self._family.spec.hidden_size
        data = self._stack({name: vocab_size}, "weight", hidden_size)
        return Embedding(
            EmbeddingSpec(vocab_size=vocab_size, hidden_size=hidden_size), Weight(data)
        )

    def head(self, name: str, embedding: Embedding) -> Linear:
        """A head that the checkpoint holds is used even if the config ties it, as it may differ."""
        vocab_size, hidden_size = embedding.spec.vocab_size, embedding.spec.hidden_size
        spec = LinearSpec(in_features=hidden_size, out_features=vocab_size)
        is_tied = self._family.config.flag("tie_word_embeddings", False)
        if is_tied and f"{name}.weight" not in self.checkpoint:
            return Linear(spec, embedding.weight)
        data = self._stack({name: vocab_size}, "weight", hidden_size)
        is_copy = is_tied and torch.equal(data, embedding.weight.data)
        return Linear(spec, embedding.weight if is_copy else Weight(data))

    def linear(self, parts: Mapping[str, int], in_features: int, *, bias: bool) -> Linear:
        """One product for several that share their input: `parts` gives each one's outputs."""
        spec = LinearSpec(in_features=in_features, out_features=sum(parts.values()))
        if self._family.is_fp8 or self._setup.options.quantization == "fp8":
            weight = self._fp8_weight(parts, in_features)
        else:
            weight = Weight(self._stack(parts, "weight", in_features))
        return Linear(spec, weight, self._stack(parts, "bias") if bias else None)

    def norm(self, name: str, spec: NormSpec) -> Norm:
        bias = self._stack({name: spec.size}, "bias") if spec.kind == "layer" else None
        return Norm(spec, self._stack({name: spec.size}, "weight"), bias)

    def self_attention(self, index: int, qkv: Linear, out: Linear) -> SelfAttention:
        spec = self._family.attention[index]
        group = self._setup.cache_groups.index(spec.cache)
        return SelfAttention(spec, qkv, out, cos_sin=self._cos_sin, index=index, group=group)

    def _fp8_weight(self, parts: Mapping[str, int], in_features: int) -> Weight:
        """A layer that an FP8 checkpoint left dense stays so, unless all are to be quantised."""
        saved = [
            self.checkpoint.take_fp8(name, size, in_features) if self._family.is_fp8 else None
            for name, size in parts.items()
        ]
        if any(saved) and not all(saved):
            raise self._family.config.error(
                f"FP8 weights for only some of {', '.join(parts)}, which are one product here; "
                "quantise all of them or none"
            )
        is_in_a_file = f"{next(iter(parts))}.weight" in self.checkpoint  # random weights are not
        if is_in_a_file and not any(saved) and not self._setup.options.quantization:
            return Weight(self._stack(parts, "weight", in_features))
        pieces = [
            each or fp8.quantize_rows(self._stack({name: size}, "weight", in_features))
            for each, (name, size) in zip(saved, parts.items(), strict=True)
        ]
        device = self._setup.device
        data = torch.cat([values.view(torch.uint8).to(device) for values, _ in pieces])
        scales = torch.cat([scales.to(device) for _, scales in pieces])
        return Weight(data.view(fp8.DTYPE), "fp8", scales)

    def _stack(self, parts: Mapping[str, int], suffix: str, *width: int) -> Tensor:
        sources = [
            self.checkpoint.take(f"{name}.{suffix}", size, *width) for name, size in parts.items()
        ]
        shape = (sum(parts.values()), *width)
        stacked = torch.empty(shape, dtype=self._setup.dtype, device=self._setup.device)
        for part, source in zip(stacked.split(list(parts.values())), sources, strict=True):
            part.copy_(source)
        return stacked
