"""vLLM's `model_config`: what scripts ask about the model that an engine has loaded."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from ferrule.api.engine_args import EngineArgs, model_name, model_source
from ferrule.models import config
from ferrule.models.hf.lock import TRANSFORMERS_LOCK
from ferrule.worker.protocol import WorkerInfo

from .model_defaults import ModelDefaults

if TYPE_CHECKING:
    import torch


class ModelConfig:
    """Changing it changes nothing in the engine. torch and transformers are imported on use."""

    def __init__(self, args: EngineArgs, info: WorkerInfo, defaults: ModelDefaults) -> None:
        self._args, self._info, self._defaults = args, info, defaults
        self.model, self.revision = args.model, args.revision
        self.served_model_name, self.tokenizer = model_name(args), args.tokenizer or args.model
        self.max_model_len, self.max_logprobs = info.max_model_len, args.max_logprobs
        self.seed, self.trust_remote_code = args.seed, args.trust_remote_code
        self.is_multimodal_model = info.takes_images

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        return getattr(torch, self._info.dtype)

    @cached_property
    def hf_config(self) -> Any:
        """transformers' config, with `hf_overrides`. A model's own config class is not run."""
        loaded = config.ModelConfig.load(model_source(self._args), self._args.hf_overrides or {})
        fields = dict.fromkeys(loaded.nulls) | loaded.fields
        with TRANSFORMERS_LOCK:
            from transformers import CONFIG_MAPPING, PreTrainedConfig

            is_known = (model_type := fields["model_type"]) in CONFIG_MAPPING
            return (CONFIG_MAPPING[model_type] if is_known else PreTrainedConfig).from_dict(fields)

    @property
    def hf_text_config(self) -> Any:
        return self.hf_config.get_text_config()

    def get_vocab_size(self) -> int:
        return self._info.vocab_size

    def get_hidden_size(self) -> int:
        return self.hf_text_config.hidden_size

    def get_diff_sampling_param(self) -> dict[str, Any]:
        """The arguments of `SamplingParams` that the model's generation config sets."""
        return dict(self._defaults.sampling)
