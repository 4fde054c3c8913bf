"""A request's lists of tokens, in the forms that a step needs."""

import math
import operator
from collections.abc import Collection
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ferrule.backend.layout import Ints

from .bad_words import BadWords
from .grammar.matchers import Mask
from .request import Request


class TokenRules:
    """Each form is made on first use, once for all samples and prompts with these lists."""

    def __init__(self, request: Request, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self._lists = request.lists
        words = request.bad_words or None
        self.bad_words = BadWords.of(words) if isinstance(words, tuple) else words

    def are_those_of(self, request: Request) -> bool:
        return all(map(operator.is_, self._lists.values(), request.lists.values()))

    @cached_property
    def bias(self) -> tuple[Ints, NDArray[np.float32]]:
        """The finite entries of `logit_bias`: rising ids, and their values."""
        token_ids, values = self._all_biases
        kept = np.flatnonzero(values > -math.inf)
        kept = kept[token_ids[kept].argsort()]
        return token_ids[kept], values[kept]

    @cached_property
    def allowed(self) -> Mask:
        """The tokens that no list forbids outright."""
        token_ids, values = self._all_biases
        allowed = self._lists["allowed_token_ids"]
        is_allowed = np.full(self.vocab_size, allowed is None)
        is_allowed[indices(allowed or ())] = True
        is_allowed[token_ids[values == -math.inf]] = False
        if self.bad_words:
            is_allowed[self.bad_words.whole] = False
        return np.packbits(is_allowed, bitorder="little")

    @cached_property
    def stops(self) -> Mask:
        return self.mask_of(indices(self._lists["stop_token_ids"]))

    @cached_property
    def all_but_stops(self) -> Mask:
        return ~self.stops

    def mask_of(self, token_ids: Ints) -> Mask:
        is_listed = np.zeros(self.vocab_size, bool)
        is_listed[token_ids] = True
        return np.packbits(is_listed, bitorder="little")

    @cached_property
    def _all_biases(self) -> tuple[Ints, NDArray[np.float32]]:
        logit_bias = self._lists["logit_bias"]
        return indices(logit_bias), np.fromiter(logit_bias.values(), np.float32)


def indices(token_ids: Collection[int]) -> Ints:
    return np.fromiter(token_ids, np.int32, len(token_ids))
