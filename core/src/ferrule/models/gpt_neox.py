"""GPT-NeoX and Pythia."""

from torch import Tensor

from ferrule.backend import (
    MLP,
    AttentionSpec,
    Block,
    BlockSpec,
    CacheSpec,
    Decoder,
    Linear,
    MLPSpec,
    NormSpec,
    Weight,
)

from .config import ModelConfig
from .family import ACTIVATIONS, Family, Loader
from .rotary import Rotary


class GPTNeoX(Family):
    leftovers = r".*\.attention\.(bias|masked_bias)|.*\.rotary_emb\.inv_freq"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        hidden_size, num_heads = self.spec.hidden_size, config.size("num_attention_heads")
        if hidden_size % num_heads:
            raise config.error(f"hidden_size={hidden_size}, no multiple of {num_heads} heads")
        head_dim = hidden_size // num_heads

        self.rotary = Rotary(
            config,
            head_dim=head_dim,
            theta=config.number("rotary_emb_base", 10_000),
            share=config.number("rotary_pct", 0.25),
            max_positions=config.size("max_position_embeddings", 2048),
        )
        attention = AttentionSpec(
            num_heads=num_heads,
            scale=head_dim**-0.5,
            cache=CacheSpec(num_kv_heads=num_heads, head_dim=head_dim),
            rotary=self.rotary.spec,
        )
        self.attention = [attention] * config.size("num_hidden_layers")
        eps = config.number("layer_norm_eps", 1e-5)
        self.norm = NormSpec(kind="layer", size=hidden_size, eps=eps)
        self.block = BlockSpec(parallel_residual=config.flag("use_parallel_residual", True))
        self.mlp = MLPSpec(activation=config.choice("hidden_act", ACTIVATIONS, "gelu"), gated=False)
        self.mlp_size = config.size("intermediate_size")
        self.attention_bias = config.flag("attention_bias", True)

    def build(self, load: Loader) -> Decoder:
        embedding = load.embedding("gpt_neox.embed_in")
        head = "lm_head" if "lm_head.weight" in load.checkpoint else "embed_out"
        return Decoder(
            self.spec,
            embedding=embedding,
            blocks=[self._block(load, index) for index in range(len(self.attention))],
            norm=load.norm("gpt_neox.final_layer_norm", self.norm),
            head=load.head(head, embedding),
        )

    def _block(self, load: Loader, index: int) -> Block:
        layer, hidden, bias = f"gpt_neox.layers.{index}", self.spec.hidden_size, self.attention_bias
        qkv = load.linear({f"{layer}.attention.query_key_value": 3 * hidden}, hidden, bias=bias)
        return Block(
            self.block,
            attention_norm=load.norm(f"{layer}.input_layernorm", self.norm),
            attention=load.self_attention(
                index,
                _queries_first(qkv, self.attention[index].num_heads),
                load.linear({f"{layer}.attention.dense": hidden}, hidden, bias=bias),
            ),
            mlp_norm=load.norm(f"{layer}.post_attention_layernorm", self.norm),
            mlp=MLP(
                self.mlp,
                load.linear({f"{layer}.mlp.dense_h_to_4h": self.mlp_size}, hidden, bias=True),
                load.linear({f"{layer}.mlp.dense_4h_to_h": hidden}, self.mlp_size, bias=True),
            ),
        )


def _queries_first(qkv: Linear, num_heads: int) -> Linear:
    """The checkpoint keeps each head's query, key and value together."""

    def reorder(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (num_heads, 3, -1)).transpose(0, 1).flatten(0, 2)

    bias = None if qkv.bias is None else reorder(qkv.bias)
    scales = None if qkv.weight.scales is None else reorder(qkv.weight.scales)
    return Linear(qkv.spec, Weight(reorder(qkv.weight.data), qkv.weight.format, scales), bias)
