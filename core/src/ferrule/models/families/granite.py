"""Granite 4: Mamba 2 in most layers, experts beside the MLP, and a scale on every branch."""

from ferrule.backend import ScanSpec

from ..config import ModelConfig
from ..loader import Loader
from ..traced import Traced
from .hybrid import LINEAR, Mamba2, check_step_limits, mixer_types
from .llama import Llama
from .mixture import STACKS, Mixture, take_stacked


class GraniteHybrid(Llama):
    defaults = Llama.defaults | {"num_local_experts": 8, "num_experts_per_tok": 2}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        config = self.config
        check_step_limits(config)
        usual = config.get("layers_block_type", [LINEAR] * self.num_layers)
        self.mixers = mixer_types(config, self.num_layers, usual, LINEAR)
        num_heads = config.size("mamba_n_heads", 128)
        self.mamba = Mamba2(
            scan=ScanSpec(
                num_heads=num_heads,
                num_key_heads=config.size("mamba_n_groups", 1),
                key_dim=config.size("mamba_d_state", 256),
                value_dim=config.size("mamba_expand", 2) * self.spec.hidden_size // num_heads,
            ),
            kernel_size=config.size("mamba_d_conv", 4),
            activation=self.mlp.activation,
            eps=self.norm.eps,
            conv_bias=config.flag("mamba_conv_bias", True),
            bias=config.flag("mamba_proj_bias", False),
        )
        self.rotates = config.get("position_embedding_type") == "rope"
        self.shared_size = config.size("shared_intermediate_size", 1024)
        has_experts = config.get("num_local_experts")
        self.mixture = Mixture(self, self.mlp_size, "normalised") if has_experts else None
        self.embedding_scale, self.score_scale, self.branch_scale, self.logit_divisor = (
            config.number(key, 1.0)
            for key in (
                "embedding_multiplier",
                "attention_multiplier",
                "residual_multiplier",
                "logits_scaling",
            )
        )

    def forward(self, load: Loader, token_ids: Traced) -> Traced:
        return super().forward(load, token_ids) / self.logit_divisor

    def block(self, layer: Loader, x: Traced) -> Traced:
        x += self.mixer(layer, self.normalize(layer, "input_layernorm", x)) * self.branch_scale
        normed = self.normalize(layer, "post_attention_layernorm", x)
        return x + self.feed_forward(layer, normed) * self.branch_scale

    def mixer(self, layer: Loader, x: Traced) -> Traced:
        if self.mixers[layer.index] == LINEAR:
            return self.mamba(layer.at("mamba"), x)
        if self.rotates:
            return self.self_attention(layer, x)
        q, k, v = self.project_qkv(layer, "self_attn", x)
        heads = layer.attend(q, k, v, self.attention_spec(layer.index))
        return layer.linear(heads, "self_attn.o_proj", x.width, bias=self.out_bias)

    def feed_forward(self, layer: Loader, x: Traced) -> Traced:
        shared = self.shared_mlp(layer.at("shared_mlp"), x, self.shared_size)
        if not self.mixture:
            return shared
        load, spec = layer.at("block_sparse_moe"), self.mixture.experts
        if "router.weight" in load or any(f"experts.{name}" in load for name in STACKS):
            return shared + self.mixture(load, x, "router")
        matrices = take_stacked(load, spec, "input_linear.weight", "output_linear.weight")
        shares = self.mixture.shares(load, x, "router.layer")
        return shared + load.experts(x, shares, spec, matrices)

    def shared_mlp(self, load: Loader, x: Traced, size: int) -> Traced:
        if "gate_proj.weight" in load:  # as in GGUF
            return self.gated_mlp(load, x, size)
        fused = load.matrix("input_linear", 2 * size, x.width)
        gate, up = (load.matmul(x, part) for part in fused.split(size, size))
        return load.linear(gate.activate(self.mlp.activation) * up, "output_linear", x.width)
