"""`SamplingParams` checked against a model, once for all the prompts that share them."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ferrule.api.sampling_params import RequestOutputKind, SamplingParams
from ferrule.scheduling.bad_words import BadWords
from ferrule.scheduling.grammar.grammar import Grammar
from ferrule.text import checks
from ferrule.text.checks import InputError
from ferrule.text.prompts import check_token_ids, require
from ferrule.text.stops import StopStrings
from ferrule.text.tokenizer import Tokenizer
from ferrule.worker.protocol import SamplerSettings

from .grammars import Grammars

if TYPE_CHECKING:
    from ferrule.text.schemas.check import SchemaChecks


@dataclass(frozen=True, eq=False)
class CheckedParams:
    params: SamplingParams
    """A copy of the user's."""
    fields: dict[str, Any]
    """Those of a `Request` that no prompt changes."""
    stops: StopStrings | None
    eos_token_id: int | None
    """The one stop token that has no `stop_reason`."""
    grammar: Grammar | None
    checks: "SchemaChecks | None"
    """Of what the grammar cannot enforce."""
    grammars: dict[str, Grammar] = field(default_factory=dict)
    """The grammar after each kind of thinking that a prompt has left room for."""


class ParamsChecker:
    """Several threads may use it at once."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        grammars: Grammars,
        *,
        vocab_size: int,
        eos_token_ids: Sequence[int],
        suppressed_ids: Sequence[int],
        max_logprobs: int,
    ) -> None:
        self._tokenizer, self._grammars = tokenizer, grammars
        self._vocab_size, self._max_logprobs = vocab_size, max_logprobs
        eos_ids = (tokenizer.eos_token_id if tokenizer else None, *eos_token_ids)
        self._eos_ids = [i for i in eos_ids if i is not None and 0 <= i < vocab_size]
        self.eos_ids = frozenset(self._eos_ids)
        self._suppressed_ids = {i for i in suppressed_ids if 0 <= i < vocab_size}
        # Those of open requests, as callers often send one list with each.
        self._bad_words = weakref.WeakValueDictionary[tuple[str, ...], BadWords]()
        self._stops = weakref.WeakValueDictionary[tuple[str, ...], StopStrings]()

    def check(
        self,
        given: SamplingParams,
        output_kind: RequestOutputKind | None = None,
        grammar: Grammar | None = None,
    ) -> CheckedParams:
        """`grammar` is that of its `structured_outputs`, if the caller has checked that."""
        if not isinstance(given, SamplingParams):
            raise checks.invalid("sampling_params", given, "a SamplingParams")
        params = given.clone()
        params.output_kind = output_kind or params.output_kind
        stop_ids = frozenset[int]() if params.ignore_eos else self.eos_ids
        if params.stop_token_ids:
            stop_ids |= self._token_ids("stop_token_ids", params.stop_token_ids)
        self._token_ids("logit_bias", list(params.logit_bias or ()))
        allowed_ids = self._token_ids("allowed_token_ids", params.allowed_token_ids)
        suppressed = dict.fromkeys(self._suppressed_ids - allowed_ids, -math.inf)
        fields = {
            "settings": _sampler_settings(params),
            "n": params.n,
            "seed": params.seed,
            "max_tokens": params.max_tokens,
            "min_tokens": params.min_tokens,
            "stop_token_ids": stop_ids,
            "logit_bias": suppressed | (params.logit_bias or {}),
            "allowed_token_ids": allowed_ids or None,
            "bad_words": self._compile_bad_words(params.bad_words) if params.bad_words else (),
            "logprobs": self._num_logprobs("logprobs", params.logprobs),
            "prompt_logprobs": self._num_logprobs("prompt_logprobs", params.prompt_logprobs),
            "routed_experts_start": params.routed_experts_prompt_start,
            "stream": bool(params.stop) or params.output_kind is not RequestOutputKind.FINAL_ONLY,
        }
        self._check_a_token_is_left(params, fields)
        stops = self._compile_stops(params.stop) if params.stop else None
        if params.structured_outputs and not grammar:
            grammar = self._grammars.check(params.structured_outputs)
        eos_id = self._eos_ids[0] if self._eos_ids and not params.ignore_eos else None
        unenforced = None
        if params.structured_outputs and grammar and grammar.needs_check:
            unenforced = self._grammars.output_checks(params.structured_outputs)
        return CheckedParams(params, fields, stops, eos_id, grammar, unenforced)

    def _token_ids(self, name: str, token_ids: list[int] | None) -> frozenset[int]:
        if not token_ids:
            return frozenset()
        return frozenset(check_token_ids(name, token_ids, self._vocab_size).tolist())

    def _compile_stops(self, strings: Sequence[str]) -> StopStrings:
        require(self._tokenizer, "stop")
        key = tuple(strings)
        return self._stops.get(key) or self._stops.setdefault(key, StopStrings(key))

    def _compile_bad_words(self, words: Sequence[str]) -> BadWords:
        """Each word as it is spelt at the start of a text, and after a space."""
        if known := self._bad_words.get(key := tuple(words)):
            return known
        tokenizer, spellings = require(self._tokenizer, "bad_words"), []
        for word in words:
            bare = word.lstrip()
            for text in (bare, f" {bare}") if bare else (word,):
                token_ids = tokenizer.encode(text, add_special_tokens=False)
                if self._token_ids("bad_words", token_ids):
                    spellings.append(tuple(token_ids))
        return self._bad_words.setdefault(key, BadWords.of(spellings))

    def _num_logprobs(self, name: str, wanted: int | None) -> int | None:
        if wanted is None:
            return None
        count = self._vocab_size if wanted == -1 else wanted
        if 0 <= self._max_logprobs < count:
            raise InputError(
                f"{name}={wanted} asks for {count} logprobs a token and max_logprobs is "
                f"{self._max_logprobs}; ask for fewer, or raise max_logprobs (-1 is no limit)",
                name,
            )
        return min(count, self._vocab_size)

    def _check_a_token_is_left(self, params: SamplingParams, fields: dict[str, Any]) -> None:
        """For the first token. What a grammar or a longer bad word leaves shows only as it runs."""
        allowed, words, size = fields["allowed_token_ids"], fields["bad_words"], self._vocab_size
        holds_back = params.min_tokens and not params.structured_outputs  # which may stop early
        bans = {
            "logit_bias": {i for i, bias in fields["logit_bias"].items() if bias == -math.inf},
            "bad_words": words.whole.tolist() if words else (),
            "min_tokens": fields["stop_token_ids"] if holds_back else (),
        }
        banned = set[int]().union(*bans.values())
        if allowed <= banned if allowed else len(banned) == size:
            names = [
                name
                for name, ids in bans.items()
                if (allowed.intersection(ids) if allowed else ids)
            ]
            scope = f"all {len(allowed)} of allowed_token_ids" if allowed else f"all {size} tokens"
            raise InputError(
                f"{scope} are forbidden by {' and '.join(names)}"
                + ", which holds back the stop tokens" * ("min_tokens" in names)
                + "; leave at least one token to sample",
                "allowed_token_ids" if allowed else names[0],
            )


def _sampler_settings(params: SamplingParams) -> SamplerSettings:
    return SamplerSettings(
        temperature=params.temperature,
        top_k=max(params.top_k, 0),
        top_p=params.top_p,
        min_p=params.min_p,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
    )
