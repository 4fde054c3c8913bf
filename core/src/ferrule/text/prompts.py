"""The one way in for prompts: text or ids become validated token ids, here and nowhere else."""

from array import array
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import numpy as np

from ferrule.backend.layout import Ints

from . import checks
from .checks import InputError
from .tokenizer import Tokenizer


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str | None]
    """Prompts share cached prefixes only if their salts are equal."""


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str | None]
    """Only handed back, as `RequestOutput.prompt`."""
    cache_salt: NotRequired[str | None]


PromptType = str | list[int] | TextPrompt | TokensPrompt

_KEYS = ("prompt", "prompt_token_ids", "cache_salt")
_UNSUPPORTED_KEYS = {
    "multi_modal_data": "image and other media input",
    "mm_processor_kwargs": "image and other media input",
    "multi_modal_uuids": "image and other media input",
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


def encode_prompt(
    prompt: PromptType,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    *,
    add_special_tokens: bool = True,
    truncate_prompt_tokens: int | None = None,
    max_len: int | None = None,
) -> Prompt:
    """Truncation keeps the end. Whether the prompt fits is for the engine to say."""
    fields = _fields(prompt)
    text, token_ids, salt = (fields.get(key) for key in _KEYS)
    if text is not None:
        checks.text("prompt", text, may_be_empty=True)
    if salt is not None:
        checks.text("cache_salt", salt)
    if token_ids is not None:
        checked = check_token_ids("prompt_token_ids", token_ids, vocab_size)
    elif text is not None:
        encoder = require(tokenizer, "a text prompt")
        refuse_if_far_too_long(text, encoder, max_len)
        token_ids = encoder.encode(text, add_special_tokens=add_special_tokens)
        checked = check_token_ids("prompt", token_ids, vocab_size)
    else:
        raise InputError("a prompt dict needs the key 'prompt' or 'prompt_token_ids'", "prompt")
    if truncate_prompt_tokens is not None:
        checked = checked[-truncate_prompt_tokens:]
    return Prompt(text, checked, salt)


def refuse_if_far_too_long(text: str, tokenizer: Tokenizer, max_len: int | None) -> None:
    """Tries ever longer starts of the text, so the work depends on the limit and not the text."""
    if max_len is None:
        return
    size = 8 * max_len + 2**16
    while size < len(text):
        num_tokens = len(tokenizer.encode(text[:size], add_special_tokens=False))
        if num_tokens > max_len + 1024:  # the cut changes only the last few
            raise InputError(
                f"the first {size} of the prompt's {len(text)} characters make {num_tokens} "
                f"tokens, and the maximum context length is {max_len} tokens; shorten the prompt",
                "prompt",
            )
        size *= 2


def check_token_ids(name: str, token_ids: Any, vocab_size: int) -> Ints:
    """No id reaches a backend but through here. Good ones cost no Python work each."""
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
