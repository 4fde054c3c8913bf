"""Recording a family's `forward` for whole sequences, with no cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrule.backend import AttentionSpec, Norm, NormSpec, Pool, PoolSpec, RaggedAttend
from ferrule.backend import RaggedAttentionSpec as Ragged
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.stored import Matrix

from ..loader import Loader
from ..recording import AttentionUse, Recording
from ..traced import Traced
from ..unloaded import UnloadedNorm


class Ending(NamedTuple):
    """What a decoder would have given its head."""

    hidden: Traced
    name: str
    embedding: Matrix
    is_tied: bool


class PoolingLoader(Loader):
    """Attention becomes `RaggedAttend`, and a decoder stops short of its head."""

    def __init__(
        self, recording: Recording, checkpoint: Checkpoint, dtype: torch.dtype, *, is_causal: bool
    ) -> None:
        super().__init__(recording, checkpoint, dtype, has_windows=True)
        self._is_causal = is_causal
        self.endings: list[Ending] = []

    def find(self, starts: Sequence[str], end: str) -> str:
        """A model that was saved with no head has no prefix on its tensors' names."""
        return super().find([*starts, ""], end)

    def norm(
        self, name: str, spec: NormSpec, *, offset: float = 0.0, bias: bool | None = None
    ) -> Norm:
        if f"{name}.gamma" not in self:  # TensorFlow's names, which the first BERTs kept
            return super().norm(name, spec, offset=offset, bias=bias)
        gain, shift = (self.stored(f"{name}.{part}", spec.size) for part in ("gamma", "beta"))
        return UnloadedNorm(spec, gain, shift, offset=offset, name=self.prefix + name)

    def attend(
        self,
        query: Traced,
        key: Traced,
        value: Traced,
        spec: AttentionSpec,
        bias: Tensor | None = None,
        *,
        sinks: str | None = None,
        cache_of: int | None = None,
    ) -> Traced:
        """`bias` is that of `RaggedAttend`. Bidirectional attention's window reaches both ways."""
        if sinks or (spec.cache.window and spec.cache.is_chunked):
            raise self._cannot_pool("attention sinks" if sinks else "chunked attention")
        ragged = Ragged(
            num_heads=spec.num_heads,
            num_kv_heads=spec.cache.num_kv_heads,
            head_dim=spec.head_dim,
            scale=spec.scale,
            is_causal=self._is_causal,
            window=spec.cache.window,
            soft_cap=spec.cache.soft_cap,
            has_bias=bias is not None,
        )
        self.recording.attention.append(AttentionUse(spec, self.index, query.value))
        return query.apply(RaggedAttend(ragged, bias), key, value, self.recording.input("batch"))

    def attend_latent(self, *_: Any, **__: Any) -> Traced:
        raise self._cannot_pool("latent attention")

    def _cannot_pool(self, what: str) -> ValueError:
        return ValueError(
            f"{self.recording.name!r} has {what}, which a pooling model cannot have; "
            "run it with runner='generate'"
        )

    def pool(self, x: Traced, mode: Any) -> Traced:
        return x.apply(Pool(PoolSpec(mode=mode)), self.recording.input("batch"))

    def head(
        self, x: Traced, name: str, embedding: Matrix, *, tied: bool, bias: bool = False
    ) -> Traced:
        self.endings.append(Ending(x, self.prefix + name, embedding, tied))
        return x
