"""What a family of encoders defines."""

from abc import abstractmethod
from typing import ClassVar

from ferrule.backend import AttentionSpec, CacheSpec
from ferrule.backend.layout import Ints

from ..family import Family
from ..traced import Traced
from .loader import PoolingLoader


class Encoder(Family):
    """Its attention is bidirectional, and its `forward` gives every token's hidden state."""

    classifier_mode = "first"
    """How the checkpoint's own classifier pools."""
    prefers_float16: ClassVar[bool] = False
    """Whether `dtype="auto"` takes it for a float32 checkpoint, for its three more bits."""

    @abstractmethod
    def forward(self, load: PoolingLoader, token_ids: Traced) -> Traced: ...  # type: ignore[override]

    @abstractmethod
    def classify(self, load: PoolingLoader, pooled: Traced, num_labels: int) -> Traced:
        """The head of `...ForSequenceClassification`."""

    def classify_tokens(self, load: PoolingLoader, x: Traced, num_labels: int) -> Traced:
        return load.linear(x, "classifier", num_labels, bias=True, role="exact")

    def position_rows(self, positions: Ints, token_ids: Ints, type_ids: Ints) -> Ints:
        """What the graph gets as `positions`, from each token's place in its sequence."""
        return positions

    def attention_spec(self, num_heads: int, window: int | None = None) -> AttentionSpec:
        head_dim, rest = divmod(self.spec.hidden_size, num_heads)
        if rest:
            raise self.config.error(f"a width of {self.spec.hidden_size} for {num_heads} heads")
        heads = CacheSpec(num_kv_heads=num_heads, head_dim=head_dim, window=window)
        return AttentionSpec(num_heads=num_heads, scale=head_dim**-0.5, cache=heads)
