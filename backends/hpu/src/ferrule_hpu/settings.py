"""What users can set: `name` in `backend_options`, or else `VLLM_NAME` in the environment."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

logger = logging.getLogger(__name__)

DIMENSIONS = ("prompt_bs", "prompt_query", "prompt_ctx", "decode_bs", "decode_block")

_RETIRED = {
    "VLLM_DECODE_SEQ_BUCKET_*": "decode buckets count the blocks of a whole step; "
    "use VLLM_DECODE_BLOCK_BUCKET_*",
    "VLLM_*_BUCKET_PAD_*": "buckets are linear or exponential",
    "VLLM_*_BUCKET_LIMIT": "exponential buckets double from MIN to MAX",
    "VLLM_BUCKETING_FROM_FILE": "buckets come from the VLLM_*_BUCKET_* ranges",
    "VLLM_ENABLE_BUCKETING": "every step is padded to a bucket",
    "VLLM_GRAPH_*_STRATEGY": "graphs are captured from the largest down, while they fit",
    "VLLM_FULL_WARMUP": "no step falls outside the warm-up list",
    "VLLM_CONTIGUOUS_PA": "blocks are gathered, so that sequences can share them",
    "VLLM_DEFRAG*": "blocks are gathered, and never moved",
    "VLLM_MERGED_PREFILL": "the prompts of a step are always packed together",
    "VLLM_PROMPT_USE_FLEX_ATTENTION": "prompts use FusedSDPA",
    "VLLM_HPU_FSDPA_SLICE_*": "max_num_batched_tokens bounds the size of FusedSDPA",
    "VLLM_CONFIG_HIDDEN_LAYERS": "each layer is a graph",
    "VLLM_T_COMPILE_*": "each layer is compiled by itself, for fixed shapes",
    "VLLM_HPU_LOG_STEP_*": "late compilations are counted, and fallbacks logged in warm-up",
    "VLLM_HANDLE_TOPK_DUPLICATES": "equal logits always stay or go together",
    "VLLM_DELAYED_SAMPLING": "sampling is part of the step",
    "VLLM_DEVELOPER_MODE": "no setting needs it",
    "VLLM_ENGINE_ITERATION_TIMEOUT_S": "on several cards, use distributed_timeout_seconds",
    "VLLM_USE_FAKE_HPU": "use --device cpu",
    "VLLM_ENABLE_EXPERIMENTAL_FLAGS": "no setting needs it",
    "VLLM_USE_V1": "there is one engine",
    "VLLM_*PROFIL*": "use profiler_config and start_profile",
    "VLLM_UNIFIED_ATTN": "prompts and decodes can always share a step",
    "VLLM_FUSED_BLOCK_SOFTMAX*": "the softmax of decodes is in plain ops",
    "VLLM_FUSEDSDPA_SLIDE_THLD": "a window is always part of the mask",
    "VLLM_ROW_PARALLEL_*": "a sum across cards is never cut into chunks",
    "QUANT_CONFIG": "matmuls are never in FP8; for FP8 weights, use quantization='fp8'",
    "VLLM_*_BUCKET_*": f"only {', '.join(DIMENSIONS).upper()} have a MIN, STEP and MAX",
}


class Range(NamedTuple):
    """None where the user has not said."""

    min: int | None = None
    step: int | None = None
    max: int | None = None


@dataclass(frozen=True, kw_only=True)
class Settings:
    ranges: Mapping[str, Range]
    bucketing_strategy: str | None = None
    """With none, the dimensions that have a range are linear and the others exponential."""
    graph_reserved_mem: float = 0.1
    graph_prompt_ratio: float = 0.3
    skip_warmup: bool = False
    prompt_use_fusedsdpa: bool = True
    fp32_softmax: bool = True
    dequantize: bool = False


class _Kind(NamedTuple):
    requirement: str
    parse: Callable[[str], Any]
    allows: Callable[[Any], bool] = lambda _: True


_TRUTHS = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True)
_TRUTHS |= dict.fromkeys(("0", "false", "f", "no", "n", "off"), False)
_FLAG = _Kind("true or false", _TRUTHS.__getitem__)
_COUNT = _Kind("an integer of at least 0", int, lambda count: count >= 0)
_SIZE = _Kind("an integer of at least 1", int, lambda size: size >= 1)

_KINDS = {
    **{f"{name}_bucket_{end}": _SIZE for name in DIMENSIONS for end in Range._fields},
    "prompt_ctx_bucket_min": _COUNT,
    "prompt_ctx_bucket_max": _COUNT,
    "bucketing_strategy": _Kind("exp or lin", str, ("exp", "lin", "pad").__contains__),
    "graph_reserved_mem": _Kind("at least 0 and below 1", float, lambda share: 0 <= share < 1),
    "graph_prompt_ratio": _Kind("from 0 to 1", float, lambda share: 0 <= share <= 1),
    "skip_warmup": _FLAG,
    "prompt_use_fusedsdpa": _FLAG,
    "fp32_softmax": _FLAG,
    "dequantize": _FLAG,
}
OPTION_NAMES = frozenset(_KINDS)


def _spellings(name: str) -> tuple[str, str]:
    variable = f"VLLM_{name.upper()}"
    return variable, variable.replace("PROMPT_QUERY", "PROMPT_SEQ")


def read_settings(options: Mapping[str, Any], environment: Mapping[str, str]) -> Settings:
    variables = {name: text for name, text in environment.items() if text}
    for variable in sorted(set(variables).difference(*map(_spellings, _KINDS))):
        if pattern := next((p for p in _RETIRED if fnmatchcase(variable, p)), None):
            logger.warning("%s has no effect: %s", variable, _RETIRED[pattern])

    values = {}
    for name, kind in _KINDS.items():
        if name in options:
            values[name] = _parse(f"backend_options: {name}", options[name], kind)
        elif given := next((each for each in _spellings(name) if each in variables), None):
            values[name] = _parse(given, variables[given], kind)

    old = "VLLM_EXPONENTIAL_BUCKETING"
    if old in variables and "bucketing_strategy" not in options:
        values["bucketing_strategy"] = "exp" if _parse(old, variables[old], _FLAG) else "lin"
    if values.get("bucketing_strategy") == "pad":
        logger.warning("The bucketing strategy pad has no effect: it is taken as exp")
        values["bucketing_strategy"] = "exp"
    return Settings(ranges={name: _pop_range(name, values) for name in DIMENSIONS}, **values)


def _parse(source: str, value: Any, kind: _Kind) -> Any:
    """JSON's numbers and booleans go the same way as the environment's text."""
    try:
        if kind.allows(parsed := kind.parse(str(value).strip().lower())):
            return parsed
    except (KeyError, ValueError):
        pass
    raise ValueError(f"{source} must be {kind.requirement}, not {value!r}")


def _pop_range(name: str, values: dict[str, Any]) -> Range:
    low, step, high = (values.pop(f"{name}_bucket_{end}", None) for end in Range._fields)
    if low is not None and high is not None and low > high:
        raise ValueError(
            f"{name}_bucket_min is {low}, above {name}_bucket_max of {high}; change one of them, "
            f"in backend_options or in VLLM_{name.upper()}_BUCKET_*"
        )
    return Range(low, step, high)
