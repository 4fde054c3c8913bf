"""What a model's two halves must agree on: the one that cuts images, and the one that encodes them.

The first runs in the server's front end, so nothing here imports torch.
"""

import math
from typing import Any

from ..config import ModelConfig

MAX_TILES_A_SIDE = 6  # Idefics3 has no tokens for more
MAX_TILES = MAX_TILES_A_SIDE**2
"""Of one image, besides its overview."""

GEMMA4_TOKEN_COUNTS = (70, 140, 280, 560, 1120)
"""The bounds on an image's tokens that it was trained with."""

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
_GEMMA3 = _SIGLIP | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16, "resample": 2}
_GEMMA4 = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "patch_size": 16,
    "position_embedding_size": 10_240,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "rope_theta": 100,
    "max_soft_tokens": 280,
}
_PIXTRAL = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "patch_size": 16,
    "hidden_act": "gelu",
    "size": {"longest_edge": 1540},
    "image_mean": _CLIP["image_mean"],
    "image_std": _CLIP["image_std"],
}
_QWEN: dict[str, Any] = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "depth": 27,
    "num_heads": 16,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
    "hidden_act": "gelu_pytorch_tanh",
    "size": {"shortest_edge": 2**16, "longest_edge": 2**24},  # areas, in spite of their names
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


class ImageConfig(ModelConfig):
    """The tower's fields and the processor's. Each tile gives a square of rows.

    Where a tower takes an image in one piece, a tile is the square of pixels that gives one row.
    """

    def __init__(
        self, config: ModelConfig, defaults: dict[str, Any], merge: int, **settled: Any
    ) -> None:
        fields = defaults | _tower(config).fields | _processor(config).fields | settled
        super().__init__(config.name, fields, config.choices)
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

    @classmethod
    def of_gemma3(cls, config: ModelConfig) -> "ImageConfig":
        tower, num_rows = (
            _tower(config).with_defaults(_GEMMA3),
            config.size("mm_tokens_per_image", 256),
        )
        size = tower.size("image_size")
        merge, rest = divmod(size // tower.size("patch_size"), math.isqrt(num_rows))
        if rest or math.isqrt(num_rows) ** 2 != num_rows:
            raise config.error(
                f"mm_tokens_per_image={num_rows}, which are no equal squares of patches"
            )
        images = cls(config, _GEMMA3, merge)
        images.require(
            size={"height": size, "width": size}, image_seq_length=num_rows, do_pan_and_scan=False
        )
        return images

    @classmethod
    def of_gemma4(cls, config: ModelConfig) -> "ImageConfig":
        """Its tower, and not its processor, moves pixels to between -1 and 1."""
        _processor(config).require(do_normalize=False)
        merge = _tower(config).size("pooling_kernel_size", 3)
        colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        images = cls._in_one_piece(config, _GEMMA4, merge, do_normalize=True, **colours)
        images.require(pooling_kernel_size=merge)
        return images

    @classmethod
    def of_pixtral(cls, config: ModelConfig) -> "ImageConfig":
        config.require(vision_feature_layer=-1)
        _tower(config).require(model_type="pixtral")
        merge = config.size("spatial_merge_size", 2)
        size = _processor(config).with_defaults(_PIXTRAL).nested("size")
        images = cls._in_one_piece(config, _PIXTRAL, merge, longest_edge=size.size("longest_edge"))
        images.require(spatial_merge_size=merge)
        return images

    @classmethod
    def of_qwen(cls, config: ModelConfig) -> "ImageConfig":
        merge = _tower(config).size("spatial_merge_size", 2)
        processor = _processor(config).with_defaults(_QWEN)
        given = processor.nested("size").with_defaults(_QWEN["size"])
        size = {
            edge: processor.size(older, given.get(edge))
            for edge, older in (("shortest_edge", "min_pixels"), ("longest_edge", "max_pixels"))
        }
        images = cls._in_one_piece(config, _QWEN, merge, size=size, **size)
        images.require(merge_size=merge, in_channels=3)
        return images

    @classmethod
    def _in_one_piece(
        cls, config: ModelConfig, defaults: dict[str, Any], merge: int, **settled: Any
    ) -> "ImageConfig":
        patch = _tower(config).size("patch_size", defaults["patch_size"])
        return cls(config, defaults, merge, patch_size=patch, image_size=patch * merge, **settled)

    def _colour(self, key: str) -> list[float]:
        values = self.get(key)
        is_triple = isinstance(values, list) and len(values) == 3
        if not is_triple or any(type(value) not in (int, float) for value in values):
            raise self.error(f"{key}={values!r}, which must be three numbers")
        return values


def _tower(config: ModelConfig) -> ModelConfig:
    is_given = config.get("vision_config")
    return config.nested("vision_config") if is_given else ModelConfig(config.name, {})


def _processor(config: ModelConfig) -> ModelConfig:
    """transformers 5 saves inside the processor's file what had a file of its own."""
    if not (source := config.choices.source):
        return ModelConfig(config.name, {})
    processor = source.json("processor_config.json") or {}
    own = processor.get("image_processor") or source.json("preprocessor_config.json") or {}
    return ModelConfig(config.name, processor | own)
