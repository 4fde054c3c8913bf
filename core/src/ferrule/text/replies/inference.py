"""Working out a format of calls from one example, which a chat template has written."""

import json
import re
from contextlib import suppress
from itertools import takewhile
from typing import Any

from .formats import SLOT, CallFormat, Envelope, Json, Literals, Tagged

NAMES = ("probe_first", "probe_second")
KEYS = ("key_a", "key_b", "key_c")
ARGUMENTS: tuple[dict[str, Any], ...] = (
    dict(zip(KEYS, ("value_a", "value_b", 7351), strict=True)),
    {KEYS[0]: "value_d"},
)
IDS = ("probe0001", "probe0002")  # Mistral's templates take nine letters and digits

_Arguments = Json | Envelope | Tagged | Literals
_COUNTER = re.compile("|".join(IDS) + r"|(?<![\w.])\d+(?![\w.])")
_OPEN_TAG = re.compile(r"<[^<>]*\Z")
_MARKER = re.compile(r"[<\[][^\s]{3}|\w{4}")


def infer_calls(reply: str) -> CallFormat | None:
    """`reply` has the first of the calls above, or both, and nothing before or after them."""
    with suppress(ValueError):  # it lacks something that was looked for
        start, stop, arguments = _locate(reply, 0)
        opening, head = _at_first_slot(reply[:start].replace(NAMES[0], "{name}"))
        tail, separator, closing = reply[stop:], None, ""
        if NAMES[1] in reply:
            second_start, second_stop, _ = _locate(reply, 1, stop, arguments)
            between, _ = _at_first_slot(reply[stop:second_start].replace(NAMES[1], "{name}"))
            tail = common_start(between, reply[second_stop:]).rstrip()
            separator, closing = between[len(tail) :], reply[second_stop + len(tail) :]
        if tail.strip() or isinstance(arguments, Json | Envelope):
            return CallFormat(
                opening=opening.lstrip("\n"),
                head=head,
                arguments=arguments,
                tail=tail,
                separator=separator,
                closing=closing,
                is_bare=not _MARKER.search(opening),
            )
    return None


def common_start(first: str, second: str) -> str:
    """Return what two texts begin with, but for half a tag."""
    return _OPEN_TAG.sub("", _shared_start(first, second))


def _shared_start(first: str, second: str) -> str:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return "".join(character for character, _ in pairs)


def _locate(
    reply: str, index: int, after: int = 0, known: _Arguments | None = None
) -> tuple[int, int, _Arguments]:
    """Find where a call's arguments begin and end, and how they are written."""
    name, values = NAMES[index], ARGUMENTS[index]
    first_key = reply.index(KEYS[0], after)
    for brace in re.finditer("{", reply[after:first_key]):
        with suppress(ValueError):
            found, stop = json.JSONDecoder().raw_decode(reply, start := after + brace.start())
            if found == values:
                return start, stop, Json()
            if name in found.values() and values in found.values():
                keys = [next(k for k in found if found[k] == wanted) for wanted in (name, values)]
                id_key = next((key for key in found if key.endswith("id")), None)
                return start, stop, Envelope(keys[0], keys[1], id_key, id_key == next(iter(found)))
    pairs = known if isinstance(known, Tagged | Literals) else _pairs(reply)
    last_key, last = list(values.items())[-1]
    stop = reply.index(str(last), first_key) + len(str(last))
    if isinstance(pairs, Tagged):
        stop += len(pairs.after.replace("{key}", last_key))
    elif isinstance(last, str):
        stop += len(pairs.quote or '"')
    return first_key - pairs.before.index("{key}"), stop, pairs


def _pairs(reply: str) -> Tagged | Literals:
    """Describe arguments that are written one by one, from the text between the first call's."""
    marks = [NAMES[0], *(str(each) for pair in ARGUMENTS[0].items() for each in pair)]
    if not (found := re.search("(.*?)".join(marks) + "(.*)", reply, re.DOTALL)):
        raise ValueError("the arguments are not in order")
    to_key, to_string, to_next_key, _, _, to_number, _ = found.groups()
    if to_string != to_number and to_string.startswith(to_number):
        quote = to_string.removeprefix(to_number)
        separator = to_next_key.removeprefix(quote)
        return Literals("{key}" + to_number, separator, None if quote in "'\"" else quote)
    if to_string != to_number:
        pairs = zip(*(re.split(r"(\w+)", each) for each in (to_string, to_number)), strict=True)
        to_string = "".join(one if one == other else "{type}" for one, other in pairs)
    shared = _shared_start(to_key[::-1], to_next_key[::-1])[::-1]
    lead = re.sub(r"\A[^<]*?>|\A(?=\s)", "", shared).lstrip()
    between = to_next_key.removesuffix(lead).replace(KEYS[0], "{key}")
    if not (after := between.rstrip()):
        raise ValueError("nothing ends a value")
    return Tagged(f"{lead}{{key}}{to_string}", after, between[len(after) :])


def _at_first_slot(text: str) -> tuple[str, str]:
    pattern = _COUNTER.sub("{any}", text)
    cut = found.start() if (found := SLOT.search(pattern)) else len(pattern)
    return pattern[:cut], pattern[cut:]
