"""One step as the model sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from .shapes import Shape
from .specs import AttentionSpec


class _Attention(Protocol):
    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        spec: AttentionSpec,
        batch: "Batch",
    ) -> Tensor: ...

    def attend_with_sinks(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        spec: AttentionSpec,
        batch: "Batch",
        sinks: Tensor,
    ) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Sequences packed end to end and padded with zeros to `bucket`. Indices are int32.

    A graph's inputs have the names of these fields, and "batch" is the whole.

    Attributes:
        token_ids: [num_tokens]
        positions: [num_tokens]
        logit_indices: [num_seqs] The tokens whose logits are wanted.
        plan: What `Attention.plan` returned, now on the device.
        caches: In the order of `Graph.state`: what `Attention.allocate` returned, and then the
            recurrent ops' states.
        attention: The backend's `Attention`.
        rotary_rows: [num_tokens] In place of the positions, where a token's angles also depend on
            the length of its sequence, or on the images in it.
        embeddings: [num_tokens, width] in the model's dtype: images' rows, or in a later stage of a
            pipeline what the stage before has handed over.
        is_embedded: [num_tokens] 1 for the tokens of an image.
        adapter_slots: [num_tokens] With LoRA: each token's slot, or -1 for the base model and for
            padding.
        state_table: [num_seqs, 4] With recurrent ops: where each sequence's tokens start and stop,
            the slot of its state before them or `NO_STATE`, and the slot for its state after them.
            The two may be one. No sequence reads a slot that another writes, but for the spare.
        horizons: [num_tokens] With `CacheSpec.sees_ahead`: a token's position or, in an image, that
            of the image's last token, which is in the same step. They rise within a sequence.
    """

    bucket: Shape
    token_ids: Tensor
    positions: Tensor
    logit_indices: Tensor
    plan: Mapping[str, Tensor]
    caches: Sequence[Tensor]
    attention: _Attention
    rotary_rows: Tensor | None = None
    embeddings: Tensor | None = None
    is_embedded: Tensor | None = None
    adapter_slots: Tensor | None = None
    state_table: Tensor | None = None
    horizons: Tensor | None = None
