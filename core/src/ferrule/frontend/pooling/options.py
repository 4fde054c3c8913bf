"""Checking what a call asks for, against what the model has."""

from ferrule.api.pooling_params import PoolingParams
from ferrule.models.pooling.recipe import Recipe
from ferrule.text import checks
from ferrule.text.batches import Tokenization
from ferrule.text.checks import InputError

_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_TOKENIZATION_KEYS = (
    *("truncate_prompt_tokens", "truncation_side", "add_special_tokens"),
    *("truncation", "max_length", "max_tokens_per_query", "max_tokens_per_doc"),
)


def check_params(recipe: Recipe, given: object) -> PoolingParams:
    if given is not None and not isinstance(given, PoolingParams):
        raise checks.invalid("pooling_params", given, "a PoolingParams")
    params = given.clone() if given else PoolingParams()
    if params.dimensions and not recipe.embeds:
        raise InputError("dimensions is for embeddings, not scores; leave it out", "dimensions")
    if params.dimensions and params.dimensions != recipe.width:
        checks.integer("dimensions", params.dimensions, 1, recipe.width)
        if (allowed := recipe.allowed_dimensions) and params.dimensions not in allowed:
            raise checks.invalid("dimensions", params.dimensions, f"one of {list(allowed)}")
    return params


def find_prompt(recipe: Recipe, name: str | None, role: str = "") -> str:
    """That of the name or, with none, that of the text's role or else the model's default.

    Every model takes the names "query" and "document", even if it has no such prompt.
    """
    if name is not None:
        checks.choice("prompt_name", name, [*_PROMPT_NAMES | recipe.prompts])
    aliases = _PROMPT_NAMES.get(name or role, (name or role,))
    prompt = next(filter(None, map(recipe.prompts.get, aliases)), "")
    return prompt if name else prompt or recipe.default_prompt


def check_tokenization(recipe: Recipe, given: object, max_len: int) -> Tokenization:
    """`given` is `tokenization_kwargs`, in vLLM's words or in transformers'."""
    listed = {} if given is None else checks.mapping("tokenization_kwargs", given)
    options = {key: value for key, value in listed.items() if value is not None}
    for key in options:
        checks.choice("a key of tokenization_kwargs", key, _TOKENIZATION_KEYS)
    limit = options.get("truncate_prompt_tokens")
    if limit is None and checks.flag("truncation", options.get("truncation", False)):
        limit = options.get("max_length", -1)
    elif "max_length" in options:
        raise InputError("max_length needs truncation=True", "tokenization_kwargs")
    elif limit is None and options.get("max_tokens_per_doc"):
        limit = -1
    if limit is not None:
        is_most = checks.integer("truncate_prompt_tokens", limit) == -1
        limit = max_len if is_most else checks.integer("truncate_prompt_tokens", limit, 1, max_len)
    side = options.get("truncation_side", recipe.truncation_side)
    adds_special_tokens = options.get("add_special_tokens", True)
    return Tokenization(
        limit=limit,
        keeps_end=checks.choice("truncation_side", side, ("right", "left")) == "left",
        add_special_tokens=checks.flag("add_special_tokens", adds_special_tokens),
    )
