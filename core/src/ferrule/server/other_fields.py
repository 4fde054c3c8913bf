"""The fields of a request that Ferrule does not read.

Clients send fields meant for other servers, so an unknown one is no error. But one that would have
changed the answer must not pass in silence: a feature of vLLM's, or a slip of the hand.
"""

import logging
from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any

from ferrule.api.options import only_neutral
from ferrule.text import checks
from ferrule.text.checks import InputError

logger = logging.getLogger(__name__)

_UNSUPPORTED = {
    "structural_tag": only_neutral("structural tags", {}, [], ""),
    "functions": only_neutral("the form of tool calls that `tools` replaced", []),
    "function_call": only_neutral("the form of tool calls that `tool_choice` replaced", "none"),
    "web_search_options": only_neutral("web search"),
    "modalities": only_neutral("output other than text", ["text"]),
    "audio": only_neutral("output other than text"),
    "mm_processor_kwargs": only_neutral("images outside a chat", {}),
    "media_io_kwargs": only_neutral("settings for reading media", {}),
    "suffix": only_neutral("filling in the middle", ""),
    "prompt_embeds": only_neutral("prompts given as embeddings"),
    "use_beam_search": only_neutral("beam search", False),
    "length_penalty": only_neutral("beam search", 1),
    "logits_processors": only_neutral("custom logits processors", []),
    "vllm_xargs": only_neutral("custom logits processors", {}),
    "logprob_token_ids": only_neutral("logprobs of chosen token ids", []),
    "repetition_detection": only_neutral("repetition detection"),
    "truncation_side": only_neutral("truncation that keeps the start", "left"),
    "kv_transfer_params": only_neutral("KV cache transfer", {}),
    "ec_transfer_params": only_neutral("encoder cache transfer", {}),
    "watermarking": only_neutral("watermarks", False),
    "return_prompt_text": only_neutral("the prompt's text in a reply", False),
    "return_weight_versions": only_neutral("versions of weights", False),
}
# They ask nothing of the answer.
_NO_EFFECT = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "session_id"),
    *("prompt_cache_key", "prediction", "guided_decoding_backend", "stream_interval"),
    *("return_token_offsets", "mm_payload", "return_mm_kwargs"),
}
# One edit from a field of ours, and no mistake.
_OF_OTHER_APIS = {
    *("top_a", "models"),  # OpenRouter
    "top_n",  # Cohere
    "speed",  # Anthropic
    "mode",  # text-generation-webui
}
_MAX_UNKNOWN = 100
"""So many of a request's unknown names are looked into, and so many are logged in all."""

_warned: set[str] = set()


def check_other_fields(given: Mapping[str, Any], known: Collection[str]) -> None:
    others = given.keys() - known - _NO_EFFECT
    if not others:
        return
    for name in sorted(others & _UNSUPPORTED.keys()):
        _UNSUPPORTED[name](name, given[name])
    absent = [name for name in (*known, *_UNSUPPORTED) if given.get(name) is None]
    unknown = (name for name in given if name in others and name not in _UNSUPPORTED)
    for name in islice(unknown, _MAX_UNKNOWN):
        is_suspect = given[name] is not None and name not in _OF_OTHER_APIS
        if is_suspect and (meant := [each for each in absent if _is_one_edit(name, each)]):
            raise InputError(
                f"the request has the unknown field {name!r}; did you mean "
                f"{' or '.join(map(repr, meant))}?",
                name,
            )
        if len(_warned) < _MAX_UNKNOWN and (shown := checks.show(name)) not in _warned:
            _warned.add(shown)
            hint = checks.did_you_mean(name, known)
            logger.warning("A request has the unknown field %s, which is ignored%s", shown, hint)


def _is_one_edit(a: str, b: str) -> bool:
    """Whether a character was added, dropped or changed, or two neighbours were swapped."""
    if abs(len(a) - len(b)) > 1 or set(a.lower()).isdisjoint(b):  # `k` is no slip for `n`
        return False
    while a and a[0] == b[:1]:
        a, b = a[1:], b[1:]
    return a[1:] in (b, b[1:]) or a == b[1:] or a == b[1::-1] + b[2:]
