"""An encoder or a decoder, followed by what its `Recipe` says."""

import pkgutil
from typing import Any

import torch

from ferrule.backend import NormSpec, Weight
from ferrule.weights.checkpoint import Checkpoint, ShapesOnly, open_folder
from ferrule.weights.stored import Matrix

from ..config import ModelConfig
from ..family import Family
from ..loader import Loader
from ..plugin import installed_families
from ..recording import Recording
from ..traced import Traced
from ..zoo import FAMILIES, find_family
from .detect import CLASSIFIERS, ENCODERS, architecture
from .encoder import Encoder
from .loader import Ending, PoolingLoader
from .reading import class_name
from .recipe import Module, Recipe

_DENSE_ACTIVATIONS = {
    "Identity": None,
    "Tanh": "tanh",
    "GELU": "gelu",
    "ReLU": "relu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}


class Pooled(Family):
    """Its `forward` gives a row for each sequence or, with a token's task, for each token.

    Attributes:
        selects: "first" or "last" if that one token of a sequence is all that is pooled. Then the
            graph has no `Pool`, and the other tokens are dropped as early as can be.
    """

    def __init__(self, config: ModelConfig, recipe: Recipe) -> None:
        super().__init__(config)
        self.recipe, self.body = recipe, _find_body(config)
        body = self.body
        self.spec, self.max_positions = body.spec, body.max_positions
        self.fits_float16, self.leftovers = body.fits_float16, body.leftovers
        self.is_causal = not (isinstance(body, Encoder) or _is_bidirectional(config))
        if isinstance(body, Encoder):
            usual = body.classifier_mode if recipe.has_classifier else "mean"
        else:
            usual = "last" if self.is_causal or not recipe.embeds else "mean"
            self.leftovers += r"|(.*\.)?(lm_head|embed_out)\..*"
            if architecture(config.fields).endswith(tuple(CLASSIFIERS)):
                self.leftovers += r"|score\..*"
        self.modes = () if recipe.is_by_token else recipe.modes or (usual,)
        self.selects = self.modes[0] if self.modes in (("first",), ("last",)) else None

    def record(self, checkpoint: Checkpoint, dtype: torch.dtype) -> Recording:
        recording = Recording(self.config.name)
        load = PoolingLoader(recording, checkpoint, dtype, is_causal=self.is_causal)
        recording.logits = self.forward(load, Traced(recording, recording.input("token_ids"))).value
        if recording.inputs.keys() - {"token_ids", "positions", "batch"}:
            raise self.config.error("images or recurrent layers, which no pooling model may have")
        return recording

    def forward(self, load: Loader, token_ids: Traced) -> Traced:
        assert isinstance(load, PoolingLoader)
        x, recipe = self.body.forward(load, token_ids), self.recipe
        if not isinstance(self.body, Encoder):
            x = load.endings[-1].hidden
        if self.modes and not self.selects:
            first, *others = (load.pool(x, mode) for mode in self.modes)
            x = first.concat(*others) if others else first
        if recipe.score_token_ids:
            return load.matmul(x, self._score_row(load), role="exact")
        if recipe.has_classifier:
            return self._classify(load, x, len(recipe.labels))
        for module in recipe.modules if self.modes else ():
            x = self._apply(load, module, x)
        return x

    def _classify(self, load: PoolingLoader, x: Traced, num_labels: int) -> Traced:
        if not isinstance(self.body, Encoder):
            return load.linear(x, "score", num_labels, bias="score.bias" in load, role="exact")
        if architecture(self.config.fields).endswith("ForTokenClassification"):
            return self.body.classify_tokens(load, x, num_labels)
        return self.body.classify(load, x, num_labels)

    def _score_row(self, load: PoolingLoader) -> Matrix:
        """Two logits' difference is one row of weights, so the rest of the head is never read."""
        token_ids, config = self.recipe.score_token_ids, self.body.config
        if not load.endings or max(token_ids) >= self.spec.vocab_size:
            raise config.error(f"no logits for the tokens {list(token_ids)}, which give its score")
        config.require(final_logit_softcapping=None)
        head = _head(load, load.endings[-1])
        true, *false = (
            head.rows(range(i, i + 1)).stored.dequantized(torch.float32) for i in token_ids
        )
        return Matrix("score", head.width, Weight(true - false[0] if false else true))

    def _apply(self, load: PoolingLoader, module: Module, x: Traced) -> Traced:
        """Its weights are a checkpoint of their own."""
        source, checkpoint = self.config.choices.source, load.checkpoint
        if source and not isinstance(checkpoint, ShapesOnly):
            checkpoint = open_folder(source, module.path)
        own = Loader(load.recording, checkpoint, load.dtype, has_windows=True).at(module.path)
        if module.kind == "LayerNorm":
            return own.norm("norm", NormSpec(kind="layer", size=x.width, eps=1e-5))(x)
        config = ModelConfig(f"{self.config.name}/{module.path}", module.config)
        size, named = (
            config.size("out_features"),
            config.get("activation_function", "torch.nn.Tanh"),
        )
        config = config.replace(activation_function=class_name(named))
        y = own.linear(x, "linear", size, bias=config.flag("bias", True), role="exact")
        if activation := config.choice("activation_function", _DENSE_ACTIVATIONS):
            y = y.soft_cap(1) if activation == "tanh" else y.activate(activation)
        if not config.flag("use_residual", False):
            return y
        return y + (x if size == x.width else own.linear(x, "residual", size, role="exact"))


def _head(load: PoolingLoader, ending: Ending) -> Matrix:
    table = ending.embedding
    if f"{ending.name}.bias" in load:
        raise ValueError(f"{ending.name} has a bias, so its tokens' logits cannot be the score")
    if ending.is_tied and f"{ending.name}.weight" not in load:
        return table
    return load.matrix(ending.name, table.num_rows, ending.hidden.width)


def _is_bidirectional(config: ModelConfig) -> bool:
    return _is_embedding_gemma(config) or not config.flag("is_causal", True)


def _is_embedding_gemma(config: ModelConfig) -> bool:
    is_gemma = config.get("model_type") == "gemma3_text"
    return is_gemma and config.flag("use_bidirectional_attention", False)


def _as_causal(config: ModelConfig) -> ModelConfig:
    """What a decoder's family takes, with a window that is the reach to either side."""
    if _is_embedding_gemma(config):  # half of the window lies on each side
        window = config.size("sliding_window", 4096) // 2 + 1
        config = config.replace(use_bidirectional_attention=False, sliding_window=window)
    if not config.flag("is_causal", True) and "sliding_window" in config.fields:
        config = config.replace(sliding_window=config.size("sliding_window") + 1)
    return config.replace(is_causal=True)


def _find_body(config: ModelConfig) -> Family:
    model_type: Any = config.get("model_type")
    if config.choices.model_impl == "transformers":
        raise ValueError("model_impl='transformers' runs only text generators; leave it out")
    if "AutoModel" in config.get("auto_map", ()):
        raise config.error(
            "code of its own (auto_map), which Ferrule does not run for a pooling model, and which "
            f"may differ from {model_type}'s; if it does not, pass "
            "hf_overrides={'auto_map': None}, with 'is_causal': False if all it does is to let a "
            "decoder's tokens see later ones"
        )
    if isinstance(model_type, str) and model_type in ENCODERS:
        return pkgutil.resolve_name(f"ferrule.models.families.{ENCODERS[model_type]}")(config)
    if isinstance(model_type, str) and model_type not in {*FAMILIES, *installed_families()}:
        raise config.error(
            f"model_type={model_type!r}, but Ferrule runs as pooling models only "
            f"{', '.join(sorted({*ENCODERS, *FAMILIES}))}"
        )
    return find_family(_as_causal(config))
