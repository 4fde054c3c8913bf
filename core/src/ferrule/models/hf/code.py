"""Finding a model's classes, in transformers or in the model's own files, and making instances."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.utils import WeakFileLock
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import dynamic_module_utils

from ferrule.weights.checkpoint import Checkpoint

from ..config import ModelConfig
from .refusal import Unfit

PreTrained = Any
"""A `transformers.PreTrainedModel`."""

# These are the definitions that every other implementation is tested against.
_PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}


class ModelCode:
    """As in transformers, the model's own code comes first if it is trusted, else never."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        model_type = config.get("model_type")
        config_class = self._own_class("AutoConfig")
        if not config_class and model_type in transformers.CONFIG_MAPPING:
            config_class = transformers.CONFIG_MAPPING[model_type]
        if not config_class:
            raise self._missing("AutoConfig", "does not know that model_type")
        fields = copy.deepcopy(config.fields) | dict.fromkeys(config.nulls)
        self.settings = config_class.from_dict(fields)
        """The config, as transformers reads it."""
        if self.settings.is_encoder_decoder:
            raise Unfit("it is an encoder-decoder model, and Ferrule runs only decoders")

        model_class = self._own_class("AutoModelForCausalLM")
        self.is_remote = bool(model_class)
        self._class = (  # a wrapper comes first, as it knows all of its checkpoint's tensors
            model_class
            or transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(config_class, None)
            or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(config_class, None)
        )
        if not self._class:
            raise self._missing("AutoModelForCausalLM", "has no causal language model for it")
        if self._class.config_class is type(text := self.settings.get_text_config()):
            self.settings = text

    def skeleton(self, dtype: torch.dtype) -> PreTrained:
        """Its parameters have no data. Its buffers, which no checkpoint need hold, are real."""
        with register_module_parameter_registration_hook(_without_data), _quiet():
            model = self._class._from_config(copy.deepcopy(self.settings), dtype=dtype, **_PLAIN)
        return model.eval().requires_grad_(False)

    def random(self, dtype: torch.dtype, checkpoint: Checkpoint) -> PreTrained:
        model = self.skeleton(dtype)
        for name, parameter in list(model.named_parameters()):
            fill(parameter, checkpoint.take(name, *parameter.shape).to(dtype))
        return model

    def pretrained(self, dtype: torch.dtype) -> PreTrained:
        """On the host. transformers only warns of a tensor that is missing or left over."""
        choices = self._config.choices
        assert choices.source
        first, *_ = choices.source.weight_files(choices.load_format)
        with _quiet():
            model, report = self._class.from_pretrained(
                (choices.source.file("config.json") or first).parent,
                config=copy.deepcopy(self.settings),
                dtype=dtype,
                use_safetensors=first.suffix == ".safetensors",
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **_PLAIN,
            )
        for problem, names in (
            ("lacks", report["missing_keys"]),
            ("has another shape for", [name for name, *_ in report["mismatched_keys"]]),
            ("holds, to no purpose,", report["unexpected_keys"]),
        ):
            if names:
                raise mismatch(problem, names)
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()  # or it would follow the file, which may change
        if self.is_remote:
            _restore_buffers(model, self.skeleton(dtype))
        return model.eval().requires_grad_(False)

    def _own_class(self, role: str) -> Any:
        choices, reference = self._config.choices, self._config.get("auto_map", {}).get(role)
        if not (reference and choices.trust_remote_code and (source := choices.source)):
            return None
        folder, cache = Path(source.name).expanduser(), Path(dynamic_module_utils.HF_MODULES_CACHE)
        cache.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(cache / "ferrule.lock"):  # or a rank may import a half-copied file
            return dynamic_module_utils.get_class_from_dynamic_module(
                reference,
                str(folder) if folder.is_dir() else source.name,
                revision=source.revision,
                cache_dir=source.download_dir,
                token=source.token,
            )

    def _missing(self, role: str, lack: str) -> Unfit:
        if reference := self._config.get("auto_map", {}).get(role):
            return Unfit(
                f"it needs {reference}, code that comes with the model; read that code, and pass "
                "trust_remote_code=True (--trust-remote-code) to run it"
            )
        return Unfit(
            f"transformers {transformers.__version__} {lack}; check config.json, or upgrade "
            "transformers"
        )


def mismatch(problem: str, names: Collection[str]) -> Unfit:
    listed = ", ".join(sorted(names)[:3]) + ", ..." * (len(names) > 3)
    return Unfit(
        f"its checkpoint {problem} {listed}; check that its config.json and its weights belong "
        "together"
    )


def fill(parameter: nn.Parameter, data: Tensor) -> None:
    """In place, so that tied parameters stay tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(data, requires_grad=False))


def _without_data(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)


def _restore_buffers(model: PreTrained, skeleton: PreTrained) -> None:
    """transformers leaves uninitialised any buffer that only the model's constructor computes."""
    computed = dict(skeleton.named_non_persistent_buffers())
    for name, buffer in model.named_non_persistent_buffers():
        buffer.data = computed[name].to(buffer.dtype)


@contextmanager
def _quiet() -> Iterator[None]:
    logs = transformers.logging
    level, has_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(level)
        if has_bars:
            logs.enable_progress_bar()
