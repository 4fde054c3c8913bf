"""From a config to its family. Only that family's module is imported."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING

from ferrule.weights.source import ModelSource

from .config import Drafting, ModelChoices, ModelConfig
from .plugin import installed_families

if TYPE_CHECKING:
    from .drafter import Drafter
    from .family import Family

FAMILIES = {
    "cohere2": "cohere:Cohere2",
    "deepseek_v3": "deepseek:DeepSeek",
    "gemma2": "gemma:Gemma",
    "gemma3": "gemma:Gemma",
    "gemma3_text": "gemma:Gemma",
    "gemma4": "gemma4:Gemma4",
    "gemma4_text": "gemma4:Gemma4",
    "gemma4_unified": "gemma4:Gemma4",
    "gemma4_unified_text": "gemma4:Gemma4",
    "glm4_moe": "glm:GLM4MoE",
    "glm4_moe_lite": "deepseek:DeepSeek",
    "gpt2": "gpt2:GPT2",
    "gpt_neox": "gpt_neox:GPTNeoX",
    "gpt_oss": "gpt_oss:GptOss",
    "granitemoehybrid": "granite:GraniteHybrid",
    "idefics3": "idefics3:Idefics3",
    "lfm2": "lfm2:LFM2",
    "lfm2_moe": "lfm2:LFM2",
    "llama": "llama:Llama",
    "llama4": "llama4:Llama4",
    "llama4_text": "llama4:Llama4",
    "ministral3": "mistral:Mistral",
    "mistral": "mistral:Mistral",
    "mistral3": "mistral:Mistral",
    "mixtral": "mixtral:Mixtral",
    "nemotron_h": "nemotron:NemotronH",
    "opt": "opt:OPT",
    "phi3": "phi3:Phi3",
    "phi3_v": "phi3:Phi3",
    "phimoe": "mixtral:Mixtral",
    "qwen2": "qwen:Qwen2",
    "qwen3": "qwen:Qwen3",
    "qwen3_5": "qwen_next:QwenNext",
    "qwen3_5_moe": "qwen_next:QwenNext",
    "qwen3_5_moe_text": "qwen_next:QwenNext",
    "qwen3_5_text": "qwen_next:QwenNext",
    "qwen3_moe": "qwen:Qwen3MoE",
    "qwen3_next": "qwen_next:QwenNext",
    "qwen3_vl": "qwen_vl:Qwen3VL",
    "qwen3_vl_moe": "qwen_vl:Qwen3VL",
}
_TRANSFORMERS = f"{__package__}.hf.family:Transformers"


def find_family(config: ModelConfig) -> Family:
    name = _locate(config)
    family = _import(name)(config)
    if not name.startswith(f"{__package__}."):
        from .validate import validate_family  # imports torch

        validate_family(family)
    family.drafter = _find_drafter(family, config.choices)
    return family


def _find_drafter(family: Family, choices: ModelChoices) -> Drafter | None:
    match choices.drafting:
        case Drafting(drafter="eagle3", source=ModelSource() as source):
            from .families.eagle3 import Eagle3

            return Eagle3(source, choices.load_format)
        case Drafting(drafter="mtp") if not (choices.source and choices.source.gguf):
            return family.build_mtp()
    return None


def _locate(config: ModelConfig) -> str:
    model_type, model_impl = config.get("model_type"), config.choices.model_impl
    if not isinstance(model_type, str):
        raise config.error(f"model_type={model_type!r}, which must name a family, such as 'llama'")
    if model_impl == "transformers":
        return _TRANSFORMERS
    if model_type == "mistral3":  # it may wrap any text model
        text_type = config.nested("text_config").get("model_type", "mistral")
        if text_type not in ("mistral", "ministral3"):
            model_type = f"mistral3 around {text_type}"
    if model_type in FAMILIES:
        return f"{__package__}.families.{FAMILIES[model_type]}"
    installed = installed_families()
    if model_type in installed:
        first, *others = sorted(installed[model_type])
        if others:
            raise config.error(
                f"model_type={model_type!r}, which both {first} and {others[0]} claim; "
                "uninstall one of their packages"
            )
        return first
    if model_impl == "ferrule":
        raise config.error(
            f"model_type={model_type!r}, but model_impl='ferrule' supports only "
            f"{', '.join(sorted({*FAMILIES, *installed}))}; pass model_impl='auto' to run it "
            "through transformers"
        )
    return _TRANSFORMERS


def _import(name: str) -> type[Family]:
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise RuntimeError(
            f"the family {name} failed to load ({type(error).__name__}: {error}); "
            "repair or upgrade the package that has it"
        ) from error
