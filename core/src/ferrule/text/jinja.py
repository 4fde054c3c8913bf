"""Running a chat template on plain JSON, with none of the copies that transformers makes.

It copies a conversation twice, to make Python objects safe for the sandbox. For a long history
that takes longer than the template does.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from .checks import InputError
from .messages import Message

Meter = Callable[[int], None]
"""Gets the number of characters that a template has just written. It may raise `InputError`."""

_PIECES_AT_ONCE = 32


def apply_to_json(wrapped: Any, meter: Meter, messages: Sequence[Message], **options: Any) -> str:
    """Give what `wrapped.apply_chat_template` does, for checked messages and JSON options."""
    from transformers import PreTrainedTokenizerBase

    if type(wrapped).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template:
        return wrapped.apply_chat_template(messages, **options)
    variables = {"documents": None} | wrapped.special_tokens_map | options
    template = _compile(variables.pop("chat_template"))
    del variables["continue_final_message"], variables["tokenize"]
    pieces = template.generate(messages=list(map(_with_both_names, messages)), **variables)
    texts = []
    while batch := list(islice(pieces, _PIECES_AT_ONCE)):
        texts.append("".join(batch))
        meter(len(texts[-1]))
    if options["continue_final_message"]:  # transformers knows where to cut, and has no meter
        return wrapped.apply_chat_template(messages, **options)
    return "".join(texts)


def check_syntax(source: str) -> None:
    from jinja2 import TemplateSyntaxError

    try:
        _compile(source)
    except TemplateSyntaxError as error:
        message = f"the chat template is not valid Jinja: line {error.lineno}: {error.message}"
        raise InputError(message, "chat_template") from None


@lru_cache(16)
def _compile(source: str) -> Any:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    from .jinja_shortcuts import with_shortcuts

    return with_shortcuts(_compile_jinja_template("").environment).from_string(source)


def _with_both_names(message: Message) -> Message:
    """Templates read a turn's reasoning under either."""
    for key in ("reasoning_content", "thinking", "reasoning"):
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message
