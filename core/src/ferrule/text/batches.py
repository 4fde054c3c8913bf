"""Tokenising many texts, or pairs of them, into arrays. No Python runs for each token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule.backend.layout import Ints

from . import checks
from .chat_template import ChatTemplate
from .checks import InputError
from .escaping import Escaper
from .tokenizer import Tokenizer

Item = str | tuple[str, str]
"""A text, or a query and a document."""


@dataclass(frozen=True, kw_only=True)
class Tokenization:
    """How a call's texts become tokens.

    Attributes:
        limit: Longer texts are cut to so many tokens. With None, none is.
        keeps_end: The start of a text is cut, and not its end.
        template: A chat template, which gets a pair in the roles "query" and "document".
    """

    limit: int | None = None
    keeps_end: bool = False
    add_special_tokens: bool = True
    template: str | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)


class Tokens(NamedTuple):
    """Texts end to end."""

    token_ids: Ints
    type_ids: Ints
    lens: NDArray[np.integer]

    @classmethod
    def join(cls, token_ids: Sequence[Any], type_ids: Sequence[Any] = ()) -> "Tokens":
        lens = np.fromiter(map(len, token_ids), np.int64, len(token_ids))
        flat = np.fromiter(chain.from_iterable(token_ids), np.int32, lens.sum())
        types = (
            np.fromiter(chain.from_iterable(type_ids), np.int32, len(flat)) if type_ids else None
        )
        return cls(flat, np.zeros_like(flat) if types is None else types, lens)


def tokenize(tokenizer: Tokenizer, items: Sequence[Item], prompt: str, how: Tokenization) -> Tokens:
    """`items` are all texts or all pairs. `prompt` goes before each, or is the system message."""
    if how.template is not None:
        return Tokens.join([_through_template(tokenizer, item, prompt, how) for item in items])
    are_pairs = isinstance(items[0], tuple)
    if prompt:
        items = [prompt + x if isinstance(x, str) else (prompt + x[0], x[1]) for x in items]
    encodings = _native(tokenizer).encode_batch_fast(
        items, add_special_tokens=how.add_special_tokens
    )
    token_ids = list(map(attrgetter("ids"), encodings))
    type_ids = list(map(attrgetter("type_ids"), encodings)) if are_pairs else []
    if how.limit:
        lens = np.fromiter(map(len, token_ids), np.int64, len(token_ids))
        for index in np.flatnonzero(lens > how.limit).tolist():
            is_kept = _kept(encodings[index], how.limit, how.keeps_end)
            for ids in filter(None, (token_ids, type_ids)):
                ids[index] = np.array(ids[index])[is_kept].tolist()
    return Tokens.join(token_ids, type_ids)


def shorten(tokenizer: Tokenizer, texts: Sequence[str], limit: int, keeps_end: bool) -> list[str]:
    """Each text, cut after `limit` tokens of its own."""
    encodings, cut = _native(tokenizer).encode_batch(texts, add_special_tokens=False), list(texts)
    for index, encoding in enumerate(encodings):
        if (excess := len(encoding) - limit) > 0:
            text, span = texts[index], encoding.token_to_chars
            cut[index] = text[span(excess - 1)[1] :] if keeps_end else text[: span(limit)[0]]
    return cut


def lowercase_all(tokenizer: Tokenizer) -> None:
    """From now on, and as sentence-transformers does: `str.lower` would spoil "[SEP]" and "ΟΣ"."""
    from tokenizers import normalizers

    native = _native(tokenizer)
    others = [] if native.normalizer is None else [native.normalizer]
    native.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])


def _native(tokenizer: Tokenizer) -> Any:
    if (native := tokenizer.native) is None:
        raise InputError(
            "a pooling model needs a tokenizer.json, and this one's tokenizer has none"
        )
    if native.truncation or native.padding:  # a call to transformers' class leaves them set
        native.no_truncation()
        native.no_padding()
    return native


def _kept(encoding: Any, limit: int, keeps_end: bool) -> NDArray[np.bool_]:
    """Which tokens stay: the special ones, and as much of each text as transformers would keep."""
    owners = np.array(encoding.sequence_ids, np.float32)  # NaN for what the tokenizer added
    is_kept, places = np.isnan(owners), [np.flatnonzero(owners == index) for index in (0, 1)]
    if (room := limit - int(is_kept.sum())) < 0:
        limit_in_words = f"at least {limit - room}, for the tokenizer's special tokens"
        raise checks.invalid("truncate_prompt_tokens", limit, limit_in_words)
    shorter, longer = sorted(places, key=len)
    num_short = min(len(shorter), room // 2)
    for own, count in ((shorter, num_short), (longer, room - num_short)):
        is_kept[own[max(len(own) - count, 0) :] if keeps_end else own[:count]] = True
    return is_kept


def _through_template(
    tokenizer: Tokenizer, item: Item, prompt: str, how: Tokenization
) -> list[int]:
    """Truncation shortens the longer text, as the model reads the template's last tokens."""
    assert how.template is not None
    control_tokens = ChatTemplate.of(tokenizer, how.template, False, None).control_tokens
    escaper = Escaper(control_tokens, None)
    contents = {"user": item} if isinstance(item, str) else {"query": item[0], "document": item[1]}
    while True:
        given = ({"system": prompt} if prompt else {}) | contents
        messages = [{"role": role, "content": escaper.text(text)} for role, text in given.items()]
        try:
            escaped = tokenizer.wrapped.apply_chat_template(
                messages,
                chat_template=how.template,
                tokenize=False,
                **escaper.data(how.template_options),
            )
        except Exception as error:  # a template is a program, and can raise anything
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"the chat template failed ({cause})", "chat_template") from error
        if any(x["content"].strip() not in escaped for x in messages if x["role"] in contents):
            raise InputError(
                f"the chat template does not write the roles {' and '.join(map(repr, contents))}; "
                "pass a chat_template that does",
                "chat_template",
            )
        text, needs_escapes = control_tokens.settle(escaped)
        encode = control_tokens.encode if needs_escapes else tokenizer.encode
        token_ids = encode(escaped if needs_escapes else text, add_special_tokens=False)
        if not how.limit or (excess := len(token_ids) - how.limit) <= 0:
            return token_ids
        lens = {r: len(tokenizer.encode(x, add_special_tokens=False)) for r, x in contents.items()}
        role = max(lens, key=lens.__getitem__)
        if not lens[role]:
            limit_in_words = f"at least {len(token_ids)}, for the chat template's own tokens"
            raise checks.invalid("truncate_prompt_tokens", how.limit, limit_in_words)
        room = sum(lens.values()) - excess
        count = min(max(lens[role] - excess, room // len(lens), 0), lens[role] - 1)
        (shorter,) = shorten(tokenizer, [contents[role]], count, how.keeps_end)
        contents[role] = shorter if len(shorter) < len(contents[role]) else shorter[:-1]
