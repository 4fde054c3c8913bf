"""The check of `speculative_config`, which has vLLM's keys."""

from typing import Any

from ferrule.text import checks

from .options import not_needed, only_neutral, warn

_LOOKUP_KEYS = ("prompt_lookup_min", "prompt_lookup_max")
_KEYS = ("method", "model", "num_speculative_tokens", *_LOOKUP_KEYS)
_NGRAM_MODELS = ("ngram", "[ngram]")  # how vLLM also lets the method be named
# Drafters that Ferrule lacks, beside those named "..._mtp". No drafter changes an answer.
_OTHER_METHODS = ("mtp", "eagle", "eagle3", "dflash", "dfly", "dspark", "suffix")
_TUNING = not_needed(
    "Ferrule runs a draft model in its own way, which changes no answer",
    """draft_tensor_parallel_size enforce_eager attention_backend moe_backend quantization
    kv_cache_dtype max_model_len draft_sample_method use_local_argmax_reduction""",
)
_DEFAULT_LOOKUP, _MAX_LOOKUP, _MAX_TOKENS = 5, 64, 64


def check_speculative_config(name: str, value: Any) -> dict[str, Any] | None:
    """With the method and all of its keys filled in. None stands for no drafts."""
    given = {
        str(key).replace("-", "_"): each
        for key, each in checks.mapping(name, value).items()
        if each is not None
    }
    only_neutral("drafts that change answers", "standard", "block")(
        f"{name}['rejection_sample_method']", given.pop("rejection_sample_method", None)
    )
    if not given:
        return None
    if (named := given.get("method")) in _OTHER_METHODS or str(named).endswith("_mtp"):
        warn(
            f"{name} has no effect: Ferrule has no {named!r} drafter, so it generates with no "
            "drafts. The answers are the same. Its methods are 'ngram' and 'draft_model'"
        )
        return None
    if named == "ngram_gpu":
        given["method"] = "ngram"
    for key in sorted(given.keys() & _TUNING):
        _TUNING[key](f"{name}[{key!r}]", given.pop(key))
    model = checks.path(f"{name}['model']", given["model"]) if "model" in given else None
    if model in _NGRAM_MODELS:
        model, given = None, {"method": "ngram"} | given
    named = given.get("method", "draft_model" if model else None)
    method = checks.choice(f"{name}['method']", named, ("ngram", "draft_model"))
    for key in given:
        if key not in _KEYS:
            hint = checks.did_you_mean(key, _KEYS) or f"; the keys are {', '.join(_KEYS)}"
            raise checks.InputError(f"{name} does not take the key {checks.show(key)}{hint}", name)

    key = "num_speculative_tokens"
    count = checks.integer(f"{name}[{key!r}]", given.get(key), 1, _MAX_TOKENS)
    config = {"method": method, key: count}
    if method == "ngram":
        if model:
            raise _misplaced(name, "model", method)
        return config | _lookup_sizes(name, given)
    for key in _LOOKUP_KEYS:
        if key in given:
            raise _misplaced(name, key, method)
    if not model:
        raise checks.invalid(f"{name}['model']", given.get("model"), "the draft model")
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


def _misplaced(name: str, key: str, method: str) -> checks.InputError:
    return checks.InputError(f"{name}[{key!r}] has no use with {method!r}; leave it out", name)
