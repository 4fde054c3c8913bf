"""Running a chat template on plain JSON, with none of the copies that transformers makes.

It copies a conversation twice, to make Python objects safe for the sandbox. For a long history
that takes longer than the template does.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from .messages import Message

Meter = Callable[[int], None]
"""Gets the number of characters that a template has just written. It may raise `InputError`."""

_DICT_ATTRIBUTES = frozenset(dir(dict))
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


@lru_cache(16)
def _compile(source: str) -> Any:
    """Compile it in transformers' sandbox, with two shortcuts that change no result.

    The sandbox tries each key of a dict as an attribute first, and judges an attribute anew at
    each use, though only its name and its owner's type count.
    """
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment = _compile_jinja_template("").environment.overlay()
    look_up, judge = environment.getattr, environment.is_safe_attribute
    verdicts: dict[tuple[type, str], bool] = {}

    def get(value: Any, name: str) -> Any:
        if type(value) is not dict or name in _DICT_ATTRIBUTES:
            return look_up(value, name)
        return value[name] if name in value else environment.undefined(obj=value, name=name)

    def is_safe(owner: object, name: str, value: object) -> bool:
        if (key := (type(owner), name)) not in verdicts:
            verdicts[key] = judge(owner, name, value)
        return verdicts[key]

    environment.getattr, environment.is_safe_attribute = get, is_safe
    return environment.from_string(source)


def _with_both_names(message: Message) -> Message:
    """Templates read a turn's reasoning under either."""
    for key in ("reasoning_content", "thinking", "reasoning"):
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message
