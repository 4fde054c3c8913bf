"""Starting an engine together with the proposer that `speculative_config` asks for."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ferrule.backend.setup import Placement
from ferrule.cluster.loading import load_worker
from ferrule.engine.engine import Engine
from ferrule.engine.speculation.draft_model import DraftModel
from ferrule.engine.speculation.ngram import NgramLookup
from ferrule.engine.speculation.speculator import Speculation
from ferrule.text.checks import InputError
from ferrule.worker.protocol import WorkerConfig

# A draft model's sizes. Drafts pay only while few sequences run, and the target needs the memory.
_CACHE_TOKENS, _MAX_NUM_SEQS, _MAX_STEP_TOKENS = 32_768, 32, 1024


def start_speculating(
    config: Mapping[str, Any], target: WorkerConfig, start_target: Callable[[], Engine]
) -> Engine:
    """A draft model loads first, as the target's cache takes all the memory that is left."""
    max_tokens = config["num_speculative_tokens"]
    if config["method"] == "ngram":
        engine = start_target()
        lookup = NgramLookup(engine.info, config["prompt_lookup_min"], config["prompt_lookup_max"])
        engine.speculate(Speculation(lookup, max_tokens))
        return engine
    with ExitStack() as undo:
        draft = Engine(load_worker(_draft_config(config["model"], target)))
        undo.callback(draft.close)
        engine = start_target()
        undo.callback(engine.close)
        if draft.info.vocab_size != engine.info.vocab_size:
            raise InputError(
                f"the draft model {config['model']!r} has a vocabulary of {draft.info.vocab_size} "
                f"tokens and {target.source.name!r} one of {engine.info.vocab_size}; choose a "
                "draft model with the same vocabulary, or the method 'ngram'",
                "speculative_config",
            )
        engine.speculate(Speculation(DraftModel(draft), max_tokens))
        undo.pop_all()
    return engine


def _draft_config(model: str, target: WorkerConfig) -> WorkerConfig:
    """Whole, and on the device of the target's first rank."""
    source, place = replace(target.source, name=model, revision=None), target.options.placement
    placement = Placement(
        device_index=place.device_index, num_local_workers=place.num_local_workers
    )
    context = (source.json("config.json") or {}).get("max_position_embeddings")
    wanted = min(target.max_model_len or _CACHE_TOKENS, _CACHE_TOKENS)
    return WorkerConfig(
        source=source,
        device=target.device,
        options=replace(
            target.options, placement=placement, quantization=None, num_adapter_slots=0
        ),
        dtype=target.dtype,
        load_format="dummy" if target.load_format == "dummy" else "auto",
        max_model_len=min(context, wanted) if isinstance(context, int) else None,
        max_num_seqs=min(target.max_num_seqs or _MAX_NUM_SEQS, _MAX_NUM_SEQS),
        max_num_batched_tokens=min(
            target.max_num_batched_tokens or _MAX_STEP_TOKENS, _MAX_STEP_TOKENS
        ),
        max_logprobs=target.max_logprobs,
        max_cache_tokens=_CACHE_TOKENS,
        show_progress=target.show_progress,
        trust_remote_code=target.trust_remote_code,
    )
