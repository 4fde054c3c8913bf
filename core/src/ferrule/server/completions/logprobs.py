"""Logprobs in the forms that replies have them."""

from collections.abc import Callable, Sequence
from typing import Any

from ferrule.api.outputs import Logprob, PromptLogprobs
from ferrule.text.tokenizer import Tokenizer

Position = dict[int, Logprob]

_FLOOR = -9999.0  # JSON has no infinity
_LATER_BYTES = bytes(range(0x80, 0xC0))  # of a character in UTF-8


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer | None, *, as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._as_ids = as_ids

    def for_completion(
        self, token_ids: Sequence[int], positions: Sequence[Position | None], offset: int
    ) -> tuple[dict[str, Any], int]:
        """`offset` is where the first token's text begins. Returns where the next one's will."""
        offsets, own, top = [], [], []
        for token_id, position in zip(token_ids, positions, strict=True):
            offsets.append(offset)
            offset += self._num_characters(token_id)
            own.append(position and _floored(position[token_id]))
            top.append(position and self._by_name(position))
        names = list(map(self._name, token_ids))
        written = {"tokens": names, "token_logprobs": own, "top_logprobs": top}
        return written | {"text_offset": offsets}, offset

    def for_chat(
        self, token_ids: Sequence[int], positions: Sequence[Position], num_top: int
    ) -> dict[str, Any]:
        return {"content": _entries(self._entry, token_ids, positions, num_top)}

    def _num_characters(self, token_id: int) -> int:
        """A character that spans several tokens counts for the one with its first byte."""
        spelling = self._tokenizer.token_bytes(token_id) if self._tokenizer else b""
        return len(spelling.translate(None, _LATER_BYTES))

    def _by_name(self, position: Position) -> dict[str, float]:
        """Where tokens read alike, as pieces of characters do, the likeliest one counts."""
        by_name: dict[str, float] = {}
        for token_id, logprob in _likeliest_first(position):
            by_name.setdefault(self._name(token_id), _floored(logprob))
        return by_name

    def _entry(self, token_id: int, logprob: Logprob) -> dict[str, Any]:
        spelling = list(self._tokenizer.token_bytes(token_id)) if self._tokenizer else None
        return {"token": self._name(token_id), "logprob": _floored(logprob), "bytes": spelling}

    def _name(self, token_id: int) -> str:
        if self._as_ids or not self._tokenizer:
            return f"token_id:{token_id}"
        return self._tokenizer.token_text(token_id)


def for_token_ids(
    token_ids: Sequence[int], positions: Sequence[Position], num_top: int
) -> dict[str, Any]:
    def entry(token_id: int, logprob: Logprob) -> dict[str, Any]:
        return {"token_id": token_id, "logprob": _floored(logprob), "rank": logprob.rank}

    return {"content": _entries(entry, token_ids, positions, num_top)}


def for_prompt(positions: PromptLogprobs | None) -> list[dict[str, Any] | None] | None:
    """vLLM's own field, `prompt_logprobs`."""
    if positions is None:
        return None
    return [
        {
            str(i): {"logprob": _floored(x), "rank": x.rank, "decoded_token": x.decoded_token}
            for i, x in position.items()
        }
        if position
        else None
        for position in positions
    ]


def _entries(
    entry: Callable[[int, Logprob], dict[str, Any]],
    token_ids: Sequence[int],
    positions: Sequence[Position],
    num_top: int,
) -> list[dict[str, Any]]:
    entries = []
    for token_id, position in zip(token_ids, positions, strict=True):
        likeliest = _likeliest_first(position)[: None if num_top == -1 else num_top]
        top = [entry(*each) for each in likeliest]
        entries.append(entry(token_id, position[token_id]) | {"top_logprobs": top})
    return entries


def _likeliest_first(position: Position) -> list[tuple[int, Logprob]]:
    return sorted(position.items(), key=lambda item: (-item[1].logprob, item[1].rank))


def _floored(logprob: Logprob) -> float:
    return max(logprob.logprob, _FLOOR)
