"""The regular expressions of schemas, which are JavaScript's. Masks take those of Rust."""

import re

from ..work import SCHEMAS, count_steps

_TOKEN = re.compile(
    r"\\[pPux]\{\w*+=?\w*+\}|\\.|\[\^?(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|\{\d++(?:,\d*+)?\}|.",
    re.DOTALL,
)
_BACK_REFERENCE = re.compile(r"\\[1-9k]")


def without_assertions(pattern: str) -> str:
    """Leave out what no mask can follow, so that the pattern matches all that it did and more."""
    kept, depth = [], 0  # within a look-around
    for token in _tokens(pattern):
        if _BACK_REFERENCE.fullmatch(token):
            return ""
        if token.startswith("(") and (depth or token != "("):
            depth += 1
        elif depth:
            depth -= token == ")"
            kept += ["(?:)"] * (not depth)
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    return "".join(kept)


def as_whole_match(pattern: str) -> str | None:
    """Return the same for a whole text, with no anchors. None if it has any but at its ends."""
    tokens, depth = _tokens(pattern), 0
    has_start, has_end = tokens[:1] == ["^"], tokens[-1:] == ["$"]
    inner = tokens[has_start : len(tokens) - has_end]
    for token in inner:
        depth += token.startswith("(") - (token == ")")
        if token in ("^", "$") or (token == "|" and not depth and (has_start or has_end)):
            return None
    before, after = ("" if is_anchored else "(?s:.*)" for is_anchored in (has_start, has_end))
    return f"{before}(?:{''.join(inner)}){after}"


def unrolled_size(pattern: str) -> int:
    """Count its parts with each counted repeat written out, as the `regex` package does."""
    sizes, last = [0], 0  # of each open group, and of the part that a repeat would apply to
    for token in _tokens(pattern):
        if token.startswith("("):
            sizes.append(0)
        elif token == ")" and len(sizes) > 1:
            last = sizes.pop() + 1
            sizes[-1] += last
        elif token[0] == "{" and token != "{":
            last = min(last * max(int(token[1:-1].partition(",")[0][:12]), 1), 2**62)
            sizes[-1] += last
        else:
            sizes[-1] += (last := 1)
    return sum(sizes)


def _tokens(pattern: str) -> list[str]:
    count_steps(SCHEMAS, len(pattern) // 2)
    return _TOKEN.findall(pattern)
