"""Settling what the user left open, and refusing what the backend has not declared."""

import difflib
import logging
from dataclasses import replace
from typing import NamedTuple

import torch

from ferrule.backend import Backend, Options, Setup, StepLimits
from ferrule.models.config import ModelChoices
from ferrule.models.family import Family
from ferrule.models.partition import Partition

from .protocol import WorkerConfig
from .units import dtype_name

logger = logging.getLogger(__name__)

# Scoring a prompt takes a row of logits for each token, so a step has room for at least this
# many however few sequences may run.
_MIN_LOGIT_ROWS = 32
_FEATURE_NAMES = {"recurrent": "recurrent layers", "parallel": "parallel ranks or replicas"}


class Resolved(NamedTuple):
    setup: Setup
    max_model_len: int
    max_num_seqs: int


def model_choices(config: WorkerConfig) -> ModelChoices:
    return ModelChoices(
        source=config.source,
        trust_remote_code=config.trust_remote_code,
        model_impl=config.model_impl,
        disable_sliding_window=config.disable_sliding_window,
        language_model_only=config.language_model_only,
        load_format=config.load_format,
        drafting=config.drafting,
    )


def resolve(config: WorkerConfig, family: Family, device: str, backend: Backend) -> Resolved:
    check_option_names(config.options, device, backend)
    options = config.options
    if not family.can_be_captured:
        options = replace(options, enforce_eager=True)
    if options.expert_parallel and "expert_parallel" not in backend.features:
        logger.warning(
            "enable_expert_parallel has no effect on %s: each rank holds a slice of every expert "
            "instead, which gives the same answers",
            device,
        )
        options = replace(options, expert_parallel=False)
    cache_groups = Partition(family.outline, options.placement).caches.groups
    needs = {
        "images": family.takes_images,
        "parallel": options.placement.world_size > 1 or bool(options.placement.device_index),
        "deterministic": config.options.deterministic,
        "fp8_cache": config.options.fp8_cache,
        "lora": bool(options.num_adapter_slots),
        "host_cache": bool(config.host_cache_bytes),
        "processed_logprobs": options.processed_logprobs,
        "recurrent": bool(family.outline.states),
        **{feature: True for use in family.outline.attention for feature in use.spec.features},
    }
    for feature, is_needed in needs.items():
        if is_needed and feature not in backend.features:
            what = _FEATURE_NAMES.get(feature, feature)
            way_out = "use another device" + ", or language_model_only" * ("images" in feature)
            way_out += ", or model_impl='transformers'" * (feature == "latent_attention")
            raise ValueError(f"the {device} backend does not support {what}; {way_out}")
    format = options.quantization
    if format and not backend.weight_formats & {format, f"{format}_g32"}:
        raise ValueError(
            f"the {device} backend does not support {format.upper()} weights on this hardware; "
            "use another device, or leave quantization out"
        )

    dtype = _dtype(config, family, backend)
    if dtype not in backend.dtypes:
        names = ", ".join(map(dtype_name, backend.dtypes))
        raise ValueError(f"dtype={config.dtype!r} is not supported by {device}; use one of {names}")

    block_size = config.block_size or backend.block_sizes[0]
    if block_size not in backend.block_sizes:
        sizes = ", ".join(map(str, sorted(backend.block_sizes)))
        raise ValueError(
            f"block_size={block_size} is not supported by {device}; use one of {sizes}"
        )

    max_positions = min(family.max_positions, family.outline.max_positions or family.max_positions)
    max_model_len = config.max_model_len or max_positions
    if max_model_len > max_positions:
        way_out = "extend the model with hf_overrides"
        if config.disable_sliding_window:
            way_out = "leave out disable_sliding_window, which ends the context at the window"
        raise ValueError(
            f"max_model_len={max_model_len} exceeds the model's context of "
            f"{max_positions} tokens; lower it, or {way_out}"
        )

    max_num_tokens = config.max_num_batched_tokens or max(
        backend.max_num_batched_tokens,
        config.max_num_seqs or 0,
        0 if config.enable_chunked_prefill else max_model_len,
    )
    if not config.enable_chunked_prefill and max_num_tokens < max_model_len:
        raise ValueError(
            f"max_num_batched_tokens={max_num_tokens} is below max_model_len={max_model_len}, "
            "so long prompts need enable_chunked_prefill=True; turn it on, or raise the budget"
        )
    max_num_seqs = min(config.max_num_seqs or backend.max_num_seqs, max_num_tokens)
    max_num_tokens = min(max_num_tokens, max_num_seqs * max_model_len)

    vocab_size = family.spec.vocab_size
    setup = Setup(
        options=options,
        buffers=backend.buffers(),
        dtype=dtype,
        block_size=block_size,
        limits=StepLimits(
            max_num_tokens=max_num_tokens,
            max_num_seqs=min(max(max_num_seqs, _MIN_LOGIT_ROWS), max_num_tokens),
            max_seq_blocks=-(-max_model_len // block_size),
        ),
        vocab_size=vocab_size,
        max_logprobs=vocab_size
        if config.max_logprobs < 0
        else min(config.max_logprobs, vocab_size),
        cache_groups=cache_groups,
    )
    return Resolved(setup, max_model_len, max_num_seqs)


def check_option_names(options: Options, device: str, backend: Backend) -> None:
    for name in options.backend_options:
        if name not in backend.option_names:
            known = sorted(backend.option_names)
            close = difflib.get_close_matches(str(name), known, 1)
            hint = (
                f"did you mean {close[0]!r}?" if close else f"it has {', '.join(known) or 'none'}"
            )
            raise ValueError(
                f"backend_options: the {device} backend has no option {name!r}; {hint}"
            )


def _dtype(config: WorkerConfig, family: Family, backend: Backend) -> torch.dtype:
    safe = [dtype for dtype in backend.dtypes if family.fits_float16 or dtype != torch.float16]
    if not safe or (config.dtype == "float16" and not family.fits_float16):
        raise ValueError(
            f"the activations of {family.config.name!r} overflow float16; "
            "use dtype='bfloat16' or 'float32'"
        )
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    saved = family.config.get("dtype") or family.config.get("torch_dtype")
    narrow = [dtype for dtype in safe if dtype.itemsize == 2]
    return next((dtype for dtype in narrow if dtype_name(dtype) == saved), safe[0])
