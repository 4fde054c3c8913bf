"""Qwen3-VL: Qwen3 or its mixture, with M-RoPE, behind a tower that also feeds the first layers."""

from collections.abc import Iterable

from ..config import ModelConfig
from ..loader import Loader
from ..rotary import MRope
from ..traced import Traced
from ..vision import qwen
from ..vision.config import ImageConfig
from ..vision.loader import TowerLoader
from .llama import Llama
from .mixture import Mixture
from .qwen import sparse_layers


class Qwen3VL(Llama):
    defaults = Llama.defaults | {"max_position_embeddings": 128_000, "rope_theta": 500_000}
    prefixes = ("model.language_model.",)
    has_head_norms = True

    def __init__(self, config: ModelConfig) -> None:
        is_dense = config.get("model_type") == "qwen3_vl"
        text = config.nested("text_config").replace(mlp_bias=False)
        super().__init__(text.with_defaults({"head_dim": 128} if is_dense else {}))
        self.sparse_layers = set() if is_dense else sparse_layers(text, self.num_layers)
        if self.sparse_layers:
            self.mixture = Mixture(self, text.size("moe_intermediate_size"), "normalised")
        see_as_qwen(self, sections=[24, 20, 20])
        if self.takes_images:
            self.images = ImageConfig.of_qwen(config)
            self.taps = _taps(self.images)

    def blocks(self, load: Loader, layers: Iterable[Loader], x: Traced) -> Traced:
        """An image's rows from the tower's taps join the stream after the first layers."""
        if not self.takes_images or not self.taps:
            return super().blocks(load, layers, x)
        zeros = [x * 0] * len(self.taps)
        x, *tapped = load.overlay_images(x.concat(*zeros)).split(*[x.width] * (1 + len(zeros)))
        for layer in layers:
            x = self.block(layer, x)
            if layer.index < len(tapped):
                x = x + tapped[layer.index]
        return x

    def feed_forward(self, layer: Loader, x: Traced) -> Traced:
        if layer.index not in self.sparse_layers:
            return super().feed_forward(layer, x)
        return self.mixture(layer.at("mlp"), x)

    def build_image_encoder(self, load: TowerLoader) -> qwen.Encoder:
        return qwen.Encoder(load, self.images, self.spec.hidden_size, self.taps)


def see_as_qwen(family: Llama, sections: list[int]) -> None:
    """With no images, M-RoPE is the plain rotation. `sections` is the usual `mrope_section`."""
    family.expect_images(qwen.TENSORS)
    if family.takes_images:
        family.mrope = MRope.interleaved(family.config, family.head_dim, sections)
        family.rotaries = [family.mrope] * family.num_layers


def _taps(config: ImageConfig) -> list[int]:
    taps, layers = config.get("deepstack_visual_indexes", [8, 16, 24]), range(config.size("depth"))
    if not isinstance(taps, list) or any(i not in layers or taps.count(i) > 1 for i in taps):
        raise config.error(
            f"deepstack_visual_indexes={taps!r}, which must list distinct layers of {len(layers)}"
        )
    return taps
