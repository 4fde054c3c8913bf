"""Nemotron-H, and Nemotron 3: each layer is Mamba 2, attention, an MLP or experts alone.

No layer rotates its heads, and the activation is a squared ReLU.
"""

from collections.abc import Callable

from ferrule.backend import ExpertMLPSpec, RouteSpec, ScanSpec
from ferrule.weights.stored import Matrix

from ..config import ModelConfig
from ..family import ACTIVATIONS
from ..loader import Loader
from ..traced import Traced
from .hybrid import LINEAR, Mamba2, check_step_limits, mixer_types
from .llama import Llama
from .windows import FULL

_PATTERN = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}
_OLD_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
}


class NemotronH(Llama):
    defaults = Llama.defaults | {
        "max_position_embeddings": 4096,
        "num_key_value_heads": 8,
        "head_dim": 128,
    }
    prefixes = ("backbone.", "model.")
    embedding_name, final_norm_name = "embeddings", "norm_f"
    leftovers = r"mtp\..*"
    has_partial_rotary = True  # whatever the config says of rotation is ignored

    def __init__(self, config: ModelConfig) -> None:
        config.require(mlp_hidden_act="relu2")
        check_step_limits(config)
        pattern = [_PATTERN.get(x, x) for x in str(config.get("hybrid_override_pattern", "ME*-"))]
        usual = config.get("layers_block_type", pattern)
        num_layers = len(config.get("layer_types", usual))
        self.mixers = mixer_types(config, num_layers, usual, LINEAR, "mlp", "moe")
        renamed = {new: config.get(old) for old, new in _OLD_KEYS.items() if old in config.fields}
        eps = config.number("layer_norm_epsilon", 1e-5)
        fixed = {"attention_bias": False, "hidden_act": "relu"}
        super().__init__(
            config.replace(**renamed, **fixed, num_hidden_layers=num_layers, rms_norm_eps=eps)
        )
        config = self.config
        self.mamba = Mamba2(
            scan=ScanSpec(
                num_heads=config.size("mamba_num_heads", 128),
                num_key_heads=config.size("n_groups", 8),
                key_dim=config.size("ssm_state_size", 128),
                value_dim=config.size("mamba_head_dim", 64),
            ),
            kernel_size=config.size("conv_kernel", 4),
            activation=config.choice("mamba_hidden_act", ACTIVATIONS, "silu"),
            eps=eps,
            conv_bias=config.flag("use_conv_bias", True),
            bias=config.flag("use_bias", False),
        )
        if "moe" in self.mixers:
            self.read_mixture(config)

    def read_mixture(self, config: ModelConfig) -> None:
        self.route = RouteSpec(
            num_active=config.size("num_experts_per_tok", 2),
            routing="normalised_sigmoid" if config.flag("norm_topk_prob", True) else "sigmoid",
            num_groups=config.size("n_group", 1),
            num_active_groups=config.size("topk_group", 1),
        )
        self.experts = ExpertMLPSpec(
            num_experts=config.size("n_routed_experts", 8),
            num_active=self.route.num_active,
            hidden_size=config.size("moe_latent_size", self.spec.hidden_size),
            inner_size=config.size("moe_intermediate_size"),
            activation="relu2",
            gated=False,
        )
        self.is_latent = "moe_latent_size" in config.fields
        self.routed_scale = config.number("routed_scaling_factor", 1.0)
        self.shared_size = config.size("moe_shared_expert_intermediate_size")

    def block(self, layer: Loader, x: Traced) -> Traced:
        mixers: dict[str, Callable[[Loader, Traced], Traced]]
        mixers = {LINEAR: self.mamba, FULL: self.attend, "mlp": self.dense, "moe": self.mixture}
        mixer = mixers[self.mixers[layer.index]]
        return x + mixer(layer.at("mixer"), self.normalize(layer, "norm", x))

    def attend(self, load: Loader, x: Traced) -> Traced:
        counts = {"q": self.num_heads, "k": self.num_kv_heads, "v": self.num_kv_heads}
        q, k, v = (load.linear(x, f"{part}_proj", n * self.head_dim) for part, n in counts.items())
        return load.linear(load.attend(q, k, v, self.attention_spec(load.index)), "o_proj", x.width)

    def dense(self, load: Loader, x: Traced, size: int | None = None) -> Traced:
        inner = load.linear(x, "up_proj", size or self.mlp_size, bias=self.mlp_bias)
        return load.linear(inner.activate("relu2"), "down_proj", x.width, bias=self.mlp_bias)

    def mixture(self, load: Loader, x: Traced) -> Traced:
        spec, bias = self.experts, self.mlp_bias
        scores = load.linear(x, "gate", spec.num_experts, role="exact")
        shares = load.route(scores, self.route, "gate.e_score_correction_bias")
        y = load.linear(x, "fc1_latent_proj", spec.hidden_size, bias=bias) if self.is_latent else x
        y = self.routed(load, y, shares) * self.routed_scale
        y = load.linear(y, "fc2_latent_proj", x.width, bias=bias) if self.is_latent else y
        return y + self.dense(load.at("shared_experts"), x, self.shared_size)

    def routed(self, load: Loader, x: Traced, shares: Traced) -> Traced:
        spec = self.experts

        def take(name: str, num_rows: int, width: int) -> list[Matrix]:
            shape = num_rows, width
            if f"experts.{name}" in load:
                return load.matrices(f"experts.{name}", spec.num_experts, *shape)
            return [load.matrix(f"experts.{i}.{name}", *shape) for i in range(spec.num_experts)]

        ups = take("up_proj", spec.inner_size, spec.hidden_size)
        downs = take("down_proj", spec.hidden_size, spec.inner_size)
        return load.experts(x, shares, spec, list(zip(ups, downs, strict=True)))
