"""How to sample: vLLM's `SamplingParams`, checked as far as that can be without a model."""
# ruff: noqa: RUF009  (`option` makes a dataclass field)

import enum
import math
from dataclasses import dataclass, replace
from typing import Any, Self

from ferrule.text import checks
from ferrule.text.checks import InputError

from .options import check_options, integer, number, only_neutral, option, vllm_keywords
from .structured_outputs import StructuredOutputsParams, structured_outputs

MAX_SAMPLES = 16_384
_MIN_TEMPERATURE = 0.01
# Logits are float32. Within this, neither a bias nor a penalty can make one overflow.
_MAX_SCALE = 1e30


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0
    """Each output holds all that a sample has so far."""
    DELTA = 1
    """Each output holds what is new."""
    FINAL_ONLY = 2
    """One output, at the end."""


def _strings(name: str, value: Any) -> list[str]:
    listed = [value] if isinstance(value, str) else checks.items(name, value)
    return [checks.text(f"{name}[{index}]", each) for index, each in enumerate(listed)]


def _token_ids(name: str, value: Any) -> list[int]:
    listed = checks.items(name, value)
    return [checks.integer(f"{name}[{index}]", each, 0) for index, each in enumerate(listed)]


def _num_logprobs(name: str, value: Any) -> int | None:
    return (int(value) or None) if isinstance(value, bool) else checks.integer(name, value, -1)


def _logit_bias(name: str, value: Any) -> dict[int, float]:
    biases = {}
    for key, bias in checks.mapping(name, value).items():
        is_json_key = isinstance(key, str) and key.isdecimal() and len(key) < 19
        token_id = checks.integer(f"{name}[key]", int(key) if is_json_key else key, 0)
        if not (isinstance(bias, float) and bias == -math.inf):
            bias = checks.number(f"{name}[{token_id}]", bias, -_MAX_SCALE, _MAX_SCALE)
        biases[token_id] = bias
    return biases


def _output_kind(name: str, value: Any) -> RequestOutputKind:
    if not isinstance(value, RequestOutputKind):
        raise checks.invalid(name, value, "a RequestOutputKind")
    return value


@vllm_keywords(
    unsupported={
        "extra_args": only_neutral("custom logits processors", {}),
        "logprob_token_ids": only_neutral("logprobs of chosen token ids", []),
        "flat_logprobs": only_neutral("flat logprobs", False),
        "repetition_detection": only_neutral("repetition detection"),
        # It changes no answer, and outputs merge by themselves when a reader falls behind.
        "stream_interval": lambda name, value: value is None or checks.integer(name, value, 1),
    },
)
@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """Fields may be changed later: each request takes a copy, and checks it again."""

    n: int = option(1, integer(1, MAX_SAMPLES), "samples for each prompt")
    temperature: float = option(1.0, number(0, 2), "0 always takes the likeliest token")
    top_p: float = option(1.0, number(0, 1, above=True), "keep tokens up to this probability")
    top_k: int = option(0, integer(-1), "keep this many tokens; 0 or -1 keeps all")
    min_p: float = option(0.0, number(0, 1), "drop tokens below this share of the likeliest")
    seed: int | None = option(None, integer(high=2**64 - 1), "sample i uses seed + i")
    max_tokens: int | None = option(16, integer(1), "most tokens to generate")
    min_tokens: int = option(0, integer(0), "tokens to generate before anything may stop it")
    stop: str | list[str] | None = option(None, _strings, "a string that ends the text")
    stop_token_ids: list[int] | None = option(None, _token_ids, "a token id that ends the text")
    ignore_eos: bool = option(False, checks.flag, "carry on past the end-of-sequence token")
    presence_penalty: float = option(0.0, number(-2, 2), "subtracted from generated tokens")
    frequency_penalty: float = option(0.0, number(-2, 2), "subtracted for each time generated")
    repetition_penalty: float = option(
        1.0, number(1 / _MAX_SCALE, _MAX_SCALE), "above 1 discourages prompt and output tokens"
    )
    logprobs: int | None = option(None, _num_logprobs, "likeliest tokens to report; -1 is all")
    prompt_logprobs: int | None = option(None, _num_logprobs, "the same for the prompt's tokens")
    logit_bias: dict[int, float] | None = option(None, _logit_bias, "added to logits, by token id")
    allowed_token_ids: list[int] | None = option(None, _token_ids, "a token id that may be sampled")
    bad_words: list[str] | None = option(None, _strings, "a word that is never generated")
    detokenize: bool = option(True, checks.flag, "turn the tokens into text")
    skip_special_tokens: bool = option(True, checks.flag, "leave special tokens out of the text")
    spaces_between_special_tokens: bool = option(
        True, checks.flag, "keep the spaces that a tokenizer puts between special tokens"
    )
    include_stop_str_in_output: bool = option(False, checks.flag, "keep what ended the text")
    output_kind: RequestOutputKind = option(
        RequestOutputKind.CUMULATIVE, _output_kind, "what each of a stream's outputs holds"
    )
    structured_outputs: StructuredOutputsParams | None = option(
        None, structured_outputs, "a schema, pattern or grammar that the output must match"
    )
    thinking_token_budget: int | None = option(
        None, integer(-1), "tokens after which the model's thinking is ended; -1 is no limit"
    )
    routed_experts_prompt_start: int = option(
        0, integer(0, 2**31 - 1), "prompt tokens to leave out of routed_experts"
    )

    def __post_init__(self) -> None:
        check_options(self, keep_none=("max_tokens",))
        self.stop = self.stop or []
        self.stop_token_ids = self.stop_token_ids or []
        self.bad_words = self.bad_words or []
        if self.seed == -1:
            self.seed = None
        if self.thinking_token_budget == -1:
            self.thinking_token_budget = None
        if 0 < self.temperature < _MIN_TEMPERATURE:
            self.temperature = _MIN_TEMPERATURE

        if self.temperature == 0 and self.n > 1:
            raise InputError(
                f"n={self.n} with temperature=0 would give equal samples; "
                "use n=1, or raise the temperature",
                "n",
            )
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise checks.invalid(
                "min_tokens", self.min_tokens, f"at most max_tokens={self.max_tokens}"
            )
        if self.stop and not self.detokenize:
            raise InputError("stop strings need detokenize=True; or use stop_token_ids", "stop")
        if self.allowed_token_ids == []:
            raise checks.invalid("allowed_token_ids", [], "None or at least one token id")
        if self.ignore_eos and self.structured_outputs:
            raise InputError(
                "ignore_eos=True would leave a structured output no way to end; use min_tokens",
                "ignore_eos",
            )

    @classmethod
    def from_optional(cls, **options: Any) -> Self:
        """As the constructor, which also takes None for any default."""
        return cls(**options)

    def clone(self) -> Self:
        """A checked copy that shares no list with this one."""
        return replace(self)
