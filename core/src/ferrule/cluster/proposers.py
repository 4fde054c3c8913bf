"""Starting an engine together with the proposer that `speculative_config` asks for."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ferrule.api.engine_args import draft_source
from ferrule.backend.setup import Placement
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.speculation.draft_model import DraftModel
from ferrule.scheduling.speculation.drafter import Drafter
from ferrule.scheduling.speculation.ngram import NgramLookup
from ferrule.scheduling.speculation.speculator import Speculation
from ferrule.scheduling.speculation.suffix import SuffixLookup
from ferrule.text.checks import InputError
from ferrule.weights.source import ModelSource
from ferrule.worker.protocol import WorkerConfig, WorkerInfo

from .loading import load_worker

# A draft model's sizes. Drafts pay only while few sequences run, and the target needs the memory.
_CACHE_TOKENS, _MAX_NUM_SEQS, _MAX_STEP_TOKENS = 32_768, 32, 1024


def start_speculating(
    config: Mapping[str, Any], target: WorkerConfig, start_target: Callable[[float], Engine]
) -> Engine:
    """`start_target` takes the part of `gpu_memory_utilization` that the target may use.

    A draft model loads first, as the target's cache takes all that it leaves.
    """
    max_tokens = config["num_speculative_tokens"]
    if config["method"] != "draft_model":
        with ExitStack() as undo:
            undo.callback((engine := start_target(1.0)).close)
            if engine.info.has_drafter:
                engine.speculate(Speculation(Drafter(engine.executor), max_tokens))
            elif config["method"] != "mtp":  # or the worker has said that the model has none
                engine.speculate(Speculation(_lookup(config, engine.info), max_tokens))
            undo.pop_all()
        return engine
    draft_config = _draft_config(draft_source(target.source, config), target)
    _check_tokenizers(draft_config.source, target.source)
    with ExitStack() as undo:
        draft = Engine(worker := load_worker(draft_config))
        undo.callback(draft.close)
        engine = start_target(worker.unused_share)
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


def _lookup(config: Mapping[str, Any], info: WorkerInfo) -> NgramLookup:
    if config["method"] == "ngram":
        return NgramLookup(info, config["prompt_lookup_min"], config["prompt_lookup_max"])
    return SuffixLookup(
        info,
        depth=config["suffix_decoding_max_tree_depth"],
        factor=config["suffix_decoding_max_spec_factor"],
        keeps_replies=config["suffix_decoding_max_cached_requests"] > 0,
        is_shared=config["suffix_decoding_share_replies"],
    )


def _check_tokenizers(draft: ModelSource, target: ModelSource) -> None:
    """Variants of one model rename a few reserved tokens, which costs no guess."""
    theirs, ours = _vocabulary(draft), _vocabulary(target)
    shared = theirs.keys() & ours.keys()
    differing = sorted(token_id for token_id in shared if theirs[token_id] != ours[token_id])
    if len(differing) > len(shared) // 100:
        first = differing[0]
        raise InputError(
            f"the draft model {draft.name!r} and {target.name!r} have different tokenizers: "
            f"{len(differing)} ids differ, and id {first} is {theirs[first]!r} in one and "
            f"{ours[first]!r} in the other; choose a draft model with the same tokenizer, or the "
            "method 'ngram'",
            "speculative_config",
        )


def _vocabulary(source: ModelSource) -> dict[int, str]:
    """Each id's token, read without transformers. It is empty if the model has no such list."""
    if source.gguf and "tokenizer.ggml.tokens" in source.gguf.metadata:
        return dict(enumerate(source.gguf.array("tokenizer.ggml.tokens", str)))
    if not (path := source.file("tokenizer.json")):
        return {}
    from tokenizers import Tokenizer

    return {i: token for token, i in Tokenizer.from_file(str(path)).get_vocab().items()}


def _draft_config(source: ModelSource, target: WorkerConfig) -> WorkerConfig:
    """Whole, and on the device of the target's first rank."""
    place = target.options.placement
    placement = Placement(
        device_index=place.device_index, num_local_workers=place.num_local_workers
    )
    fields = source.json("config.json") or {}
    if fields.keys() & {"draft_vocab_size", "speculators_model_type"}:
        raise InputError(
            f"{source.name!r} is a drafter's head and no whole model; if it is EAGLE-3's, add "
            '"method": "eagle3"',
            "speculative_config",
        )
    context = fields.get("max_position_embeddings")
    wanted = min(target.max_model_len or _CACHE_TOKENS, _CACHE_TOKENS)
    return WorkerConfig(
        source=source,
        device=target.device,
        options=replace(
            target.options,
            placement=placement,
            quantization=None,
            num_adapter_slots=0,
            routed_experts=False,
        ),
        dtype=target.dtype,
        language_model_only=True,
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
