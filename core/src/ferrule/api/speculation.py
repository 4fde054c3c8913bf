"""The check of `speculative_config`, which has vLLM's keys."""

from typing import Any

from ferrule.text import checks

from .options import not_needed, refused, warn

_LOOKUP_KEYS = ("prompt_lookup_min", "prompt_lookup_max")
_MODEL_KEYS = ("model", "revision")
_SUFFIX_DEFAULTS = {
    "suffix_decoding_max_tree_depth": 24,
    "suffix_decoding_max_spec_factor": 1.0,
    "suffix_decoding_max_cached_requests": 10_000,
    "suffix_decoding_share_replies": False,
}
_OWN_KEYS = {
    "ngram": _LOOKUP_KEYS,
    "draft_model": _MODEL_KEYS,
    "suffix": (*_SUFFIX_DEFAULTS,),
    "mtp": (),
    "eagle3": _MODEL_KEYS,
    "none": (),
}
NO_DRAFTS = {"method": "none"}
DRAFTERS = ("mtp", "eagle3")
"""The methods that run in the workers."""
_COMMON_KEYS = ("method", "num_speculative_tokens")
_KEYS = (*_COMMON_KEYS, *dict.fromkeys(key for keys in _OWN_KEYS.values() for key in keys))
_NGRAM_MODELS = ("ngram", "[ngram]")  # how vLLM also lets the method be named
_OTHER_METHODS = ("eagle", "dflash", "dfly", "dspark", "medusa", "mlp_speculator")
"""They can be left out, as no drafter changes an answer."""
_TUNING = not_needed(
    "Ferrule runs a draft model in its own way, which changes no answer",
    """draft_tensor_parallel_size enforce_eager attention_backend moe_backend quantization
    kv_cache_dtype max_model_len draft_sample_method use_local_argmax_reduction
    disable_padded_drafter_batch code_revision draft_load_config""",
) | not_needed(
    "Ferrule chooses drafts by what is accepted and by the load",
    "suffix_decoding_min_token_prob num_speculative_tokens_per_batch_size disable_by_batch_size",
)
_LACKING = (
    refused("drafts that change answers", "rejection_sample_method", "standard", "block")
    | refused("drafters that guess several tokens at once", "parallel_drafting", False)
    | refused("draft models with another vocabulary", "use_heterogeneous_vocab", False)
)
_MTP_MODEL = not_needed("the MTP layer is read from the model's own checkpoint", "model")["model"]
_DEFAULT_LOOKUP, _MAX_LOOKUP, _MAX_TOKENS, _DRAFTER_TOKENS = 5, 64, 64, 3


def check_speculative_config(name: str, value: Any) -> dict[str, Any] | None:
    """With the method and all of its keys filled in. None stands for the default drafts."""
    given = {
        str(key).replace("-", "_"): each
        for key, each in checks.mapping(name, value).items()
        if each is not None
    }
    if (named := given.get("method")) in _OTHER_METHODS:
        warn(
            f"{name} has no effect: Ferrule has no {named!r} drafter, so it generates with no "
            "drafts. The answers are the same. Its methods are " + ", ".join(map(repr, _OWN_KEYS))
        )
        return dict(NO_DRAFTS)
    for key in sorted(given.keys() & _LACKING):
        _LACKING[key](f"{name}[{key!r}]", given.pop(key))
    if not given:
        return None
    if named == "ngram_gpu":
        given["method"] = "ngram"
    elif str(named).endswith("mtp"):  # as "qwen3_next_mtp": the model's family tells the kind
        given["method"] = "mtp"
        if "model" in given:
            _MTP_MODEL(f"{name}['model']", given.pop("model"))
    for key in sorted(given.keys() & _TUNING):
        _TUNING[key](f"{name}[{key!r}]", given.pop(key))
    model = checks.path(f"{name}['model']", given["model"]) if "model" in given else None
    if model in _NGRAM_MODELS:
        model, given = None, {"method": "ngram"} | given
        del given["model"]
    implied = model and ("eagle3" if "eagle3" in model.lower() else "draft_model")  # as in vLLM
    named = given.get("method", implied)
    method = checks.choice(f"{name}['method']", named, tuple(_OWN_KEYS))
    for key in given:
        if key not in _KEYS:
            hint = checks.did_you_mean(key, _KEYS) or f"; the keys are {', '.join(_KEYS)}"
            raise checks.InputError(f"{name} does not take the key {checks.show(key)}{hint}", name)
        if key not in (*_COMMON_KEYS, *_OWN_KEYS[method]):
            raise checks.InputError(
                f"{name}[{key!r}] has no use with {method!r}; leave it out", name
            )

    if method == "none":
        return dict(NO_DRAFTS)
    key = "num_speculative_tokens"
    if method == "suffix":
        given = _suffix_settings(name, given)
        given.setdefault(key, given["suffix_decoding_max_tree_depth"])
    elif method in DRAFTERS:
        given.setdefault(key, _DRAFTER_TOKENS)
    count = checks.integer(f"{name}[{key!r}]", given.get(key), 1, _MAX_TOKENS)
    config = {"method": method, key: count}
    if method == "ngram":
        return config | _lookup_sizes(name, given)
    if method == "suffix":
        return given | config
    if method == "mtp":
        return config
    if not model:
        raise checks.invalid(f"{name}['model']", given.get("model"), "the draft model")
    if "revision" in given:
        config["revision"] = checks.text(f"{name}['revision']", given["revision"])
    return config | {"model": model}


def _lookup_sizes(name: str, given: dict[str, Any]) -> dict[str, int]:
    """As in vLLM, one that is left out equals the other."""
    sizes = [
        checks.integer(f"{name}[{key!r}]", given[key], 1, _MAX_LOOKUP)
        for key in _LOOKUP_KEYS
        if key in given
    ] or [_DEFAULT_LOOKUP]
    shortest, longest = sizes[0], sizes[-1]
    if shortest > longest:
        limit = f"at most prompt_lookup_max={longest}"
        raise checks.invalid(f"{name}['prompt_lookup_min']", shortest, limit)
    return {"prompt_lookup_min": shortest, "prompt_lookup_max": longest}


def _suffix_settings(name: str, given: dict[str, Any]) -> dict[str, Any]:
    settings = _SUFFIX_DEFAULTS | given
    depth, factor, cached, shared = ((f"{name}[{k!r}]", settings[k]) for k in _SUFFIX_DEFAULTS)
    checked = (
        checks.integer(*depth, 1, _MAX_LOOKUP),
        checks.number(*factor, 0, _MAX_TOKENS),
        checks.integer(*cached, 0),
        checks.flag(*shared),
    )
    return settings | dict(zip(_SUFFIX_DEFAULTS, checked, strict=True))
