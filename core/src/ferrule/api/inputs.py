"""From a user's prompt and parameters to a request that the engine can trust.

This needs only plain facts about the model, so the engine may be in another process.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ferrule.engine.request import Request
from ferrule.text import checks
from ferrule.text.chat import Message, check_chat_template, load_chat_template, render_chat
from ferrule.text.checks import InputError
from ferrule.text.images import ImageReader
from ferrule.text.prompts import (
    Prompt,
    PromptType,
    TokensPrompt,
    check_token_ids,
    encode_prompt,
    require,
    require_reader,
)
from ferrule.text.tokenizer import Tokenizer
from ferrule.worker.protocol import SamplerSettings, WorkerInfo

from .adapters import Adapters
from .engine_args import EngineArgs
from .grammars import Grammars
from .images import load_image_reader, processors_chat_template
from .lora import LoRARequest
from .model_defaults import ModelDefaults
from .sampling_params import RequestOutputKind, SamplingParams

logger = logging.getLogger(__name__)

# Tokenising takes some hundreds of bytes for each token, so even a text to be cut has a limit.
_MAX_TOKENIZED_LEN = 2**20


@dataclass(frozen=True, eq=False)
class Submission:
    """A request for the engine, and what it takes to turn its updates into outputs."""

    request: Request
    prompt_text: str | None
    params: SamplingParams
    """A copy of the user's."""
    eos_token_id: int | None
    """The one stop token that has no `stop_reason`."""
    marker_ids: frozenset[int] = frozenset()
    """Special tokens that stay in the text even under `skip_special_tokens`, for a parser."""
    lora_request: LoRARequest | None = None


class InputProcessor:
    def __init__(
        self,
        args: EngineArgs,
        info: WorkerInfo,
        tokenizer: Tokenizer | None,
        defaults: ModelDefaults,
    ) -> None:
        self.tokenizer = tokenizer
        self.defaults = defaults
        self.chat_template = args.chat_template and load_chat_template(args.chat_template)
        self.images: ImageReader | None = None
        if tokenizer and info.takes_images:
            self.images = load_image_reader(args, tokenizer, info.max_model_len)
            self.chat_template = self.chat_template or processors_chat_template(args)
        elif tokenizer and args.mm_processor_kwargs:
            require_reader(None, "mm_processor_kwargs", "mm_processor_kwargs")
        if tokenizer and self.chat_template is not None:
            check_chat_template(tokenizer, self.chat_template)
        self.max_tokenized_len = max(info.max_model_len, _MAX_TOKENIZED_LEN)
        self._info = info
        self._max_logprobs = args.max_logprobs
        self._obeys_priority = args.scheduling_policy == "priority"
        self._has_ignored_priority = False
        self._trust_special_tokens = args.trust_special_tokens
        eos_ids = (tokenizer.eos_token_id if tokenizer else None, *defaults.eos_token_ids)
        self._eos_ids = [i for i in eos_ids if i is not None and 0 <= i < info.vocab_size]
        self._bad_words = lru_cache(8)(self._spell_bad_words)  # many prompts share one list
        self.grammars = Grammars(tokenizer, info.vocab_size, args.reasoning_parser)
        self.adapters = Adapters(args, info)

    def default_params(self) -> SamplingParams:
        try:
            return SamplingParams(**self.defaults.sampling)
        except InputError as error:
            raise InputError(
                f"in the model's generation config, {error}; pass SamplingParams of your own, or "
                "mend it with override_generation_config",
                error.parameter,
            ) from None

    def max_prompt_len(self, truncate_prompt_tokens: int | None) -> int:
        """Before any truncation."""
        is_whole = truncate_prompt_tokens is None
        return self._info.max_model_len if is_whole else self.max_tokenized_len

    def chat(
        self, messages: Sequence[Message], *, template: str | None = None, **options: Any
    ) -> TokensPrompt:
        """A prompt for `prepare`. The options are those of `render_chat`."""
        template = self.chat_template if template is None else template
        tokenizer = require(self.tokenizer, "chat")
        options |= {"reader": self.images, "trust_special_tokens": self._trust_special_tokens}
        return render_chat(messages, tokenizer, template=template, **options)

    def encode(self, prompt: PromptType, **options: Any) -> Prompt:
        """It waits for any image's URL. The options are those of `encode_prompt`."""
        vocab_size = self._info.vocab_size
        return encode_prompt(prompt, self.tokenizer, vocab_size, reader=self.images, **options)

    def prepare(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        *,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        output_kind: RequestOutputKind | None = None,
    ) -> Submission:
        """Raises `InputError` for all that is wrong, except a size that the engine cannot fit."""
        if not isinstance(params, SamplingParams):
            raise checks.invalid("sampling_params", params, "a SamplingParams")
        params = params.clone()
        params.output_kind = output_kind or params.output_kind
        if params.stop:
            require(self.tokenizer, "stop")
        options = self._tokenization(tokenization_kwargs)
        options["max_len"] = self.max_prompt_len(options.get("truncate_prompt_tokens"))
        encoded = self.encode(prompt, **options)

        eos_ids = [] if params.ignore_eos else self._eos_ids
        self._token_ids("logit_bias", list(params.logit_bias or ()))
        request = Request(
            request_id=checks.text("request_id", request_id),
            prompt_ids=encoded.token_ids,
            images=encoded.images,
            adapter=None if lora_request is None else self.adapters.load(lora_request),
            settings=_sampler_settings(params),
            n=params.n,
            seed=params.seed,
            max_tokens=params.max_tokens,
            min_tokens=params.min_tokens,
            stop_token_ids=self._token_ids("stop_token_ids", params.stop_token_ids).union(eos_ids),
            logit_bias=params.logit_bias or {},
            allowed_token_ids=self._token_ids("allowed_token_ids", params.allowed_token_ids)
            or None,
            bad_words=self._bad_words(tuple(params.bad_words or ())),
            grammar=self.grammars.for_request(params.structured_outputs, encoded.token_ids),
            logprobs=self._num_logprobs("logprobs", params.logprobs),
            prompt_logprobs=self._num_logprobs("prompt_logprobs", params.prompt_logprobs),
            priority=self._priority(priority),
            cache_salt=encoded.cache_salt,
            stream=bool(params.stop) or params.output_kind is not RequestOutputKind.FINAL_ONLY,
        )
        _check_a_token_is_left(request, self._info.vocab_size)
        eos_id = eos_ids[0] if eos_ids else None
        return Submission(request, encoded.text, params, eos_id, lora_request=lora_request)

    def _priority(self, given: object) -> int:
        priority = checks.integer("priority", given)
        if self._obeys_priority or not priority:
            return priority
        if not self._has_ignored_priority:
            self._has_ignored_priority = True
            logger.warning(
                "A request has priority=%d, and requests go by arrival; for priorities to count, "
                "set scheduling_policy='priority' (--scheduling-policy priority)",
                priority,
            )
        return 0

    def _tokenization(self, given: object) -> dict[str, Any]:
        options = {} if given is None else checks.mapping("tokenization_kwargs", given)
        for key, value in options.items():
            known = ("add_special_tokens", "truncate_prompt_tokens")
            if checks.choice("a key of tokenization_kwargs", key, known) == "add_special_tokens":
                checks.flag(key, value)
            elif value is not None and checks.integer(key, value) == -1:
                options[key] = self._info.max_model_len - 1
            elif value is not None:
                checks.integer(key, value, 1)
        return options

    def _token_ids(self, name: str, token_ids: list[int] | None) -> frozenset[int]:
        if not token_ids:
            return frozenset()
        return frozenset(check_token_ids(name, token_ids, self._info.vocab_size).tolist())

    def _spell_bad_words(self, words: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
        """Each word as it is spelt at the start of a text, and after a space."""
        spellings = []
        for word in words:
            tokenizer, bare = require(self.tokenizer, "bad_words"), word.lstrip()
            for text in (bare, f" {bare}") if bare else (word,):
                token_ids = tokenizer.encode(text, add_special_tokens=False)
                if self._token_ids("bad_words", token_ids):
                    spellings.append(tuple(token_ids))
        return tuple(dict.fromkeys(spellings))

    def _num_logprobs(self, name: str, wanted: int | None) -> int | None:
        if wanted is None:
            return None
        count = self._info.vocab_size if wanted == -1 else wanted
        if 0 <= self._max_logprobs < count:
            raise InputError(
                f"{name}={wanted} asks for {count} logprobs a token and max_logprobs is "
                f"{self._max_logprobs}; ask for fewer, or raise max_logprobs (-1 is no limit)",
                name,
            )
        return min(count, self._info.vocab_size)


def _check_a_token_is_left(request: Request, vocab_size: int) -> None:
    """For the first draw. What a grammar or a longer bad word leaves shows only as it runs."""
    allowed = request.allowed_token_ids
    bans = {
        "logit_bias": {i for i, bias in request.logit_bias.items() if bias == -math.inf},
        "bad_words": {word[0] for word in request.bad_words if len(word) == 1},
        # A grammar that cannot go on may stop early.
        "min_tokens": request.stop_token_ids if request.min_tokens and not request.grammar else (),
    }
    banned = set[int]().union(*bans.values())
    if allowed <= banned if allowed else len(banned) == vocab_size:
        names = [
            name for name, ids in bans.items() if (allowed.intersection(ids) if allowed else ids)
        ]
        scope = (
            f"all {len(allowed)} of allowed_token_ids" if allowed else f"all {vocab_size} tokens"
        )
        raise InputError(
            f"{scope} are forbidden by {' and '.join(names)}"
            + ", which holds back the stop tokens" * ("min_tokens" in names)
            + "; leave at least one token to draw",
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
