"""From a neutral request to submissions, by the same path as the Python API's prompts."""

import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from hashlib import sha256
from typing import Any

from ferrule.api.async_llm import AsyncLLMEngine
from ferrule.api.sampling_params import RequestOutputKind, SamplingParams
from ferrule.backend.layout import Ints
from ferrule.frontend.checked_params import CheckedParams
from ferrule.frontend.grammar_checker import GrammarTooLargeError
from ferrule.frontend.inputs import Submission
from ferrule.scheduling.grammar.grammar import Grammar
from ferrule.text import checks
from ferrule.text.chat import has_chat_template
from ferrule.text.checks import ContextLengthError, InputError
from ferrule.text.prompts import PromptType, TokensPrompt, refuse_if_far_too_long, require
from ferrule.text.replies.model_format import ModelFormat

from . import costs
from .adapters import served_adapters
from .args import ServerArgs
from .bodies import JsonSize
from .budget import Account
from .constraints import Constraint
from .history import for_template
from .protocol import (
    Body,
    ChatBody,
    CompletionBody,
    Generation,
    Sampling,
    TokenizeBody,
)
from .tools import check_tools

_SAMPLING_FIELDS = [
    name for name in Sampling.__struct_fields__ if name not in Body.__struct_fields__
]
MAX_LARGE_AT_ONCE = 2
_MAX_BIAS = 100.0
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Intake:
    """Several threads may use it at once."""

    def __init__(self, engine: AsyncLLMEngine, args: ServerArgs) -> None:
        self.args = args
        self.inputs = engine._inputs
        self.tokenizer = engine._inputs.tokenizer
        self.max_model_len = engine.max_model_len
        num_slots = engine._info.num_blocks * engine._info.block_size
        self.max_len = min(self.max_model_len, num_slots + 1)
        """Of a prompt with its reply. The cache may hold less than the context."""
        self._max_num_seqs = engine.max_num_seqs
        self._large_turns = threading.Semaphore(MAX_LARGE_AT_ONCE)
        layout = engine._info.route_layout
        self.routed_bytes = layout.zeros(1).nbytes if layout else 0
        """Of one token's routed experts."""
        self.vocab_size = engine._info.vocab_size
        self.inputs.default_params()  # a bad generation config is no client's fault
        self.adapters = served_adapters(engine._args, args)
        for adapter in self.adapters.values():  # nor is a bad adapter
            self.inputs.adapters.load(adapter)
        if self.tokenizer:  # nor a parser that the template does not fit
            self.model_format()
        self._token_cap = (engine._args.override_generation_config or {}).get("max_new_tokens")

    @property
    def chat_refusal(self) -> str | None:
        """Why chat cannot work, if the model lacks a template."""
        if not self.tokenizer or self.inputs.chat_template or has_chat_template(self.tokenizer):
            return None
        return (
            "this model has no chat template, so it is probably a base model; send plain text to "
            "/v1/completions, or start the server with --chat-template"
        )

    def tokenize(self, account: Account, body: ChatBody) -> Ints:
        """A prompt may be longer than the context: clients ask in order to find that out."""
        max_len = self.inputs.max_tokenized_len
        prompt: PromptType | None = body.prompt if isinstance(body, TokenizeBody) else None
        if prompt is None:
            check_tools(body)
            with self.turn(account):
                prompt = self.render(account, body, max_len)
        adds_special = body.add_special_tokens is not False
        encoded = self.inputs.encode(prompt, add_special_tokens=adds_special, max_len=max_len)
        return encoded.token_ids

    def model_format(self, body: ChatBody | None = None) -> ModelFormat:
        return self.inputs.model_format(
            body.chat_template if body else None, self.args.tool_call_parser
        )

    def render(self, account: Account, body: ChatBody, max_len: int | None = None) -> TokensPrompt:
        require(self.tokenizer, "chat")
        if body.chat_template is None and (refusal := self.chat_refusal):
            raise InputError(refusal, "messages")
        if body.chat_template is not None and not self.args.trust_request_chat_template:
            raise InputError(
                "a request may bring a chat_template only if the server was started with "
                "--trust-request-chat-template; leave it out",
                "chat_template",
            )
        has_parser = self.args.tool_call_parser is not None
        messages, tools = for_template(body, self.model_format(body), has_parser=has_parser)
        return self.inputs.chat(
            messages,
            template=body.chat_template,
            content_format=self.args.chat_template_content_format,
            add_generation_prompt=body.add_generation_prompt is not False,
            continue_final_message=bool(body.continue_final_message),
            tools=tools,
            template_kwargs=self._template_variables(body),
            max_len=max_len or self.inputs.max_prompt_len(body.truncate_prompt_tokens),
            processor_kwargs=body.mm_processor_kwargs,
            add_special_tokens=bool(body.add_special_tokens),
            cache_salt=body.cache_salt,
            is_json=True,
            meter=costs.TemplateMeter(account),
        )

    def charge(self, account: Account, body: Body, size: JsonSize, generates: bool) -> None:
        """For a text that is past the context as well as the account, that is the better error."""
        try:
            costs.charge_fields(account, body, size, self.args)
        except InputError:
            if generates and isinstance(body, CompletionBody | ChatBody):
                self._check_start(body, costs.most_text(account.budget) // 2)
            raise

    def turn(self, account: Account) -> AbstractContextManager[object]:
        """For tokenising. No budget counts its memory, so only a few large texts go at once."""
        return self._large_turns if account.total > costs.LARGE_BYTES else nullcontext()

    def params(
        self,
        account: Account,
        body: Generation,
        num_prompts: int,
        max_tokens: int | None,
        constraint: Constraint | None,
        **others: Any,
    ) -> CheckedParams:
        """A field that the request leaves out takes the model's default."""
        given = {name: getattr(body, name) for name in _SAMPLING_FIELDS} | others
        if body.logit_bias:
            biases = body.logit_bias.items()
            given["logit_bias"] = {key: min(max(x, -_MAX_BIAS), _MAX_BIAS) for key, x in biases}
        if body.stop == "":
            del given["stop"]
        options = self.inputs.defaults.sampling | {k: v for k, v in given.items() if v is not None}
        if self._token_cap and (max_tokens is None or max_tokens > self._token_cap):
            max_tokens = self._token_cap
        options["max_tokens"] = max_tokens
        options["structured_outputs"] = constraint.params if constraint else None
        kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
        self._check_strings("stop", body.stop, "max_stop_strings")
        self._check_strings("bad_words", body.bad_words, "max_bad_words")
        params = SamplingParams(output_kind=kind, **options)
        if body.best_of not in (None, params.n):
            raise checks.unsupported("best_of", body.best_of, "ranking of samples")
        if (num_choices := num_prompts * params.n) > self.args.max_n:
            raise InputError(
                f"n={params.n} for {num_prompts} prompts makes {num_choices} choices and the "
                f"limit is {self.args.max_n}; split the request, or raise --max-n",
                "n",
            )
        costs.charge_choices(account, num_prompts, params.n)
        grammar = self._grammar(account, constraint, num_choices) if constraint else None
        return self.inputs.check_params(params, grammar=grammar)

    def submissions(
        self,
        account: Account,
        request_id: str,
        body: Generation,
        prompts: Iterable[Any],
        params: CheckedParams,
        num_reserved: int,
    ) -> list[Submission]:
        """`num_reserved` is the number of new tokens that the request asked for by name, or 0."""
        # Each prompt has a copy, so its size must not be the client's to choose.
        salt = body.cache_salt and sha256(body.cache_salt.encode()).hexdigest()
        truncation = body.truncate_prompt_tokens
        if truncation == -1:
            truncation = max(self.max_model_len - max(num_reserved, 1), 1)
        tokenization = {
            "add_special_tokens": body.add_special_tokens is not False,
            "truncate_prompt_tokens": truncation,
        }
        submissions = []
        for prompt in prompts:
            submission = self.inputs.prepare(
                request_id,
                prompt | {"cache_salt": salt},
                params,
                priority=body.priority or 0,
                lora_request=self.adapters.get(body.model or ""),
                tokenization_kwargs=tokenization,
            )
            self._check_length(len(submission.request.prompt_ids), num_reserved)
            costs.charge_prompt(account, submission)
            submissions.append(submission)
        return submissions

    def check_grammar(self, account: Account, constraint: Constraint) -> Grammar:
        budget, (field, params) = account.budget, constraint
        try:
            return self.inputs.grammars.check(params, field, budget.max_request_bytes // 2)
        except GrammarTooLargeError as error:
            raise InputError(f"{error}, or raise {budget.request_flag}", field) from None

    def _grammar(self, account: Account, constraint: Constraint, num_choices: int) -> Grammar:
        grammar, field = self.check_grammar(account, constraint), constraint.field
        costs.charge_grammar(account, grammar, field, min(num_choices, self._max_num_seqs))
        if grammar.needs_check:
            costs.charge_schema_checks(account, field)
        return grammar

    def _template_variables(self, body: ChatBody) -> dict[str, Any]:
        variables = dict(self.args.default_chat_template_kwargs or {})
        if body.documents is not None:
            variables["documents"] = body.documents
        if body.reasoning_effort is not None:
            effort = checks.choice("reasoning_effort", body.reasoning_effort, _EFFORTS)
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return variables | (body.chat_template_kwargs or {})

    def _check_start(self, body: CompletionBody | ChatBody, num_chars: int) -> None:
        if not self.tokenizer or body.truncate_prompt_tokens:
            return
        text = costs.plain_text(body)
        try:
            refuse_if_far_too_long(text[:num_chars], self.tokenizer, self.max_model_len)
        except InputError:  # the whole text fails as early, and its error has the true length
            refuse_if_far_too_long(text, self.tokenizer, self.max_model_len)

    def _check_length(self, prompt_len: int, num_reserved: int) -> None:
        """Clients know this error by the words "maximum context length"."""
        if prompt_len + max(num_reserved, 1) > self.max_model_len:
            is_prompt_at_fault = prompt_len >= self.max_model_len
            raise ContextLengthError(
                f"This model's maximum context length is {self.max_model_len} tokens, too few for "
                f"{prompt_len} prompt tokens and {max(num_reserved, 1)} new; shorten the prompt"
                + ("" if is_prompt_at_fault else ", or lower max_tokens"),
                "prompt" if is_prompt_at_fault else "max_tokens",
                prompt_len + max(num_reserved, 1),
                self.max_model_len,
            )

    def _check_strings(self, name: str, given: str | list[str] | None, limit_name: str) -> None:
        strings = [given] if isinstance(given, str) else given or []
        for size, unit, option in (
            (len(strings), "strings", limit_name),
            (max(map(len, strings), default=0), "characters in one string", "max_stop_length"),
        ):
            if (limit := getattr(self.args, option)) and size > limit:
                raise InputError(
                    f"{name} has {size} {unit} and the limit is {limit}; send fewer, or raise "
                    f"--{option.replace('_', '-')}",
                    name,
                )
