"""A model's format: found from its chat template, or selected by a vLLM parser's name."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ferrule.backend.layout import Ints

from .. import checks
from ..checks import InputError
from ..messages import MENDS, Message
from ..tokenizer import Tokenizer
from .detection import detect_format, shows_tools
from .formats import ReplyFormat
from .known import PLAIN, REASONING_PARSERS, TOOL_CALL_PARSERS
from .lark import LarkWriter
from .thinking import Thinking, thinking_after

NO_PARSER = "none"
_MAX_CACHED = 16
_TAIL_TOKENS = 48


def tool_call_parser(name: str, value: Any) -> str | None:
    return None if value == "" else checks.choice(name, value, sorted(TOOL_CALL_PARSERS))


def reasoning_parser(name: str, value: Any) -> str | None:
    names = [NO_PARSER, *sorted(REASONING_PARSERS)]
    return None if value == "" else checks.choice(name, value, names)


class ModelFormat:
    """A format, with the special tokens that one tokenizer has for its markers."""

    def __init__(
        self, format: ReplyFormat, tokenizer: Tokenizer, *, shows_tools: bool = True
    ) -> None:
        self.has_own_calls = bool(format.calls)
        self.shows_tools = shows_tools
        """Whether the template writes them into the prompt."""
        self.format = format if format.calls else replace(format, calls=PLAIN.calls)
        self._tokenizer = tokenizer
        self.special_ids = cache(self._find_special_ids)

    @classmethod
    def of(
        cls,
        tokenizer: Tokenizer,
        template: str | None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> "ModelFormat":
        """Return it from the cache, or try the template (by default its own) out."""
        known, key = tokenizer.reply_formats, (template, tool_call_parser, reasoning_parser)
        if (found := known.get(key)) is None:
            if len(known) >= _MAX_CACHED:  # requests may bring their own
                known.clear()
            source = ""
            with suppress(ValueError):  # the model has none
                source = tokenizer.wrapped.get_chat_template(template, [])
            render = partial(_render, tokenizer, source)
            format = detect_format(source, render)
            format = _with_reasoning(_with_calls(format, tool_call_parser), reasoning_parser)
            found = known[key] = cls(format, tokenizer, shows_tools=shows_tools(source, render))
        return found

    def thinking_after(self, prompt_ids: Sequence[int] | Ints) -> Thinking:
        if not self.format.reasoning:
            return Thinking.OVER
        tail = self._tokenizer.decode(list(map(int, prompt_ids[-_TAIL_TOKENS:])))
        return thinking_after(tail, self.format)

    def lark(self, stop_ids: Collection[int] = ()) -> LarkWriter:
        return LarkWriter(self.special_ids(with_calls=True), stop_ids)

    def _find_special_ids(self, *, with_calls: bool) -> dict[str, int]:
        patterns = "\0".join(self.format.patterns(with_calls=with_calls))
        tokens = self._tokenizer.wrapped.added_tokens_decoder.items()
        return {
            token.content: token_id
            for token_id, token in tokens
            if token.special and token.content.strip() and token.content in patterns
        }


def _render(tokenizer: Tokenizer, source: str, messages: list[Message], **variables: Any) -> str:
    for mend in (dict, *MENDS):
        with suppress(Exception):  # a template is a program, and can raise anything
            return source and tokenizer.wrapped.apply_chat_template(
                list(map(mend, messages)), chat_template=source, tokenize=False, **variables
            )
    return ""


def _with_calls(found: ReplyFormat, parser: str | None) -> ReplyFormat:
    """If the template has a variant of the named format, it knows better."""
    if parser is None:
        return found
    if (named := TOOL_CALL_PARSERS[parser]) is None:
        return found if found.calls else _refuse("tool_call_parser", parser, "tool calls")
    kinds = [
        {(type(x.arguments), x.opening and x.trigger) for x in y.calls} for y in (found, named)
    ]
    if kinds[0] and kinds[0] <= kinds[1] and len(named.calls) <= 2 and not named.restart:
        return replace(found, call_ids=named.call_ids) if found.call_ids == "any" else found
    return replace(named, reasoning=named.reasoning or found.reasoning)


def _with_reasoning(found: ReplyFormat, parser: str | None) -> ReplyFormat:
    if parser is None:
        return found
    if parser == NO_PARSER:
        return replace(found, reasoning=None, text=None)
    if (named := REASONING_PARSERS[parser]) is None:
        return found if found.reasoning else _refuse("reasoning_parser", parser, "reasoning")
    is_variant = found.reasoning and named.reasoning and found.reasoning[1] == named.reasoning[1]
    reasoning = found.reasoning if is_variant else named.reasoning
    if named.text:
        return replace(named, calls=found.calls, call_ids=found.call_ids)
    return replace(found, reasoning=reasoning)


def _refuse(name: str, parser: str, what: str) -> ReplyFormat:
    raise InputError(
        f"{name}={parser!r} goes by the chat template, and this one shows no {what}; pass a "
        "chat_template (--chat-template) that does, or name another parser",
        name,
    )
