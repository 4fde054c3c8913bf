"""DistilBERT: BERT under other names, with no token types."""

from ..config import ModelConfig
from ..pooling.loader import PoolingLoader
from ..traced import Traced
from .bert import Bert, Names

_FIELDS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "hidden_act": "activation",
}


class DistilBert(Bert):
    prefix = "distilbert."
    names = Names(
        layers="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        out="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
    )

    def __init__(self, config: ModelConfig) -> None:
        renamed = {ours: config.get(theirs, config.get(ours)) for ours, theirs in _FIELDS.items()}
        super().__init__(config.replace(**renamed, type_vocab_size=0, layer_norm_eps=1e-12))

    def classify(self, load: PoolingLoader, pooled: Traced, num_labels: int) -> Traced:
        x = load.linear(pooled, "pre_classifier", pooled.width, bias=True, role="exact")
        return self.classify_tokens(load, x.activate("relu"), num_labels)
