"""Conversations become prompts, through a chat template in transformers' Jinja sandbox."""

import inspect
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import checks
from .checks import InputError
from .files import read_text
from .prompts import TokensPrompt, refuse_if_far_too_long, require_reader
from .tokenizer import Tokenizer

if TYPE_CHECKING:
    from .images import ImageReader
    from .tilers import Tiler

Message = Mapping[str, Any]

CONTENT_FORMATS = ("auto", "string", "openai")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_PARTS = {
    "image_url": "image_url",
    "input_image": "image_url",
    "image_pil": "image_pil",
    "image": "image",
}
_PRINTED_PART = "{'type': '"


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


def has_images(messages: object) -> bool:
    """Of messages that have not been checked yet."""

    def values(listed: object, key: str) -> list[object]:
        entries = listed if isinstance(listed, list | tuple) else ()
        return [entry.get(key) for entry in entries if isinstance(entry, Mapping)]

    kinds = (kind for content in values(messages, "content") for kind in values(content, "type"))
    return any(isinstance(kind, str) and kind in _IMAGE_PARTS for kind in kinds)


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
) -> TokensPrompt:
    """The template alone writes special tokens, so BOS never comes twice. No image is read yet."""
    if template is not None:
        check_chat_template(tokenizer, template)
    elif not has_chat_template(tokenizer):
        raise InputError(
            f"{tokenizer.wrapped.name_or_path!r} has no chat template, so it is probably a base "
            "model; give it plain text to continue, or pass chat_template (--chat-template)",
            "chat_template",
        )
    checks.choice("chat_template_content_format", content_format, CONTENT_FORMATS)
    options = {
        **_template_variables(tokenizer, template_kwargs),
        "chat_template": template,
        "tools": None if tools is None else checks.items("tools", tools),
        "add_generation_prompt": checks.flag("add_generation_prompt", add_generation_prompt),
        "continue_final_message": checks.flag("continue_final_message", continue_final_message),
    }
    if add_generation_prompt and continue_final_message:
        raise InputError(
            "continue_final_message=True needs add_generation_prompt=False",
            "continue_final_message",
        )

    listed = checks.items("messages", messages)
    if not listed:
        raise InputError("messages is empty; a conversation needs at least one", "messages")
    tiler = None
    if has_images(listed):
        tiler = require_reader(reader, "an image in a message", "messages").tiler
    as_parts = content_format == "openai" or (
        content_format == "auto"
        and (_reads_only_parts(tokenizer, template) or _places_images(tokenizer, template, tiler))
    )
    pictures: list[object] = []
    conversation = [
        _message(f"messages[{i}]", m, as_parts, pictures, tiler) for i, m in enumerate(listed)
    ]
    if any(message["role"] == "developer" for message in conversation):
        role = _developers_role(tokenizer, options)
        conversation = [
            {**m, "role": role} if m["role"] == "developer" else m for m in conversation
        ]
    text = _render(tokenizer, conversation, options, content_format)
    refuse_if_far_too_long(text, tokenizer, max_len)
    if reader:
        reader.check_placeholders(text, len(pictures))
    if tiler:
        token_ids = tiler.encode_chat(text)
    else:
        token_ids = tokenizer.wrapped.apply_chat_template(
            conversation, return_dict=False, tokenizer_kwargs={"verbose": False}, **options
        )
    prompt = TokensPrompt(prompt=text, prompt_token_ids=token_ids)
    if pictures:
        prompt["multi_modal_data"] = {"image": pictures}
    if processor_kwargs is not None:
        prompt["mm_processor_kwargs"] = processor_kwargs
    return prompt


def message_text(message: Message) -> str:
    return _message("message", message, False, [], None)["content"]


def _render(
    tokenizer: Tokenizer, conversation: list[Message], options: dict[str, Any], content_format: str
) -> str:
    hint = ""
    if content_format != "auto":
        hint = f"; it may not read chat_template_content_format={content_format!r}, so try 'auto'"
    try:
        text = tokenizer.wrapped.apply_chat_template(conversation, tokenize=False, **options)
    except Exception as error:  # a template is a program, and can raise anything
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"the chat template failed ({cause}){hint}", "messages") from error
    if content_format != "auto":
        contents = [message["content"] for message in conversation]
        if content_format == "string":
            is_misread = any(contents) and _reads_only_parts(tokenizer, options["chat_template"])
        else:
            texts = (part.get("text", "") for parts in contents for part in parts)
            typed = sum(each.count(_PRINTED_PART) for each in texts)
            is_misread = text.count(_PRINTED_PART) > typed
        if is_misread:
            raise InputError(f"the chat template garbles the messages{hint}", "messages")
    return checks.text("the rendered chat", text, may_be_empty=True)


def _reads_only_parts(tokenizer: Tokenizer, template: str | None) -> bool:
    """Found by trying. Most templates read strings; a few only lists of typed parts."""
    parts = [{"type": "text", "text": "ferrule-probe"}]
    return "ferrule-probe" not in _probe(tokenizer, template, "ferrule-probe") and (
        "ferrule-probe" in _probe(tokenizer, template, parts)
    )


def _places_images(tokenizer: Tokenizer, template: str | None, tiler: "Tiler | None") -> bool:
    """Whether the template writes an image part's placeholder itself."""
    if tiler is None:
        return False
    parts = [{"type": "image"}, {"type": "text", "text": "?"}]
    return bool(tiler.placeholders(_probe(tokenizer, template, parts)))


def _probe(tokenizer: Tokenizer, template: str | None, content: object) -> str:
    with suppress(Exception):
        return tokenizer.wrapped.apply_chat_template(
            [{"role": "user", "content": content}], chat_template=template, tokenize=False
        )
    return ""


def _developers_role(tokenizer: Tokenizer, options: dict[str, Any]) -> str:
    """OpenAI's newer name for "system". Many templates drop a role that they do not know."""
    source = tokenizer.wrapped.get_chat_template(options["chat_template"], options["tools"])
    return "developer" if re.search("['\"]developer['\"]", source) else "system"


def _template_variables(tokenizer: Tokenizer, given: object) -> dict[str, Any]:
    """They travel beside transformers' own arguments, and must not pass for those."""
    variables = {} if given is None else checks.mapping("chat_template_kwargs", given)
    reserved = {"self", "messages", "conversations"}
    reserved.update(inspect.signature(tokenizer.wrapped.apply_chat_template).parameters)
    for key in variables:
        if not isinstance(key, str) or (key in reserved and key != "documents"):
            raise InputError(
                f"chat_template_kwargs has {checks.show(key)}, which cannot be a template "
                "variable; remove it, or pass it as an argument of its own",
                "chat_template_kwargs",
            )
    return variables


def _message(
    name: str, given: object, as_parts: bool, pictures: list[object], tiler: "Tiler | None"
) -> Message:
    """Empty fields go: clients send them, and templates often ask only whether a key is there.

    Its images join `pictures`. In a string their placeholders come first, unless the text has them.
    """
    message = {key: x for key, x in checks.mapping(name, given).items() if x is not None}
    checks.text(f"{name}['role']", message.get("role"))
    if calls := message.pop("tool_calls", None):
        calls = checks.items(f"{name}['tool_calls']", calls)
        message["tool_calls"] = [_tool_call(f"{name}['tool_calls']", call) for call in calls]

    content, name = message.get("content"), f"{name}['content']"
    num_earlier = len(pictures)
    if isinstance(content, list | tuple):
        parts = [_part(f"{name}[{index}]", part, pictures) for index, part in enumerate(content)]
    elif content is None and message["role"] == "assistant":
        parts = []
    else:
        parts = [_text_part(name, content)]
    if as_parts:
        return message | {"content": parts}
    texts = [part["text"] for part in parts if "text" in part]
    if tiler and not any(map(tiler.placeholders, texts)):
        texts[:0] = [tiler.placeholder(i + 1) for i in range(num_earlier, len(pictures))]
    return message | {"content": "\n".join(texts)}


def _part(name: str, given: object, pictures: list[object]) -> dict[str, str]:
    if isinstance(given, str):
        return _text_part(name, given)
    fields = checks.mapping(name, given)
    kind = checks.text(f"{name}['type']", fields.get("type"))
    if key := _TEXT_PARTS.get(kind):
        return _text_part(f"{name}[{key!r}]", fields.get(key))
    if not (key := _IMAGE_PARTS.get(kind)):
        raise checks.unsupported(f"{name}['type']", kind, "other input than text and images")
    name, picture = f"{name}[{key!r}]", fields.get(key)
    if isinstance(picture, Mapping):
        name, picture = f"{name}['url']", picture.get("url")
    if key == "image_url":
        checks.text(name, picture)
    pictures.append(picture)
    return {"type": "image"}


def _text_part(name: str, text: object) -> dict[str, str]:
    return {"type": "text", "text": checks.text(name, text, may_be_empty=True)}


def _tool_call(name: str, given: object) -> Message:
    """OpenAI's format has the arguments as JSON text, and templates expect them parsed."""
    call = checks.mapping(name, given)
    function = call.get("function")
    if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), str):
        return call
    try:
        arguments = json.loads(function["arguments"] or "{}")
    except (ValueError, RecursionError):
        raise checks.invalid(f"{name}['arguments']", function["arguments"], "JSON") from None
    return call | {"function": {**function, "arguments": arguments}}
