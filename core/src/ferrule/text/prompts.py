"""The one way in for prompts: text or ids become validated token ids, here and nowhere else."""

import numbers
from array import array
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import numpy as np

from ferrule.backend.layout import Ints
from ferrule.worker.protocol import Image

from . import checks
from .checks import InputError
from .tokenizer import Tokenizer

if TYPE_CHECKING:
    from .images import ImageReader


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str | None]
    """Prompts share cached prefixes only if their salts are equal."""
    multi_modal_data: NotRequired[Mapping[str, Any] | None]
    """`{"image": ...}`, with one image or a list: one for each placeholder in the prompt."""
    mm_processor_kwargs: NotRequired[Mapping[str, Any] | None]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str | None]
    """Only handed back, as `RequestOutput.prompt`."""
    cache_salt: NotRequired[str | None]
    multi_modal_data: NotRequired[Mapping[str, Any] | None]
    mm_processor_kwargs: NotRequired[Mapping[str, Any] | None]


PromptType = str | list[int] | TextPrompt | TokensPrompt

_KEYS = ("prompt", "prompt_token_ids", "cache_salt", "multi_modal_data", "mm_processor_kwargs")
_UNSUPPORTED_KEYS = {
    "multi_modal_uuids": "media named by an id",
    "prompt_embeds": "prompts given as embeddings",
    "encoder_prompt": "encoder-decoder models",
    "decoder_prompt": "encoder-decoder models",
    "token_type_ids": "cross-encoder models",
}


@dataclass(frozen=True, eq=False)
class Prompt:
    text: str | None
    token_ids: Ints
    cache_salt: str | None
    images: tuple[Image, ...] = ()


def list_prompts(prompts: Any) -> list[Any]:
    """One prompt or many, as a list."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = checks.items("prompts", prompts) if hasattr(prompts, "tolist") else list(prompts)
    return [listed] if listed and isinstance(listed[0], numbers.Number) else listed


def encode_prompt(
    prompt: PromptType,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    *,
    add_special_tokens: bool = True,
    truncate_prompt_tokens: int | None = None,
    max_len: int | None = None,
    reader: "ImageReader | None" = None,
) -> Prompt:
    """Truncation keeps the end. Whether the prompt fits is for the engine to say."""
    fields = _fields(prompt)
    text, token_ids, salt, media, options = (fields.get(key) for key in _KEYS)
    if text is not None:
        checks.text("prompt", text, may_be_empty=True)
    if salt is not None:
        checks.text("cache_salt", salt)
    pictures = _pictures(media)
    if pictures:
        require(tokenizer, "an image")
        require_reader(reader, "an image in multi_modal_data", "multi_modal_data")
    if options is not None and checks.mapping("mm_processor_kwargs", options):
        require_reader(reader, "mm_processor_kwargs", "mm_processor_kwargs").options(options)

    if token_ids is not None:
        checked = check_token_ids("prompt_token_ids", token_ids, vocab_size)
    elif text is not None:
        encoder = require(tokenizer, "a text prompt")
        refuse_if_far_too_long(text, encoder, max_len)
        if reader:
            reader.check_placeholders(text, len(pictures))
        token_ids = (reader.tiler if reader else encoder).encode(
            text, add_special_tokens=add_special_tokens
        )
        checked = check_token_ids("prompt", token_ids, vocab_size)
    else:
        raise InputError("a prompt dict needs the key 'prompt' or 'prompt_token_ids'", "prompt")

    images: tuple[Image, ...] = ()
    if reader and pictures:
        checked, images = reader.insert(checked, pictures, options, salt)
    encoded = Prompt(text, checked, salt, images)
    return encoded if truncate_prompt_tokens is None else _end(encoded, truncate_prompt_tokens)


def refuse_if_far_too_long(text: str, tokenizer: Tokenizer, max_len: int | None) -> None:
    """Tries ever longer starts of the text, so the work depends on the limit and not the text."""
    if max_len is None:
        return
    size = 8 * max_len + 2**16
    while size < len(text):
        num_tokens = len(tokenizer.encode(text[:size], add_special_tokens=False))
        if num_tokens > max_len + 1024:  # the cut changes only the last few
            raise checks.ContextLengthError(
                f"the first {size} of the prompt's {len(text)} characters make {num_tokens} "
                f"tokens, and the maximum context length is {max_len} tokens; shorten the prompt",
                "prompt",
                num_tokens,
                max_len,
            )
        size *= 2


def check_token_ids(name: str, token_ids: Any, vocab_size: int) -> Ints:
    """No id reaches a backend but through here. Good ones cost no Python work each."""
    is_array = isinstance(token_ids, np.ndarray) and token_ids.dtype == np.int32
    if is_array and token_ids.ndim == 1 and token_ids.view(np.uint32).max(initial=0) < vocab_size:
        return token_ids.copy()
    values = checks.items(name, token_ids)
    with suppress(TypeError, OverflowError):
        checked = np.frombuffer(array("I", values), np.uintc)
        could_be_bool = np.flatnonzero(checked <= 1).tolist()
        is_whole = not any(isinstance(values[index], bool) for index in could_be_bool)
        if is_whole and checked.max(initial=0) < vocab_size:
            return checked.astype(np.int32)
    index, value = next((i, v) for i, v in enumerate(values) if not _is_token_id(v, vocab_size))
    raise InputError(
        f"{name} has {checks.show(value)} at index {index}, but this model's token ids are the "
        f"integers from 0 to {vocab_size - 1}; take ids from the model's own tokenizer",
        name,
    )


def require(tokenizer: Tokenizer | None, what: str) -> Tokenizer:
    if tokenizer is None:
        raise InputError(
            f"{what} needs the tokenizer, which skip_tokenizer_init=True left out; "
            "load it, or work with token ids"
        )
    return tokenizer


def require_reader(reader: "ImageReader | None", what: str, parameter: str) -> "ImageReader":
    if reader is None:
        raise InputError(
            f"{what} needs a model that takes images, and this one takes only text; leave it out, "
            "or start a model that sees, without language_model_only",
            parameter,
        )
    return reader


def _pictures(media: object) -> list[object]:
    kinds = {} if media is None else checks.mapping("multi_modal_data", media)
    images = kinds.pop("image", None)
    for kind, value in kinds.items():
        if value is not None and not (isinstance(value, list) and not value):
            raise InputError(
                f"multi_modal_data has the key {checks.show(kind)}, and Ferrule supports only "
                "'image'",
                "multi_modal_data",
            )
    if isinstance(images, list | tuple):
        return list(images)
    return [] if images is None else [images]


def _end(prompt: Prompt, num_tokens: int) -> Prompt:
    """An image stays whole, or goes."""
    start = max(len(prompt.token_ids) - num_tokens, 0)
    kept = [image for image in prompt.images if image.positions[-1] >= start]
    if kept and kept[0].positions[0] < start:
        raise InputError(
            f"truncate_prompt_tokens={num_tokens} cuts through an image, which needs the last "
            f"{len(prompt.token_ids) - kept[0].positions[0]} tokens; raise it, or shorten the text",
            "truncate_prompt_tokens",
        )
    images = tuple(image._replace(positions=image.positions - start) for image in kept)
    return Prompt(prompt.text, prompt.token_ids[start:], prompt.cache_salt, images)


def _is_token_id(value: object, vocab_size: int) -> bool:
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    return is_integer and 0 <= value < vocab_size  # type: ignore[operator]


def _fields(prompt: object) -> Mapping[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, list | tuple | range) or hasattr(prompt, "tolist"):
        return {"prompt_token_ids": prompt}
    if not isinstance(prompt, Mapping):
        raise checks.invalid("prompt", prompt, "a string, a list of token ids or a dict of either")
    for key, value in prompt.items():
        if key in _UNSUPPORTED_KEYS:
            if value is not None and not (isinstance(value, Mapping) and not value):
                raise checks.unsupported(key, value, _UNSUPPORTED_KEYS[key])
        elif key not in _KEYS:
            hint = "; messages go to chat()" if key in ("role", "content") else ""
            hint = hint or checks.did_you_mean(key, [*_KEYS, *_UNSUPPORTED_KEYS])
            raise InputError(f"a prompt has the unknown key {checks.show(key)}{hint}", "prompt")
    return prompt
