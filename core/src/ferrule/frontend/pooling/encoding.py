"""From a part to the tokens that the engine takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.models.pooling.recipe import Recipe
from ferrule.text import checks
from ferrule.text.batches import Tokens, shorten, tokenize
from ferrule.text.checks import ContextLengthError, InputError
from ferrule.text.prompts import require
from ferrule.text.tokenizer import Tokenizer
from ferrule.worker.texts import Texts, starts_of

from .parts import Part


def encode(part: Part, recipe: Recipe, tokenizer: Tokenizer | None, max_len: int) -> Texts:
    """Raises `InputError` for a text that cannot run."""
    num_skipped = 0
    if isinstance(part.items[0], np.ndarray):
        limit, keeps_end = part.how.limit, part.how.keeps_end
        cut = slice(-limit, None) if limit and keeps_end else slice(limit)
        tokens = Tokens.join([ids[cut].tolist() for ids in part.items])
    else:
        tokenizer = require(tokenizer, "a text")
        tokens = tokenize(tokenizer, _prepared(part, recipe, tokenizer), part.prompt, part.how)
        if part.prompt and not recipe.includes_prompt and part.how.template is None:
            own = tokenize(tokenizer, [part.prompt], "", part.how).token_ids.tolist()
            num_skipped = len(own) - bool(own and own[-1] in tokenizer.special_ids)
    _check_lens(part, tokens.lens, max_len)
    skipped = np.full(len(part.items), num_skipped, np.int32)
    return Texts(tokens.token_ids, tokens.type_ids, starts_of(tokens.lens), skipped)


def _prepared(part: Part, recipe: Recipe, tokenizer: Tokenizer) -> Sequence[Any]:
    """The texts, checked, and as the model's own code would hand them to the tokenizer."""
    are_pairs = isinstance(part.items[0], tuple)
    sides: list[Sequence[str]] = [*zip(*part.items, strict=True)] if are_pairs else [part.items]
    for side in sides:
        if not all(map(str.isascii, side)):
            for index, text in enumerate(side):
                checks.text(part.name_of(index), text, may_be_empty=True)
    for index, limit in enumerate(part.max_tokens):
        if limit:
            sides[index] = shorten(tokenizer, sides[index], limit, part.how.keeps_end)
    if are_pairs and recipe.score_token_ids and part.how.template is None:
        return list(map(str.__add__, *sides))  # a language model has no mark between the two
    return list(zip(*sides, strict=True)) if are_pairs else sides[0]


def _check_lens(part: Part, lens: NDArray[np.integer], limit: int) -> None:
    if lens.max() > limit:
        index = int((lens > limit).argmax())
        with_query = " with its query" * isinstance(part.items[index], tuple)
        raise ContextLengthError(
            f"{part.describe(index)} has {lens[index]} tokens{with_query}, and the maximum "
            f"context length is {limit} tokens; split or shorten it, or have it cut with "
            f"{part.way_to_cut}",
            part.name,
            int(lens[index]),
            limit,
        )
    if not lens.all():
        raise InputError(
            f"{part.describe(int(lens.argmin()))} has no tokens, and this model's tokenizer "
            "adds none; leave it out",
            part.name,
        )
