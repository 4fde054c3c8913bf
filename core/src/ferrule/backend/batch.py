"""One step as the model sees it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from .shapes import Shape

if TYPE_CHECKING:
    from .attention import Attention


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Sequences packed end to end and padded with zeros to `bucket`. Indices are int32."""

    bucket: Shape
    token_ids: Tensor
    """[num_tokens]"""
    positions: Tensor
    """[num_tokens]"""
    logit_indices: Tensor
    """[num_seqs] The tokens whose logits are wanted."""
    plan: Mapping[str, Tensor]
    """What `Attention.plan` returned, now on the device."""
    caches: Sequence[Tensor]
    """What `Attention.allocate` returned. A layer's is at its `index`, and may be another's too."""
    attention: Attention
    rotary_rows: Tensor | None = None
    """[num_tokens] For layers with `long_rotary`."""
    embeddings: Tensor | None = None
    """[num_tokens, hidden_size] in the model's dtype, for a decoder whose spec asks for them."""
    is_embedded: Tensor | None = None
    """[num_tokens] 1 for the tokens of an image, with `takes_embeddings`."""
    adapter_slots: Tensor | None = None
    """[num_tokens] With LoRA: each token's slot, or -1 for the base model and for padding."""
