"""What a chat template takes, found by trying it once on small conversations."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from .escaping import ControlTokens
from .messages import MENDS, Content, Message, as_parts, as_text, joined, text_part
from .repairs import Repairs, Tool
from .replies.known import THINK
from .tokenizer import Tokenizer

if TYPE_CHECKING:
    from .tilers import Tiler

_INSTRUCTIONS = ("system", "developer")
_CALL = "assistant with a call"
_EXCHANGE = ("user", "assistant", "user")
_TOOL_USE = ("user", _CALL, "tool")
# The shortest conversation that has each role.
_SETTINGS = {
    "system": ("system", "user"),
    "developer": ("developer", "user"),
    "user": ("user",),
    "assistant": _EXCHANGE,
    _CALL: _TOOL_USE,
    "tool": _TOOL_USE,
}

_MAX_CACHED = 16
_MARK = "ferrule-probe"
_PRINTED_MARK = re.compile(f"""text\\\\?["']: ?\\\\?["']{_MARK}""")
_CALL_ID = "probe0000"  # Mistral's templates take nine letters and digits
_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "", "parameters": _PARAMETERS},
}
_TOOL_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": {}}}


class ChatTemplate:
    def __init__(
        self, tokenizer: Tokenizer, source: str, has_tools: bool, tiler: "Tiler | None"
    ) -> None:
        self._tokenizer, self._source, self._has_tools = tokenizer, source, has_tools
        self._reads, self._shows = cache(self._try_content), cache(self._try_roles)
        # OpenAI's newer name for "system". Many templates drop a role that they do not know.
        self._developer = "developer" if re.search("['\"]developer['\"]", source) else "system"
        self.mend: Callable[[Message], Message] = dict
        """What it takes for the template to accept an earlier call."""
        for mend in (dict, *MENDS, dict):
            self.mend = mend
            if self._probe(_TOOL_USE):
                break
        self.repairs = Repairs(self._try_chat, has_tools=has_tools)
        image = [{"type": "image"}, text_part(_MARK)]
        self.places_images = bool(tiler and tiler.placeholders(self._probe(["user"], [image])))
        """Whether it writes an image part's placeholder itself."""
        placeholders = tiler.placeholder_starts if tiler else ()
        self.control_tokens = ControlTokens(tokenizer, self._control_tokens(), placeholders)

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, source: str, has_tools: bool, tiler: "Tiler | None"
    ) -> "ChatTemplate":
        """Return the template from the tokenizer's cache, or try it out."""
        known, key = tokenizer.chat_templates, (source, has_tools, tiler)
        if (template := known.get(key)) is None:
            if len(known) >= _MAX_CACHED:  # requests may bring their own
                known.clear()
            template = known[key] = cls(tokenizer, *key)
        return template

    @property
    def reads_only_parts(self) -> bool:
        return not self._reads("user", None) and self._reads("user", 1)

    def with_known_roles(self, conversation: Sequence[Message]) -> list[Message]:
        """Make a user's turn of each system message that the template would refuse, drop or hoist.

        It stays in its place, so the prompt of an earlier turn is still a prefix of this one. A
        tool's result becomes one too, for a template that knows nothing of tools.
        """
        known: list[Message] = []
        shared: dict[int, list[Content]] = {}  # by the index of a turn that holds several messages
        follows_moved = False
        for message in conversation:
            role = self._developer if message["role"] == "developer" else message["role"]
            is_moved = role in _INSTRUCTIONS and not self._takes_instructions(role, known)
            is_moved = is_moved or (role == "tool" and self._hides_results)
            role = "user" if is_moved else role
            follows_tool = bool(known) and known[-1]["role"] == "tool"  # agents add reminders there
            may_join = role == "user" and known and (is_moved or follows_moved or follows_tool)
            must_join = is_moved and follows_tool and self._forgets_reasoning
            if must_join or (may_join and self._refuses_user_after(known[-1]["role"])):
                shared.setdefault(len(known) - 1, [known[-1]["content"]]).append(message["content"])
            else:
                known.append({**message, "role": role})
            follows_moved = is_moved
        for index, contents in shared.items():
            known[index] = {**known[index], "content": joined(contents)}
        return known

    def readable(self, message: Message) -> Content:
        """Return the content as it was sent if the template reads that, or else in a form it does.

        Many templates loop over the parts of one role, and print those of another.
        """
        content, role = message["content"], _CALL if "tool_calls" in message else message["role"]
        role = role if role in _SETTINGS else ""
        if isinstance(content, str) and self._reads(role, None):
            return content
        if any(part["type"] == "image" for part in as_parts(content)):
            return content
        if not isinstance(content, str) and content and self._reads(role, 2):
            if "tool_reference" in self._source:
                return content
            return [
                part if part["type"] == "text" else text_part(as_text([part])) for part in content
            ]
        if self._reads(role, None) or not (self._reads(role, 1) or self.reads_only_parts):
            return as_text(content)
        return [] if content == [] else [text_part(as_text(content))]

    def _takes_instructions(self, role: str, earlier: Sequence[Message]) -> bool:
        before = tuple(each["role"] for each in earlier[:1] if each["role"] in _INSTRUCTIONS)
        if earlier and earlier[-1]["role"] not in _INSTRUCTIONS:
            before += ("user", "assistant")
        return self._shows((*before, role, "user")) or not self._shows(_EXCHANGE)

    def _refuses_user_after(self, role: str) -> bool:
        if role not in ("user", "tool"):
            return False
        return self._shows(_SETTINGS[role]) and not self._shows((*_SETTINGS[role], "user"))

    @cached_property
    def _hides_results(self) -> bool:
        return "tool" not in self._source and self._shows(_EXCHANGE) and not self._shows(_TOOL_USE)

    @cached_property
    def _forgets_reasoning(self) -> bool:
        """Whether a user's turn takes the reasoning out of the calls before it."""
        during, after = (self._probe(x, reasoning=_MARK) for x in (_TOOL_USE, (*_TOOL_USE, "user")))
        return _MARK in during and _MARK not in after

    def _control_tokens(self) -> frozenset[str]:
        """List the special tokens, and the other added tokens that part one turn from the next.

        DeepSeek's turn markers, for one, are not flagged as special.
        """
        settings = (_EXCHANGE, _SETTINGS["system"])
        plain = "".join(self._probe(roles, without_tools=True) for roles in settings)
        return frozenset(
            token.content
            for token in self._tokenizer.wrapped.added_tokens_decoder.values()
            if (token.special and token.content.strip())
            or (_is_tag(token.content) and token.content in plain)
        )

    def _try_content(self, role: str, num_parts: int | None) -> bool:
        """Say whether the role's content shows as text, in so many parts or as a string."""
        if not role:
            return False
        roles, marks = _SETTINGS[role], [f"{_MARK}-{number}" for number in range(num_parts or 1)]
        content = marks[0] if num_parts is None else [*map(text_part, marks)]
        text = self._probe(roles, [content if each == role else None for each in roles])
        return all(mark in text for mark in marks) and not _PRINTED_MARK.search(text)

    def _try_roles(self, roles: tuple[str, ...]) -> bool:
        """Say whether every message of such a conversation shows, and none before a reply that it
        follows.
        """
        text = self._probe(roles)
        if "assistant" in roles:
            reply = roles.index("assistant")
            later = text.partition(f"turn-{reply}")[2]
            if not all(f"turn-{i}" in later for i in range(reply + 1, len(roles))):
                return False
        return all(f"turn-{i}" in text for i, role in enumerate(roles) if role != _CALL)

    def _probe(
        self,
        roles: Sequence[str],
        contents: Sequence[Content | None] = (),
        *,
        without_tools: bool = False,
        reasoning: str = "",
    ) -> str:
        """Render a conversation, or give "" if the template refuses. A content may be left out."""
        messages = []
        for index, role in enumerate(roles):
            content = contents[index] if contents else None
            if content is None:
                text = f"turn-{index}"
                content = [text_part(text)] if self.reads_only_parts else text
            message: dict[str, Any] = {"role": role, "content": content}
            if role == _CALL:
                message |= {"role": "assistant", "tool_calls": [_TOOL_CALL]}
                if reasoning:
                    message |= {"reasoning": reasoning, "reasoning_content": reasoning}
            elif role == "tool":
                message |= {"tool_call_id": _CALL_ID, "name": "f"}
            messages.append(self.mend(message))
        return self._apply(messages, [_TOOL] if self._has_tools and not without_tools else None)

    def _try_chat(self, messages: list[Message], tools: list[Tool] | None) -> str:
        mended = map(self.mend, self.with_known_roles(messages))
        return self._apply([{**each, "content": self.readable(each)} for each in mended], tools)

    def _apply(self, messages: Sequence[Message], tools: Sequence[Tool] | None) -> str:
        with suppress(Exception):  # a template is a program, and can raise anything
            return self._tokenizer.wrapped.apply_chat_template(
                messages, tools=tools, chat_template=self._source, tokenize=False
            )
        return ""


def _is_tag(token: str) -> bool:
    return bool(re.fullmatch(r"[<\[].+[>\]]", token)) and token not in THINK
