"""Qwen3-Next and Qwen3.5: the gated delta rule in most layers, and gated attention in the others.

The mixtures have a shared expert beside the routed ones. Qwen3.5 sees, as Qwen3-VL does.
"""

import torch

from ferrule.backend import Norm, NormSpec, ScanSpec
from ferrule.weights.stored import Matrix

from ..config import ModelConfig
from ..loader import Loader
from ..traced import Traced
from ..vision import qwen
from ..vision.config import ImageConfig
from ..vision.loader import TowerLoader
from .hybrid import LINEAR, mixer_types
from .llama import Llama
from .mixture import Mixture
from .mtp import MTP, QWEN
from .qwen import sparse_layers
from .qwen_vl import see_as_qwen
from .windows import FULL


class QwenNext(Llama):
    defaults = Llama.defaults | {
        "max_position_embeddings": 32_768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
    }
    prefixes = ("model.", "model.language_model.")
    leftovers = Llama.leftovers + r"|mtp\..*"
    has_partial_rotary = True

    def __init__(self, config: ModelConfig) -> None:
        self.whole_config, model_type = config, config.get("model_type")
        self.is_next = model_type == "qwen3_next"
        if can_see := model_type in ("qwen3_5", "qwen3_5_moe"):
            config = config.nested("text_config")
        if is_all_sparse := "moe" in model_type:
            config = config.replace(intermediate_size=1, norm_topk_prob=True)
        is_dense = not is_all_sparse and (not self.is_next or config.get("num_experts") == 0)
        config = config.with_defaults({"num_key_value_heads": 4 if is_dense else 2})
        super().__init__(config.replace(mlp_bias=False))
        config, layers = self.config, range(self.num_layers)
        config.require(attn_output_gate=True)
        if can_see:
            see_as_qwen(self, sections=[11, 11, 10])
        else:
            self.leftovers += f"|{qwen.TENSORS}"

        period = config.size("full_attention_interval", 4)
        usual = [LINEAR if (index + 1) % period else FULL for index in layers]
        self.mixers = mixer_types(config, self.num_layers, usual, LINEAR)
        self.kernel_size = config.size("linear_conv_kernel_dim", 4)
        self.scan = ScanSpec(
            num_heads=config.size("linear_num_value_heads", 32),
            num_key_heads=config.size("linear_num_key_heads", 16),
            key_dim=config.size("linear_key_head_dim", 128),
            value_dim=config.size("linear_value_head_dim", 128),
        )
        self.sparse_layers: set[int] = set()
        if not is_dense:
            self.sparse_layers = sparse_layers(config, len(layers)) if self.is_next else {*layers}
            size, normalises = (
                config.size("moe_intermediate_size"),
                config.flag("norm_topk_prob", True),
            )
            self.mixture = Mixture(self, size, "normalised" if normalises else "softmax")
            self.shared_size = config.size("shared_expert_intermediate_size")

    def self_attention(self, layer: Loader, x: Traced) -> Traced:
        if self.mixers[layer.index] == LINEAR:
            return self.gated_delta_net(layer.at("linear_attn"), x)
        return self.gated_attention(layer, x)

    def gated_delta_net(self, load: Loader, x: Traced) -> Traced:
        matrices = *self.take_qkv_and_gate(load, x.width), *self.take_beta_and_dt(load, x.width)
        qkv, gate, beta, dt = (load.matmul(x, matrix) for matrix in matrices)
        qkv = load.convolve(qkv, "conv1d", self.kernel_size, activation=self.mlp.activation)
        heads = load.gated_delta(qkv, dt, beta, self.scan)
        norm = load.norm("norm", NormSpec(kind="rms", size=self.scan.value_dim, eps=self.norm.eps))
        return load.linear(norm(heads) * gate.activate("silu"), "out_proj", x.width)

    def gated_attention(self, layer: Loader, x: Traced) -> Traced:
        sizes = 2 * self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        both, *key_and_value = self.take_qkv(layer, "self_attn", *sizes)
        matrices = *both.deinterleave(2, self.head_dim), *key_and_value
        q, gate, k, v = (layer.matmul(x, matrix) for matrix in matrices)
        q = self.build_norm(layer, "self_attn.q_norm", self.head_norm)(q)
        k = self.build_norm(layer, "self_attn.k_norm", self.head_norm)(k)
        q, k = self.rotate(layer, q, k)
        heads = layer.attend(q, k, v, self.attention_spec(layer.index)) * gate.activate("sigmoid")
        return layer.linear(heads, "self_attn.o_proj", x.width, bias=self.out_bias)

    def feed_forward(self, layer: Loader, x: Traced) -> Traced:
        if layer.index not in self.sparse_layers:
            return super().feed_forward(layer, x)
        load = layer.at("mlp")
        routed = self.mixture(load, x)
        shared = self.gated_mlp(load.at("shared_expert"), x, self.shared_size)
        gate = load.linear(x, "shared_expert_gate", 1, role="exact")
        return routed + shared * gate.activate("sigmoid")

    def build_norm(self, load: Loader, name: str, spec: NormSpec) -> Norm:
        return load.norm(name, spec, offset=1.0)

    def build_mtp(self) -> MTP | None:
        attending = [index for index, kind in enumerate(self.mixers) if kind == FULL]
        has_one = attending and self.config.number("mtp_num_hidden_layers", 1)
        return MTP(self, "mtp", QWEN, like=attending[-1]) if has_one else None

    def build_image_encoder(self, load: TowerLoader) -> qwen.Encoder:
        return qwen.Encoder(load, ImageConfig.of_qwen(self.whole_config), self.spec.hidden_size)

    def take_qkv_and_gate(self, load: Loader, width: int) -> list[Matrix]:
        """Qwen3-Next has them in one matrix, in which each key head's rows lie together."""
        scan = self.scan
        sizes = {"qkv": 2 * scan.key_width + scan.value_width, "z": scan.value_width}
        if not self.is_next or "in_proj_z.weight" in load:  # GGUF parts them
            return [load.matrix(f"in_proj_{name}", size, width) for name, size in sizes.items()]
        qkvz = load.matrix("in_proj_qkvz", sum(sizes.values()), width)
        rows = torch.arange(qkvz.num_rows).view(scan.num_key_heads, -1)
        runs = rows.split([scan.key_dim] * 2 + [scan.value_width // scan.num_key_heads] * 2, dim=1)
        *qkv, gate = (run.flatten() for run in runs)
        return [qkvz.take(torch.cat(qkv)), qkvz.take(gate)]

    def take_beta_and_dt(self, load: Loader, width: int) -> list[Matrix]:
        scan = self.scan
        if not self.is_next:
            return [load.matrix(f"in_proj_{name}", scan.num_heads, width) for name in "ba"]
        both = load.matrix("in_proj_ba", 2 * scan.num_heads, width)
        return both.deinterleave(2, scan.num_heads // scan.num_key_heads)
