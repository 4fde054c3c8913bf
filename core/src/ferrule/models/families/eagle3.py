"""EAGLE-3 heads, in the original's format and in that of the `speculators` library.

A head mixes the target's hidden states from three depths. Its first layer attends over them and the
next token's embedding side by side. Most guess only among the commonest tokens.
"""

import re
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ferrule.backend.buffers import HOST
from ferrule.weights.checkpoint import Checkpoint, ShapesOnly, map_files
from ferrule.weights.named import NamedTensors
from ferrule.weights.source import ModelSource
from ferrule.weights.update import WeightUpdate

from ..config import ModelConfig
from ..drafter import Drafter, Target
from ..loader import Loader
from ..traced import Traced
from .llama import Llama
from .windows import layer_windows

_SCOPE, _LAYER_IDS = "drafter", "eagle_aux_hidden_state_layer_ids"
_UNREAD = r"t2d|d2t|verifier_\w+\.weight|.*\.rotary_emb\.inv_freq"


class _Layers(Llama):
    """Llama's or Qwen3's, with attention that takes an input of any width."""

    has_partial_rotary = True

    def __init__(self, config: ModelConfig) -> None:
        self.has_head_norms = config.choice("model_type", {"llama": False, "qwen3": True})
        super().__init__(config)
        if self.rotaries[0].switch:
            raise config.error("rope_type='longrope', which a drafter cannot have")

    def read_windows(self, num_layers: int) -> list[int | None]:
        return layer_windows(self.config, num_layers, lambda _: False)

    def project_qkv(self, layer: Loader, name: str, x: Traced) -> list[Traced]:
        counts = {"q": self.num_heads, "k": self.num_kv_heads, "v": self.num_kv_heads}
        return [
            layer.linear(x, f"{name}.{part}_proj", count * self.head_dim, bias=self.qkv_bias)
            for part, count in counts.items()
        ]


class Eagle3(Drafter):
    prefix = f"{_SCOPE}."
    advice = "An EAGLE-3 head fits only the model that it was trained for"

    def __init__(self, source: ModelSource, load_format: str) -> None:
        """With the `load_format` "dummy" it reads only the config."""
        self.source, self._has_files = source, load_format != "dummy"
        self._config = config = _flat_config(source)
        self._layers = _Layers(config)
        self._vocab_size = config.size("draft_vocab_size", self._layers.spec.vocab_size)
        self._target_width = config.size("target_hidden_size", self._layers.spec.hidden_size)
        self._norms_output = config.flag("norm_output", False)

    def read(self, load: Loader, target: Target) -> Traced:
        config, layers, load = self._config, self._layers, load.at(_SCOPE)
        width, vocab_size = self._target_width, layers.spec.vocab_size
        if (width, vocab_size) != (target.last_hidden.width, target.vocab_size):
            raise config.error(
                f"a target of {width} channels and {vocab_size} tokens, and the model has "
                f"{target.last_hidden.width} and {target.vocab_size}"
            )
        if not config.flag("use_aux_hidden_state", True):
            return target.last_hidden
        states = list(map(target.hidden_after, self._depths(target.num_layers)))
        if config.flag("fc_norm", False):
            norm = replace(layers.norm, size=width)
            states = [load.norm(f"fc_norm.{index}", norm)(x) for index, x in enumerate(states)]
        x = states[0].concat(*states[1:]) if len(states) > 1 else states[0]
        if config.flag("norm_before_fc", False):
            x = load.norm("input_norm", replace(layers.norm, size=x.width))(x)
        return load.linear(x, "fc", layers.spec.hidden_size, role="exact")

    def forward(self, load: Loader, target: Target, token_ids: Traced, hidden: Traced) -> Traced:
        layers, load, table = self._layers, load.at(_SCOPE), target.embedding
        if self._has_own_embedding:
            table = load.matrix("embed_tokens", target.vocab_size, hidden.width)
        x = load.embed(token_ids, table)
        for index in range(layers.num_layers):
            is_original = not index and self._has("midlayer.hidden_norm.weight")
            layer = load.at("midlayer" if is_original else f"layers.{index}")
            layer.index = index
            x = layers.block(layer, x) if index else self._first_block(layer, x, hidden)
        return layers.normalize(load, "norm", x) if self._norms_output else x

    def head(self, load: Loader, target: Target, hidden: Traced) -> Traced:
        load = load.at(_SCOPE)
        x = hidden if self._norms_output else self._layers.normalize(load, "norm", hidden)
        if self._vocab_size == target.vocab_size and not self._has("lm_head.weight"):
            return target.head(x)
        return load.linear(x, "lm_head", self._vocab_size, role="guess")

    def checkpoint(self, targets: Checkpoint) -> Checkpoint:
        """An update names its tensors "drafter." and so on."""
        if isinstance(targets, ShapesOnly | WeightUpdate):
            return targets
        return NamedTensors(self._config.name, self.saved_tensors("auto"))

    def token_ids(self) -> Tensor | None:
        size, whole_size = self._vocab_size, self._layers.spec.vocab_size
        token_ids = torch.arange(size, device=HOST)
        if not self._has("d2t"):
            if size != whole_size and self._has_files:
                raise self._config.error(f"draft_vocab_size={size}, and its weights have no d2t")
            return None if size == whole_size else token_ids
        offsets = self._saved_offsets
        if offsets.shape == (size,) and not offsets.is_floating_point():
            token_ids += offsets
            if 0 <= token_ids.min() <= token_ids.max() < whole_size:
                return token_ids
        raise self._config.error(
            f"draft_vocab_size={size}, and its d2t does not lead to so many ids below {whole_size}"
        )

    def saved_tensors(self, load_format: str) -> dict[str, Tensor]:
        """Without those that no layer reads."""
        unread = _UNREAD + r"|embed_tokens\.weight" * (not self._has_own_embedding)
        tensors = self._mapped_files().items()
        return {self.prefix + name: x for name, x in tensors if not re.fullmatch(unread, name)}

    def _first_block(self, layer: Loader, embedded: Traced, hidden: Traced) -> Traced:
        layers = self._layers
        normed = layers.normalize(layer, "hidden_norm", hidden)
        both = layers.normalize(layer, "input_layernorm", embedded).concat(normed)
        x = normed if self._config.flag("norm_before_residual", False) else hidden
        x = x + layers.self_attention(layer, both)
        normed = layers.normalize(layer, "post_attention_layernorm", x)
        return x + layers.feed_forward(layer, normed)

    def _depths(self, num_layers: int) -> list[int]:
        depths = sorted(self._config.indices(_LAYER_IDS))
        depths = depths or sorted([2, num_layers // 2, num_layers - 3])
        if not 0 <= depths[0] <= depths[-1] <= num_layers:
            raise self._config.error(
                f"{_LAYER_IDS}={depths}, and the model has {num_layers} layers"
            )
        return depths

    @property
    def _has_own_embedding(self) -> bool:
        """A head that did not train its embedding holds a copy of the target's, if any."""
        may_differ = self._config.flag("embed_requires_grad", True)
        is_as_wide = self._target_width == self._layers.spec.hidden_size
        return not is_as_wide or (may_differ and self._has("embed_tokens.weight"))

    def _has(self, name: str) -> bool:
        """It goes by the files also in an update, which may leave any tensor out."""
        return self._has_files and name in self._saved_names

    @cached_property
    def _saved_names(self) -> frozenset[str]:
        return frozenset(self._mapped_files())

    @cached_property
    def _saved_offsets(self) -> Tensor:
        return self._mapped_files()["d2t"].clone()

    def _mapped_files(self) -> dict[str, Tensor]:
        assert self.source
        return map_files(self.source.weight_files("auto"))


def _flat_config(source: ModelSource) -> ModelConfig:
    """The layers' fields and the head's own, side by side."""
    config = ModelConfig.load(source, {})
    if "speculators_model_type" in config.fields:
        config.require(speculators_model_type="eagle3")
        layers = config.nested("transformer_layer_config")
        own = {key: value for key, value in config.fields.items() if key != "model_type"}
        return layers.replace(**{"norm_before_residual": True} | own)
    if "eagle_config" in config.fields:
        config = config.replace(**config.nested("eagle_config").fields)
    return config
