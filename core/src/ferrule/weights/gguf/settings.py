"""Reading a GGUF file's metadata, so that no setting is passed over."""

from typing import Any, TypeVar

import numpy as np
from gguf import GGMLQuantizationType

from .architectures import ROPE_DIVISORS, ROPE_LONG, ROPE_SHORT
from .reader import Array, GGUFFile

T = TypeVar("T")
Fields = dict[str, Any]

_DESCRIPTIVE = (
    "nextn_predict_layers",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "tensor_data_layout",
    "vocab_size",  # the embedding's rows decide
)
# Only images need these. A tower's tensors are in another file, or else are refused.
_OF_THE_TOWER = ("mm.", "vision.", "n_deepstack_layers", "rope.dimension_sections")
_SIGMOID = 2
_NEUTRAL = {
    "attention.causal": True,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_gating_func": 1,  # softmax
    "expert_shared_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}


class Settings:
    """The metadata under the architecture's name. What nobody takes would be ignored in silence."""

    def __init__(self, file: GGUFFile) -> None:
        self.file = file
        self._prefix = file.get("general.architecture", str) + "."
        self._left = {
            key.removeprefix(self._prefix) for key in file.metadata if key.startswith(self._prefix)
        }
        self._left_tensors = {ROPE_DIVISORS, ROPE_LONG, ROPE_SHORT} & file.tensors.keys()

    def peek(self, key: str) -> Any:
        return self.file.metadata.get(self._prefix + key)

    def take(self, key: str, kind: type[T], default: T | None = None) -> T:
        self._left.discard(key)
        return self.file.get(self._prefix + key, kind, default)

    def size(self, key: str, default: int | None = None) -> int:
        if (value := self.take(key, int, default)) < 1:
            raise self.refusal(key)
        return value

    def layers_size(self, key: str, default: int | None = None) -> int:
        """A hybrid may list it for each layer, with 0 for those that have no such part."""
        if not isinstance(self.peek(key), Array):
            return self.size(key, default)
        size, *others = {*self.take(key, Array).read()} - {0} or {0}
        if others or type(size) is not int or size < 1:
            raise self.refusal(key)
        return size

    def sizes(self, key: str, default: int | None = None) -> list[int]:
        """One for each layer, whether or not the file lists them."""
        count = self.size("block_count")
        if not isinstance(self.peek(key), Array):
            return [self.size(key, default)] * count
        sizes = list(self.take(key, Array).read())
        if len(sizes) != count or any(type(size) is not int or size < 1 for size in sizes):
            raise self.refusal(key)
        return sizes

    def first_size(self, key: str, default: int | None = None) -> int:
        return self.sizes(key, default)[0]

    def ignore(self, *keys: str) -> None:
        self._left.difference_update(keys)

    def holds(self, module: str) -> bool:
        return any(f".{module}." in name for name in self.file.tensors)

    def layer_types(self, num_layers: int, kinds: dict[str, str], otherwise: str) -> list[str]:
        """Each layer's is told by its tensors: `kinds` has one for a module that it holds."""

        def kind(index: int) -> str:
            held = (k for m, k in kinds.items() if f"blk.{index}.{m}.weight" in self.file.tensors)
            return next(held, otherwise)

        return list(map(kind, range(num_layers)))

    def factors(self, name: str) -> list[float]:
        self._left_tensors.discard(name)
        tensor = self.file.tensors.get(name)
        if not tensor or tensor.type != GGMLQuantizationType.F32 or len(tensor.shape) != 1:
            raise self.file.error(f"tensor {name} must be a vector of F32")
        return np.frombuffer(tensor.read(), "<f4").tolist()

    def check_all_taken(self) -> None:
        for key in sorted(self._left.difference(_DESCRIPTIVE)):
            if not key.startswith(_OF_THE_TOWER) and self.peek(key) != _NEUTRAL.get(key):
                raise self.refusal(key)
        if self._left_tensors:
            raise self.file.error(f"its rope scaling has no use for {min(self._left_tensors)}")

    def refusal(self, key: str) -> ValueError:
        return self.file.error(
            f"{self._prefix + key!r:.80} is {self.peek(key)!r:.80}, which is not supported; "
            "try the model's safetensors"
        )


def expert_fields(settings: Settings, _: Fields) -> Fields:
    return {
        "num_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
        "norm_topk_prob": settings.take("expert_weights_norm", bool, True),
    }


def deepseek_expert_fields(settings: Settings, fields: Fields) -> Fields:
    """Those that `DeepSeekMixture` reads, and how many layers come before the first."""
    require_sigmoid_gating(settings)
    return expert_fields(settings, fields) | {
        "n_shared_experts": settings.size("expert_shared_count"),
        "n_group": settings.size("expert_group_count", 1),
        "topk_group": settings.size("expert_group_used_count", 1),
        "routed_scaling_factor": settings.take("expert_weights_scale", float, 1.0),
        "first_k_dense_replace": settings.take("leading_dense_block_count", int, 0),
    }


def require_sigmoid_gating(settings: Settings) -> None:
    """A file that does not say, as GLM-4.7-Flash's, shows it by its routers' biases."""
    usual = _SIGMOID if settings.holds("exp_probs_b") else _NEUTRAL["expert_gating_func"]
    if settings.take("expert_gating_func", int, usual) != _SIGMOID:
        raise settings.refusal("expert_gating_func")
