"""From a user's prompt and parameters to a request that the engine can trust.

This needs only plain facts about the model, so the engine may be in another process.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ferrule.api.engine_args import EngineArgs, model_name
from ferrule.api.lora import LoRARequest
from ferrule.api.sampling_params import SamplingParams
from ferrule.scheduling.request import Request
from ferrule.text import checks
from ferrule.text.chat import Message, check_chat_template, load_chat_template, render_chat
from ferrule.text.checks import InputError
from ferrule.text.jinja import check_syntax
from ferrule.text.prompts import (
    Prompt,
    PromptType,
    TokensPrompt,
    encode_prompt,
    require,
    require_reader,
)
from ferrule.text.replies.formats import ReplyFormat
from ferrule.text.replies.grammar import preamble_rules
from ferrule.text.replies.model_format import ModelFormat
from ferrule.text.replies.parser import AnswerStart
from ferrule.text.replies.thinking import Thinking
from ferrule.text.stops import StopStrings
from ferrule.text.tokenizer import Tokenizer
from ferrule.worker.protocol import WorkerInfo

from .adapters import Adapters
from .checked_params import CheckedParams, ParamsChecker
from .grammars import Grammars
from .images import load_image_reader, processors_chat_template
from .message_cache import MessageCache
from .model_config import ModelConfig
from .model_defaults import ModelDefaults
from .pooling.calls import PoolingInputs
from .system_prompt import count_system_tokens
from .thinking import answer_text, thinking_budget
from .token_cache import TokenCache

if TYPE_CHECKING:
    from ferrule.text.images import ImageReader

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
    stops: StopStrings | None
    eos_token_id: int | None
    """The one stop token that has no `stop_reason`."""
    checked: CheckedParams
    marker_ids: frozenset[int] = frozenset()
    """Special tokens that stay in the text even under `skip_special_tokens`, for a parser."""
    new_answer_start: Callable[[], AnswerStart] | None = None
    """With this, stop strings do not cut the thinking."""
    check: Callable[[list[int]], str | None] | None = None
    """Says what is wrong with the tokens of a finished sample. It may wait for seconds."""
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
        self.model_config = ModelConfig(args, info, defaults)
        self.chat_template = args.chat_template and load_chat_template(args.chat_template)
        self.images: ImageReader | None = None
        if tokenizer and info.takes_images:
            self.images = load_image_reader(args, tokenizer, info.max_model_len)
        if tokenizer and (info.takes_images or info.skips_images):
            self.chat_template = self.chat_template or processors_chat_template(args)
        elif tokenizer and args.mm_processor_kwargs:
            require_reader(None, "mm_processor_kwargs", "mm_processor_kwargs")
        if tokenizer and self.chat_template is not None:
            check_chat_template(tokenizer, self.chat_template)
            check_syntax(self.chat_template)
        self.pooling: PoolingInputs | None = None
        if info.pooling:
            self.pooling = PoolingInputs(model_name(args), info, tokenizer, self.chat_template)
        self.max_tokenized_len = max(info.max_model_len, _MAX_TOKENIZED_LEN)
        self._info = info
        self._obeys_priority = args.scheduling_policy == "priority"
        self._has_ignored_priority = False
        self._trust_special_tokens = args.trust_special_tokens
        self.grammars = Grammars(tokenizer, info.vocab_size)
        self._reasoning_parser = args.reasoning_parser
        checker = ParamsChecker(
            tokenizer,
            self.grammars,
            vocab_size=info.vocab_size,
            eos_token_ids=defaults.eos_token_ids,
            suppressed_ids=defaults.suppressed_ids,
            max_logprobs=args.max_logprobs,
        )
        self.check_params, self.eos_token_ids = checker.check, checker.eos_ids
        self.adapters = Adapters(args, info)
        may_cache = args.enable_prefix_caching is not False  # timing tells of both caches alike
        self._token_cache = TokenCache(tokenizer) if tokenizer and may_cache else None
        self._message_cache = MessageCache()

    def require_pooling(self, what: str) -> PoolingInputs:
        if self.pooling is None:
            raise InputError(
                f"{self.model_config.served_model_name!r} generates text, and does not support "
                f"embeddings or scores ({what}); load a model that is made for those, or this one "
                "with runner='pooling' (--runner pooling)"
            )
        return self.pooling

    def require_generator(self) -> None:
        if self.pooling:
            raise InputError(
                f"{self.model_config.served_model_name!r} is a pooling model, and generates no "
                f"text; use {self.pooling.way_in}, or, if it was trained to generate too, load it "
                "with runner='generate' (--runner generate)"
            )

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
        self,
        messages: Sequence[Message],
        *,
        template: str | None = None,
        cache_salt: str | None = None,
        **options: Any,
    ) -> TokensPrompt:
        """A prompt for `prepare`. The options are those of `render_chat`."""
        self.require_generator()
        template = self.chat_template if template is None else template
        tokenizer = require(self.tokenizer, "chat")
        options |= {"reader": self.images, "trust_special_tokens": self._trust_special_tokens}
        if self._token_cache:
            options["encode_in_pieces"] = partial(self._token_cache.encode, salt=cache_salt)
        if self._token_cache and options.get("is_json"):
            options["recall_messages"] = partial(self._message_cache.recall, salt=cache_salt)
        return render_chat(messages, tokenizer, template=template, **options)

    def encode(self, prompt: PromptType, **options: Any) -> Prompt:
        """It waits for any image's URL. The options are those of `encode_prompt`."""
        vocab_size = self._info.vocab_size
        return encode_prompt(prompt, self.tokenizer, vocab_size, reader=self.images, **options)

    def prepare(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | CheckedParams,
        *,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> Submission:
        """Raises `InputError` for all that is wrong, except a size that the engine cannot fit."""
        self.require_generator()
        checked = params if isinstance(params, CheckedParams) else self.check_params(params)
        options = self._tokenization(tokenization_kwargs)
        options["max_len"] = self.max_prompt_len(options.get("truncate_prompt_tokens"))
        encoded = self.encode(prompt, **options)
        start, limit = checked.params.routed_experts_prompt_start, len(encoded.token_ids)
        if start > limit:
            limit_text = f"at most the prompt's {limit} tokens"
            raise checks.invalid("routed_experts_prompt_start", start, limit_text)
        request = Request(
            request_id=checks.text("request_id", request_id),
            prompt_ids=encoded.token_ids,
            num_system_tokens=self._num_system_tokens(encoded),
            images=encoded.images,
            adapter=None if lora_request is None else self.adapters.load(lora_request),
            grammar=checked.grammar,
            vocabulary=self.grammars.vocabulary() if checked.grammar else None,
            priority=self._priority(priority),
            cache_salt=encoded.cache_salt,
            **checked.fields,
        )
        submission = Submission(
            request,
            encoded.text,
            checked.params,
            checked.stops,
            checked.eos_token_id,
            checked,
            lora_request=lora_request,
        )
        # With no parser named, a constraint holds for all the text, which leaves no room to think.
        has_budget = checked.params.thinking_token_budget is not None and not checked.grammar
        if has_budget or (self._reasoning_parser and checked.grammar):
            return self.with_thinking(submission, self.model_format())
        if checked.checks:
            return replace(
                submission, check=partial(self._check, checked, ReplyFormat(), Thinking.OVER)
            )
        return submission

    def model_format(
        self, template: str | None = None, tool_call_parser: str | None = None
    ) -> ModelFormat:
        """How the model writes its replies. The first call for a template tries that out."""
        template = self.chat_template if template is None else template
        tokenizer = require(self.tokenizer, "chat")
        return ModelFormat.of(tokenizer, template, tool_call_parser, self._reasoning_parser)

    def with_thinking(
        self, submission: Submission, model_format: ModelFormat, *, adds_to_grammar: bool = True
    ) -> Submission:
        """Have the constraint wait for the model's thinking, and the budget end that."""
        request, checked, format = submission.request, submission.checked, model_format.format
        thinking, check = model_format.thinking_after(request.prompt_ids), None
        if checked.grammar:
            rules = preamble_rules(format, thinking, model_format.lark()) if adds_to_grammar else ""
            grammar = checked.grammars.setdefault(rules, replace(checked.grammar, thinking=rules))
            request = replace(request, grammar=grammar)
        if checked.checks:
            check = partial(self._check, checked, format, thinking)
        if (num_tokens := checked.params.thinking_token_budget) is not None:
            tokenizer = require(self.tokenizer, "thinking_token_budget")
            if budget := thinking_budget(num_tokens, format, thinking, tokenizer):
                vocabulary = self.grammars.vocabulary()
                request = replace(request, thinking_budget=budget, vocabulary=vocabulary)
        return replace(submission, request=request, check=check)

    def _check(
        self, checked: CheckedParams, format: ReplyFormat, thinking: Thinking, token_ids: list[int]
    ) -> str | None:
        assert self.tokenizer
        assert checked.checks
        return checked.checks.fault("", answer_text(token_ids, format, thinking, self.tokenizer))

    def _num_system_tokens(self, prompt: Prompt) -> int:
        if not self._info.num_state_slots:
            return 0
        special_ids = self.tokenizer.special_ids if self.tokenizer else ()
        return count_system_tokens(prompt.token_ids, self.eos_token_ids, special_ids)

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
