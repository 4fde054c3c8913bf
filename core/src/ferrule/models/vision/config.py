"""What a model's two halves must agree on: the one that cuts images, and the one that encodes them.

The first runs in the server's front end, so nothing here imports torch.
"""

import math
from typing import Any

from ..config import ModelConfig

MAX_TILES_A_SIDE = 6  # Idefics3 has no tokens for more
MAX_TILES = MAX_TILES_A_SIDE**2
"""Of one image, besides its overview."""

_SIGLIP = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_CLIP = {
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
    "hidden_act": "quick_gelu",
    "layer_norm_eps": 1e-5,
    "hd_transform_order": "glb_sub",
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


class ImageConfig(ModelConfig):
    """The tower's fields and the processor's. Each tile gives a square of rows."""

    def __init__(self, config: ModelConfig, defaults: dict[str, Any], merge: int) -> None:
        tower = config.nested("vision_config").fields if config.get("vision_config") else {}
        super().__init__(config.name, defaults | tower | _processor_fields(config), config.choices)
        self.tile_size, self.patch_size = self.size("image_size"), self.size("patch_size")
        self.patches_a_side = self.tile_size // self.patch_size
        self.merge = merge
        """So many patches a side become one row."""
        self.rows_a_side, rest = divmod(self.patches_a_side, merge)
        if rest or not self.rows_a_side:
            raise self.error(f"tiles of {self.patches_a_side} patches, no multiple of {merge}")
        self.mean, self.std = self._colour("image_mean"), self._colour("image_std")
        self.require(do_resize=True, do_rescale=True, do_normalize=True, num_channels=3)
        if not math.isclose(self.number("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-4):
            self.require(rescale_factor=1 / 255)

    @classmethod
    def of_idefics3(cls, config: ModelConfig) -> "ImageConfig":
        images = cls(config, _SIGLIP, config.size("scale_factor", 2))
        images.require(
            max_image_size={"longest_edge": images.tile_size}, image_seq_len=images.rows_a_side**2
        )
        return images

    @classmethod
    def of_phi3_v(cls, config: ModelConfig) -> "ImageConfig":
        """The published config only names its tower. A `vision_config` may resize that."""
        tower, joining = config.nested("img_processor"), config.nested("embd_layer")
        defaults = _CLIP | {"hidden_size": tower.size("image_dim_out")}
        images = cls(config, defaults | tower.fields | joining.fields, 2)
        images.require(
            model_name="openai/clip-vit-large-patch14-336",
            type_feature="patch",
            num_img_tokens=images.rows_a_side**2,
            use_hd_transform=True,
            hd_transform_order="sub_glb",
            with_learnable_separator=True,
            projection_cls="mlp",
        )
        return images

    def _colour(self, key: str) -> list[float]:
        values = self.get(key)
        is_triple = isinstance(values, list) and len(values) == 3
        if not is_triple or any(type(value) not in (int, float) for value in values):
            raise self.error(f"{key}={values!r}, which must be three numbers")
        return values


def _processor_fields(config: ModelConfig) -> dict[str, Any]:
    """transformers 5 saves inside the processor's file what had a file of its own."""
    if not (source := config.choices.source):
        return {}
    processor = source.json("processor_config.json") or {}
    own = processor.get("image_processor") or source.json("preprocessor_config.json") or {}
    return processor | own
