"""The grammar of a reply with tool calls, in the model's own format."""

import json
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any

from ..schemas.masks import for_mask
from ..schemas.structure import Schema
from .arguments_grammar import ArgumentsGrammar
from .formats import CallFormat, Envelope, Json, Literals, ReplyFormat, Tagged, words
from .lark import ANYTHING, LarkWriter, Part, Rule, regex, without
from .thinking import MAX_NEWLINES, Thinking

_SPACES = r"/\s*/"
_ANY_OBJECT: Schema = for_mask({"type": "object"}).schema


def preamble_rules(format: ReplyFormat, thinking: Thinking, lark: LarkWriter) -> str:
    """Write Lark whose rule `thinking` is all that may come before a constrained answer."""
    parts = [_thinking(format, thinking, lark, ANYTHING)]
    parts += [lark.rule(lark.exact(format.text.opening))] if format.text else []
    return lark.text("thinking", " ".join(parts)) if any(parts) else ""


class CallGrammar:
    """Writes one grammar. `tools` has the schemas as masks take them, or None for any arguments."""

    def __init__(
        self,
        format: ReplyFormat,
        thinking: Thinking,
        tools: Mapping[str, Schema | None],
        lark: LarkWriter,
        *,
        is_parallel: bool,
    ) -> None:
        self._format, self._thinking, self._lark = format, thinking, lark
        self._tools = {name: schema or _ANY_OBJECT for name, schema in tools.items()}
        self._is_parallel = is_parallel
        self._arguments = cache(self._write_arguments)
        self._marked = [each for each in format.calls if not each.is_bare]
        self._bare = [each for each in format.calls if each.is_bare]

    def forced(self, answer: Schema | None = None) -> str:
        """The reply is calls, or else JSON that fits `answer`."""
        lark, text = self._lark, self._format.text
        choices = [self._after(lark.pattern(" "), each) for each in self._marked]
        choices += map(self._bare_calls, self._bare)
        if text and text.closing:  # some models always open an answer
            empty = lark.exact(text.opening + words(text.closing)[0] + self._format.restart)
            choices = [f"{lark.rule(empty)}? {lark.choice(choices)}"]
        if answer is not None:
            choices.append(
                lark.rule([*lark.exact(text.opening if text else ""), lark.json(answer)])
            )
        return self._whole(lark.choice(choices))

    def free(self) -> str:
        """The reply is any text, but a call that has opened must go on as one."""
        lark, format = self._lark, self._format
        closing = words(format.text.closing) if format.text else []
        markers = [*self._triggers, *closing, *filter(None, [format.restart])]
        text = [lark.terminal(" & ".join([without(markers), *self._not_bare_starts()]))]
        bare = [*map(self._bare_calls, self._bare), *self._other_json()]
        openings = [lark.rule(lark.pattern(each.rstrip())) for each in format.text_openings]
        start = f"{lark.choice(openings)}?" if openings else ""
        steps = [self._after(text, each) for each in self._marked]
        steps += (lark.rule([*text, *lark.exact(word)]) for word in closing)
        last: list[str] = [lark.rule(text)]
        if format.restart:
            restart = lark.rule([*text, *lark.exact(format.restart)])
            steps.append(f"{restart} {start}")
            last += (f"{restart} {each}" for each in bare)
        repeated = f"{lark.choice(steps)}*" if steps else ""
        return self._whole(lark.choice([*bare, f"{start} {repeated} {lark.choice(last)}"]))

    @property
    def _triggers(self) -> list[str]:
        return [each.trigger for each in self._marked]

    def _whole(self, answer: str) -> str:
        """A model may also go from its thinking straight to a call."""
        lark, format = self._lark, self._format
        if not format.reasoning or self._thinking is Thinking.OVER:
            return lark.text("start", f"{_restart(format, lark)} {answer}")
        thought = lark.terminal(without([format.reasoning.closing, *self._triggers]))
        opening = [] if self._thinking is Thinking.BEGUN else lark.pattern(format.reasoning.opening)
        choices = [f"{_thinking(format, self._thinking, lark, thought)} {answer}"]
        choices += (f"{lark.rule(opening)} {self._after([thought], x)}" for x in self._marked)
        return lark.text("start", " | ".join(choices))

    def _after(self, text: list[Part], format: CallFormat) -> str:
        """Write calls that follow some text, which is one lexeme with their trigger."""
        lark = self._lark
        rest = format.opening.lstrip().removeprefix(format.trigger)
        return f"{lark.rule([*text, *lark.exact(format.trigger)])} {self._calls(format, rest)}"

    def _bare_calls(self, format: CallFormat) -> str:
        return self._calls(format, format.opening)

    def _calls(self, format: CallFormat, lead: str) -> str:
        lark, more = self._lark, ""
        tail = lark.pattern(format.tail, is_last=True)
        if self._is_parallel and format.separator is not None:
            more = f"{self._call(format, format.separator, tail)}*"
        closing = lark.rule(lark.pattern(format.closing, is_last=True))
        return lark.choice([f"{self._call(format, lead, tail)} {more} {closing}"])

    def _call(self, format: CallFormat, lead: str, tail: list[Part]) -> str:
        lark, arguments = self._lark, format.arguments
        if isinstance(arguments, Envelope):
            calls = Rule(lark.choice(map(lark.json, _envelopes(self._tools, arguments))))
            return lark.rule([*lark.pattern(lead + format.head, name="f"), calls, *tail])
        choices = []
        for name, schema in self._tools.items():
            if isinstance(arguments, Json):
                head, body = lark.pattern(lead + format.head, name=name), lark.json(schema)
            else:  # the whitespace after the head goes with each argument
                head = lark.pattern((lead + format.head).rstrip(), name=name)
                body = self._arguments(arguments, name, format.head[-1].isspace())
            choices.append(lark.rule([*head, body]))
        return lark.rule([Rule(lark.choice(choices)), *tail])

    def _write_arguments(self, format: Tagged | Literals, name: str, is_spaced: bool) -> Rule:
        return ArgumentsGrammar(self._lark).rule(format, self._tools[name], is_spaced=is_spaced)

    def _not_bare_starts(self) -> list[str]:
        """Write what keeps a text from beginning as a call does."""
        starts = []
        for format in self._bare:
            for name in self._tools:
                head = self._lark.pattern((format.opening + format.head).rstrip(), name=name)
                plain = self._lark.leading_text(head)
                if len(plain) == len(head) and isinstance(format.arguments, Json | Envelope):
                    plain.append(regex(r"\s*\{"))
                starts += [" ".join(plain)] * bool(plain)
        listed = " | ".join(dict.fromkeys(starts))
        return [f"~({_SPACES} ({listed}) {ANYTHING})"] if starts else []

    def _other_json(self) -> list[str]:
        """Where a call is a bare object, any other object is an answer."""
        for format in self._bare:
            if isinstance(format.arguments, Envelope) and not (format.opening + format.head):
                others = {"properties": {format.arguments.name_key: False}}
                return [self._lark.json(_ANY_OBJECT | others)]
        return []


def _thinking(format: ReplyFormat, thinking: Thinking, lark: LarkWriter, thought: str) -> str:
    if not format.reasoning or thinking is Thinking.OVER:
        return _restart(format, lark)
    opening, closing = format.reasoning
    thought = lark.terminal(without([closing])) if thought == ANYTHING else thought
    ending = lark.rule([thought, *lark.exact(closing)])
    layout = lark.rule([regex(rf"\n{{1,{MAX_NEWLINES}}}")])
    rest = f"{ending} {lark.rule(lark.exact(format.restart)) or layout + '?'}"
    if thinking is Thinking.BEGUN:
        return rest
    return f"{_restart(format, lark)} ({lark.rule(lark.exact(opening))} {rest})?"


def _restart(format: ReplyFormat, lark: LarkWriter) -> str:
    """Some prompts leave it to the model to begin its first message."""
    return f"{lark.rule(lark.exact(format.restart))}?" if format.restart else ""


def _envelopes(tools: Mapping[str, Schema], envelope: Envelope) -> list[Schema]:
    """Make one schema of all the tools that share llguidance's options, which count at the top."""
    groups = defaultdict(list)
    for index, (name, arguments) in enumerate(tools.items()):
        # With an `$id` (once `id`), the arguments' references still start from their own root.
        own_root = dict.fromkeys(("$id", "id"), f"https://ferrule.invalid/{index}") | arguments
        properties: dict[str, Any] = {envelope.name_key: {"const": name}}
        properties[envelope.arguments_key] = own_root
        call = {"type": "object", "required": list(properties), "additionalProperties": False}
        if envelope.id_key:
            call_id = {envelope.id_key: {"type": "string", "maxLength": 40}}
            properties = call_id | properties if envelope.is_id_first else properties | call_id
        groups[json.dumps(arguments.get("x-guidance"))].append(call | {"properties": properties})
    return [{"anyOf": calls, "x-guidance": json.loads(key)} for key, calls in groups.items()]
