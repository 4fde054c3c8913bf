"""BERT, and RoBERTa with XLM-R: learned positions, and a norm after each sum."""

from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from ferrule.backend import NormSpec, Weight
from ferrule.backend.layout import Ints
from ferrule.weights.stored import Matrix

from ..config import ModelConfig
from ..family import ACTIVATIONS, ModelSpec
from ..pooling.encoder import Encoder
from ..pooling.loader import PoolingLoader
from ..traced import Traced


class Names(NamedTuple):
    """What a checkpoint calls a layer's parts."""

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


class Bert(Encoder):
    prefix: ClassVar[str] = "bert."
    names: ClassVar[Names] = Names()
    leftovers = (
        r"(\w+\.)?(pooler\..*|embeddings\.(position|token_type)_ids)"
        r"|(cls|lm_head|vocab_\w+|(pre_)?classifier|qa_outputs)\..*"
    )
    prefers_float16 = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        config = self.config
        config.require(
            is_decoder=False, add_cross_attention=False, position_embedding_type="absolute"
        )
        hidden_size = config.size("hidden_size")
        self.spec = ModelSpec(vocab_size=config.size("vocab_size"), hidden_size=hidden_size)
        self.max_positions = self.table_len = config.size("max_position_embeddings", 512)
        self.num_types = int(config.number("type_vocab_size", 2))
        self.num_layers = config.size("num_hidden_layers")
        self.attention = self.attention_spec(config.size("num_attention_heads"))
        eps = config.number("layer_norm_eps", 1e-12)
        self.norm = NormSpec(kind="layer", size=hidden_size, eps=eps)
        self.activation = config.choice("hidden_act", ACTIVATIONS, "gelu")
        self.mlp_size = config.size("intermediate_size")

    def forward(self, load: PoolingLoader, token_ids: Traced) -> Traced:  # type: ignore[override]
        prefix = load.find([self.prefix], "embeddings.word_embeddings.weight").rstrip(".")
        model, names, width = load.at(prefix) if prefix else load, self.names, self.spec.hidden_size
        words = model.matrix("embeddings.word_embeddings", self.spec.vocab_size, width)
        x = load.embed(token_ids, words) + load.embed(load.positions, self.position_table(model))
        x = model.norm("embeddings.LayerNorm", self.norm)(x)
        bias = self.attention_bias(model)
        for layer in model.layers(names.layers, self.num_layers):
            assert isinstance(layer, PoolingLoader)
            q, k, v = (layer.linear(x, name, width, bias=True) for name in names.qkv)
            y = layer.linear(
                layer.attend(q, k, v, self.attention, bias), names.out, width, bias=True
            )
            x = layer.norm(names.attention_norm, self.norm)(x + y)
            y = layer.linear(x, names.up, self.mlp_size, bias=True).activate(self.activation)
            y = layer.linear(y, names.down, width, bias=True)
            x = layer.norm(names.mlp_norm, self.norm)(x + y)
        return x

    def classify(self, load: PoolingLoader, pooled: Traced, num_labels: int) -> Traced:
        name = load.find([self.prefix], "pooler.dense.weight") + "pooler.dense"
        x = load.linear(pooled, name, pooled.width, bias=True, role="exact")
        return self.classify_tokens(load, x.soft_cap(1), num_labels)  # a cap of 1 is tanh

    def position_table(self, model: PoolingLoader) -> Matrix:
        """A run of rows for each token type, with its embedding added: one lookup for two."""
        name, width = "embeddings.position_embeddings", self.spec.hidden_size
        table = model.stored(f"{name}.weight", self.table_len, width)
        if self.num_types:
            types = model.stored("embeddings.token_type_embeddings.weight", self.num_types, width)
            table = (types[:, None].float() + table.float()).flatten(0, 1)
        return Matrix(model.prefix + name, width, Weight(table))

    def position_rows(self, positions: Ints, token_ids: Ints, type_ids: Ints) -> Ints:
        return positions + self.table_len * np.minimum(type_ids, max(self.num_types - 1, 0))

    def attention_bias(self, model: PoolingLoader) -> Tensor | None:
        return None


class Roberta(Bert):
    """Positions count on from the id of the padding token. All tokens are of the first type."""

    prefix = "roberta."

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.pad_id = int(self.config.number("pad_token_id", 1))
        self.max_positions -= self.pad_id + 1

    def classify(self, load: PoolingLoader, pooled: Traced, num_labels: int) -> Traced:
        x = load.linear(pooled, "classifier.dense", pooled.width, bias=True, role="exact")
        return load.linear(
            x.soft_cap(1), "classifier.out_proj", num_labels, bias=True, role="exact"
        )

    def position_rows(self, positions: Ints, token_ids: Ints, type_ids: Ints) -> Ints:
        """A text that spells out the padding token has one, which takes no position."""
        is_counted = token_ids != self.pad_id
        counts = is_counted.cumsum(dtype=np.int32)
        before = (counts - is_counted)[np.arange(len(positions)) - positions]
        return (counts - before) * is_counted + self.pad_id
