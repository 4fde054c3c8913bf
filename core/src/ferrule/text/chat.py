"""Conversations become prompts, through a chat template in transformers' Jinja sandbox."""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import count
from typing import TYPE_CHECKING, Any

from . import checks
from .chat_template import ChatTemplate
from .checks import InputError
from .escaping import Escaper, unescape
from .files import read_text
from .jinja import Meter, apply_to_json
from .markers import special_id
from .messages import Content, Message, Part, as_parts, as_text, read_message, text_part
from .messages import has_images as has_images
from .messages import message_text as message_text
from .prompts import TokensPrompt, refuse_if_far_too_long, require_reader
from .tokenizer import Tokenizer

if TYPE_CHECKING:
    from .images import ImageReader
    from .tilers import Tiler

CONTENT_FORMATS = ("auto", "string", "openai")
_PRINTED_PART = "{'type': 'text', 'text': "
_REASONING = ("reasoning", "reasoning_content", "thinking")


def load_chat_template(template: str) -> str:
    """The text of the file that `template` names, or else `template` itself."""
    is_file = os.path.isfile(os.path.expanduser(template))
    return read_text(template, "chat template") if is_file else template


def check_chat_template(tokenizer: Tokenizer, template: object) -> None:
    """A misspelt path is valid Jinja, and would become every prompt."""
    own = tokenizer.wrapped.chat_template
    names = own if isinstance(own, dict) else ()
    if "{" not in checks.text("chat_template", template) and template not in names:
        raise InputError(
            f"chat_template={checks.show(template)} is not a Jinja template; pass a template's "
            "text, or at start-up the path of a file that exists",
            "chat_template",
        )


def has_chat_template(tokenizer: Tokenizer) -> bool:
    return bool(tokenizer.wrapped.chat_template)


def render_chat(
    messages: Sequence[Message],
    tokenizer: Tokenizer,
    *,
    template: str | None = None,
    content_format: str = "auto",
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    tools: Sequence[Any] | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    max_len: int | None = None,
    reader: "ImageReader | None" = None,
    processor_kwargs: Mapping[str, Any] | None = None,
    trust_special_tokens: bool = False,
    add_special_tokens: bool = False,
    encode_in_pieces: Callable[..., Any] | None = None,
    recall_messages: Callable[..., list[Message]] | None = None,
    is_json: bool = False,
    meter: Meter = lambda _: None,
) -> TokensPrompt:
    """Render a conversation and tokenise it. No image is read yet.

    Only the template and the assistant's own text can write special tokens, unless
    `trust_special_tokens`. So BOS never comes twice, unless `add_special_tokens` adds another.
    `encode_in_pieces` is a `TokenCache.encode` and `recall_messages` a `MessageCache.recall`, each
    with its salt. A chat that `is_json` holds no other Python objects, renders faster, and reports
    to `meter` as it does.
    """
    if template is not None:
        check_chat_template(tokenizer, template)
    elif not has_chat_template(tokenizer):
        raise InputError(
            f"{tokenizer.wrapped.name_or_path!r} has no chat template, so it is probably a base "
            "model; give it plain text to continue, or pass chat_template (--chat-template)",
            "chat_template",
        )
    checks.choice("chat_template_content_format", content_format, CONTENT_FORMATS)
    variables = template_variables(tokenizer, template_kwargs)
    tools = None if tools is None else checks.items("tools", tools)
    checks.flag("add_generation_prompt", add_generation_prompt)
    checks.flag("continue_final_message", continue_final_message)
    if add_generation_prompt and continue_final_message:
        raise InputError(
            "continue_final_message=True needs add_generation_prompt=False",
            "continue_final_message",
        )

    if not (given := checks.items("messages", messages)):
        raise InputError("messages is empty; a conversation needs at least one", "messages")

    tiler = reader.tiler if reader else None
    try:
        source = tokenizer.wrapped.get_chat_template(template, tools)
        chat_template = ChatTemplate.of(tokenizer, source, bool(tools), tiler)
    except ValueError as error:  # several templates, and none is the default
        raise InputError(f"the chat template failed ({error})", "chat_template") from error
    tools = chat_template.repairs.of_tools(tools)
    escaper = Escaper(None if trust_special_tokens else chat_template.control_tokens, max_len)
    places_images = chat_template.places_images and content_format != "string"
    pictures: list[object] = []
    image_numbers = None if places_images else count(1)

    def read(index: int) -> tuple[Message, bool]:
        """Also say whether that left no trace, and so need not be done again."""
        before = len(pictures), escaper.count
        message = read_message(f"messages[{index}]", given[index], pictures)
        escaped = _escaped_message(message, escaper, tiler, image_numbers)
        return escaped, before == (len(pictures), escaper.count)

    try:
        if recall_messages:
            checked = recall_messages(given, read, template=source)
        else:
            checked = [read(index)[0] for index in range(len(given))]
        options = _escaped_variables(tokenizer, variables | {"tools": tools}, escaper)
    except RecursionError:
        raise InputError("the chat's data is nested too deeply; flatten it", "messages") from None
    if pictures:
        require_reader(reader, "an image in a message", "messages")
    wrapped = tokenizer.wrapped
    apply = partial(
        partial(apply_to_json, wrapped, meter) if is_json else wrapped.apply_chat_template,
        chat_template=source,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
        tokenize=False,
        **options,
    )
    escaped = _render(apply, chat_template, checked, content_format)

    text, needs_escapes = chat_template.control_tokens.settle(escaped)
    refuse_if_far_too_long(text, tokenizer, max_len)
    source_text = escaped if needs_escapes else text
    encode = chat_template.control_tokens.encode if needs_escapes else tokenizer.encode
    if reader:
        reader.check_placeholders(source_text, len(pictures))
    if encode_in_pieces:
        cached = partial(encode_in_pieces, template=source, has_escapes=needs_escapes)
        encode = partial(_encode_cached, cached, encode, as_list=bool(pictures))
    if tiler and pictures:
        token_ids = tiler.encode_chat(source_text, encode, add_special_tokens=add_special_tokens)
    else:
        token_ids = encode(source_text, add_special_tokens=add_special_tokens)
    prompt = TokensPrompt(prompt=text, prompt_token_ids=token_ids)
    if pictures:
        prompt["multi_modal_data"] = {"image": pictures}
    if processor_kwargs is not None:
        prompt["mm_processor_kwargs"] = processor_kwargs
    return prompt


def _encode_cached(
    cached: Callable[..., Any],
    encode: Callable[..., list[int]],
    text: str,
    *,
    add_special_tokens: bool,
    as_list: bool,
) -> Any:
    if add_special_tokens:
        return encode(text, add_special_tokens=True)
    token_ids = cached(text, partial(encode, add_special_tokens=False))
    return token_ids.tolist() if as_list else token_ids


def _render(
    apply: Callable[[list[Message]], str],
    template: ChatTemplate,
    conversation: list[Message],
    content_format: str,
) -> str:
    hint = ""
    if content_format != "auto":
        hint = f"; it may not read chat_template_content_format={content_format!r}, so try 'auto'"

    conversation = template.repairs.of_messages(conversation)
    conversation = list(map(template.mend, template.with_known_roles(conversation)))

    def render(form: Callable[[Message], Content]) -> str:
        try:
            return apply([{**message, "content": form(message)} for message in conversation])
        except InputError:  # the meter's
            raise
        except Exception as error:  # a template is a program, and can raise anything
            cause = unescape(f"{type(error).__name__}: {error}")
            raise InputError(f"the chat template failed ({cause}){hint}", "messages") from error

    def prints_parts(text: str) -> bool:
        typed = (as_text(message["content"]).count(_PRINTED_PART) for message in conversation)
        return _PRINTED_PART in text and text.count(_PRINTED_PART) > sum(typed)

    if content_format == "auto":
        text, is_garbled = render(template.readable), False
        if prints_parts(text) and not template.reads_only_parts:  # in a place that no probe had
            text = render(lambda message: as_text(message["content"]))
    elif content_format == "string":
        text = render(lambda message: as_text(message["content"]))
        is_garbled = template.reads_only_parts and any(each["content"] for each in conversation)
    else:
        text = render(lambda message: as_parts(message["content"]))
        is_garbled = prints_parts(text)
    if is_garbled:
        raise InputError(f"the chat template garbles the messages{hint}", "messages")
    return checks.text("the rendered chat", text, may_be_empty=True)


def _escaped_message(
    message: Message, escaper: Escaper, tiler: "Tiler | None", image_numbers: Iterator[int] | None
) -> Message:
    """Escape a message. With `image_numbers`, also write its images' placeholders into its text.

    They go first, unless the text has exactly those that its images need.
    """
    is_own = message["role"] == "assistant"
    escape = partial(escaper.text, only_placeholders=is_own)
    content, missing = message["content"], []
    parts: list[Part] = as_parts(content)
    if tiler and image_numbers:
        wanted = [tiler.placeholder(next(image_numbers)) for p in parts if p["type"] == "image"]
        parts = [part for part in parts if part["type"] != "image"]
        found = tiler.placeholders(as_text(parts))
        if wanted and found == wanted:
            escape = partial(_around, tiler.PLACEHOLDER, escape)
        elif not (found and escaper.is_trusting):
            missing = wanted
    if isinstance(content, str):
        content = escape(content)
    else:
        content = [*map(text_part, missing), *(_escaped_part(x, escape, escaper) for x in parts)]

    escaped = {
        escaper.name(key): (
            escape(value) if key in _REASONING and isinstance(value, str) else escaper.data(value)
        )
        for key, value in message.items()
        if key not in ("role", "content")
    }
    return {"role": escaper.name(message["role"]), "content": content, **escaped}


def _escaped_part(part: Part, escape: Callable[[str], str], escaper: Escaper) -> Part:
    return {
        escaper.name(key): escape(value) if key == "text" else escaper.data(value)
        for key, value in part.items()
    }


def _around(kept: re.Pattern[str], escape: Callable[[str], str], text: str) -> str:
    pieces = zip(map(escape, kept.split(text)), [*kept.findall(text), ""], strict=True)
    return "".join(piece + match for piece, match in pieces)


def _escaped_variables(
    tokenizer: Tokenizer, variables: dict[str, Any], escaper: Escaper
) -> dict[str, Any]:
    """Escape them, but for one such as `eos_token` that is set to another of the tokens."""

    def is_token(key: str, value: object) -> bool:
        is_role = key in tokenizer.wrapped.SPECIAL_TOKENS_ATTRIBUTES
        return is_role and isinstance(value, str) and special_id(tokenizer, value) is not None

    return {key: x if is_token(key, x) else escaper.data(x) for key, x in variables.items()}


def template_variables(tokenizer: Tokenizer, given: object) -> dict[str, Any]:
    """They travel beside transformers' own arguments, and must not pass for those."""
    variables = {} if given is None else checks.mapping("chat_template_kwargs", given)
    reserved = _reserved_names(type(tokenizer.wrapped).apply_chat_template)
    for key in variables:
        if not isinstance(key, str) or (key in reserved and key != "documents"):
            raise InputError(
                f"chat_template_kwargs has {checks.show(key)}, which cannot be a template "
                "variable; remove it, or pass it as an argument of its own",
                "chat_template_kwargs",
            )
    return variables


@cache
def _reserved_names(apply: Callable[..., Any]) -> set[str]:
    return {"self", "messages", "conversations", *inspect.signature(apply).parameters}
