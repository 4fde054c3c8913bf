"""A Lark grammar as one regular expression, which is all that can constrain a JSON string.

A rule that begins or ends with itself becomes a repeat. Any other recursion is followed to a
limited depth, so the expression matches only sentences of the grammar, but not the deepest.
"""

import json
import re
from dataclasses import dataclass

from ..checks import InputError, show
from ..work import SCHEMAS, count_steps

_MAX_DEPTH = 8
_MAX_CHARS = 50_000
_TOKEN = re.compile(
    r"""[ \t\r]+|(?://|\#)[^\n]*|(
        "(?:\\.|[^"\\\n])*+"i? | /(?:\\.|[^/\\])++/[imsux]* | %?[A-Za-z_][\w.]*(?:-\w+)*
        | \{\d*,?\d*\} | ~\ *\d+(?:\ *\.\.\ *\d+)? | \.\. | -> | \n | .)""",
    re.VERBOSE,
)
_SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$#&~-]|[\x00-\x1f\x7f]")
_DECIMAL, _EXPONENT = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)", "[eE][+-]?[0-9]+"
_FLOAT = f"{_DECIMAL}(?:{_EXPONENT})?|[0-9]+{_EXPONENT}"
_NUMBERS = {"INT": "[0-9]+", "FLOAT": _FLOAT, "NUMBER": f"[0-9]+|{_FLOAT}"}
_COMMON = {
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?(?:{pattern})" for name, pattern in _NUMBERS.items()},
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "DECIMAL": _DECIMAL,
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": r"--[^\n]*",
}


@dataclass(frozen=True)
class _Name:
    name: str


@dataclass(frozen=True)
class _Group:
    choices: "_Choices"
    repeat: str = ""


_Item = str | _Name | _Group
"""A string is a regular expression."""
_Choices = list[list[_Item]]


class _TooLongError(Exception):
    pass


def lark_pattern(grammar: str) -> str:
    """Raises `InputError` for a grammar that is malformed, or too large."""
    try:
        reader = _Reader(grammar)
        pattern = None
        for depth in range(_MAX_DEPTH + 1):
            writer = _Writer(reader.rules, reader.ignored)
            try:
                pattern = writer.rule("start", depth)
            except _TooLongError:
                if pattern is None:
                    raise InputError(
                        f"it comes to over {_MAX_CHARS} characters; simplify it"
                    ) from None
                break
            if not writer.has_met_limit:
                break
    except RecursionError:
        raise InputError("it is nested too deeply; flatten it") from None
    if pattern is None:
        raise InputError("it has no sentence that ends")
    return pattern


def escape(text: str) -> str:
    """Write a text as a regular expression of Rust's."""
    return _SPECIAL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class _Reader:
    def __init__(self, grammar: str) -> None:
        self.rules: dict[str, _Choices] = {}
        self.ignored: _Choices = []
        self._tokens: list[str] = ["\n"]  # last first
        for token in reversed(list(filter(None, _TOKEN.findall(grammar)))):
            if token != "\n" or self._tokens[-1] not in ("\n", "|"):
                self._tokens.append(token)
        while self._tokens:
            if not self._take("\n"):
                self._statement()

    def _statement(self) -> None:
        if self._take("%ignore"):
            self.ignored += self._choices()
        elif self._take("%import"):
            self._import()
        else:
            _ = self._take("?") or self._take("!")
            name = self._next().partition(".")[0]  # a priority changes no sentence
            self._expect(":")
            self.rules[name] = self._choices()
        self._expect("\n")

    def _import(self) -> None:
        module, _, name = self._next().partition(".")
        names = {self._next() if self._take("->") else name: name} if name else {}
        while not name and (self._take("(") or self._take(",")):
            imported = self._next()
            names[imported] = imported
        self._take(")")
        for alias, name in names.items():
            if module != "common" or name not in _COMMON:
                raise InputError(f"{show(f'{module}.{name}')} cannot be imported; define it")
            self.rules[alias] = [[_COMMON[name]]]

    def _choices(self) -> _Choices:
        choices: _Choices = [[]]
        while self._tokens[-1] not in ("\n", ")", "]"):
            if self._take("|"):
                choices.append([])
            elif self._take("->"):
                self._next()
            else:
                choices[-1].append(self._repeated(self._item()))
        return choices

    def _item(self) -> _Item:
        token = self._next()
        if token in ("(", "["):
            choices = self._choices()
            self._expect(")" if token == "(" else "]")
            return _Group(choices, "?" * (token == "["))
        if token[0] == '"' and token != '"':
            if self._take(".."):
                return f"[{_string(token)}-{_string(self._next())}]"
            return f"(?i:{_string(token[:-1])})" if token[-1] == "i" else _string(token)
        if token[0] == "/" and token != "/":
            pattern, _, flags = token[1:].rpartition("/")
            return f"(?{flags}:{pattern})" if flags else pattern
        if not (token[0].isalpha() or token[0] == "_"):
            raise InputError(f"{show(token)} is not plain Lark")
        return _Name(token)

    def _repeated(self, item: _Item) -> _Item:
        token = self._tokens[-1]
        if token[0] == "~" and token != "~":
            token = "{" + token[1:].replace(" ", "").replace("..", ",") + "}"
        elif token not in ("?", "*", "+") and not (token[0] == "{" and token != "{"):
            return item
        self._tokens.pop()
        return _Group([[item]], token.replace("{,", "{0,"))

    def _next(self) -> str:
        if self._tokens[-1] == "\n":
            raise InputError("a line of it ends too soon")
        return self._tokens.pop()

    def _take(self, token: str) -> bool:
        return self._tokens[-1] == token and bool(self._tokens.pop())

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise InputError(f"it has {show(self._tokens[-1])} where {token!r} belongs")


class _Writer:
    """Each method gives None for what has no sentence within the depth."""

    def __init__(self, rules: dict[str, _Choices], ignored: _Choices) -> None:
        self.has_met_limit = False
        self._rules, self._open, self._written = rules, set[str](), dict[object, str | None]()
        self._gap = ""
        if ignored:
            self._gap = f"{self._choices(ignored, 0, '')}*"

    def rule(self, name: str, depth: int) -> str | None:
        if name not in self._rules:
            raise InputError(f"it does not define {show(name)}")
        if is_again := name in self._open:
            depth -= 1
        if depth < 0:
            self.has_met_limit = True
            return None
        if (name, depth) not in self._written:
            outer, self._open = self._open, {name} if is_again else self._open | {name}
            self._written[name, depth] = self._with_repeats(name, depth)
            self._open = outer
        return self._written[name, depth]

    def _with_repeats(self, name: str, depth: int) -> str | None:
        itself, gap = _Name(name), "" if _is_terminal(name) else self._gap
        before: _Choices = []
        middle: _Choices = []
        after: _Choices = []
        for items in self._rules[name]:
            if items[:1] == [itself]:
                after.append(items[1:])
            elif items[-1:] == [itself]:
                before.append(items[:-1])
            else:
                middle.append(items)
        repeated: list[_Item] = [_Group(before, "*"), _Group(middle), _Group(after, "*")]
        return self._sequence(repeated, depth, gap)

    def _choices(self, choices: _Choices, depth: int, gap: str) -> str | None:
        written = (self._sequence(items, depth, gap) for items in choices)
        possible = [each for each in written if each is not None]
        return _bounded(f"(?:{'|'.join(possible)})") if possible else None

    def _sequence(self, items: list[_Item], depth: int, gap: str) -> str | None:
        pattern = ""
        for item in items:
            if (part := self._item(item, depth, gap)) is None:
                return None
            pattern = _bounded(pattern + part)
        return pattern

    def _item(self, item: _Item, depth: int, gap: str) -> str | None:
        if isinstance(item, str):
            return f"(?:{item}){gap}"
        if isinstance(item, _Name):
            pattern = self.rule(item.name, depth)
            return pattern and pattern + gap * _is_terminal(item.name)
        if pattern := self._choices(item.choices, depth, gap):
            return pattern + item.repeat
        return "" if item.repeat.startswith(("?", "*", "{0")) else None


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


def _bounded(pattern: str) -> str:
    count_steps(SCHEMAS, 2 + len(pattern) // 128)
    if len(pattern) > _MAX_CHARS:
        raise _TooLongError
    return pattern


def _string(token: str) -> str:
    try:
        return escape(json.loads(re.sub(r"(\\\\)|\\x", lambda m: m[1] or r"\u00", token)))
    except (ValueError, TypeError):
        raise InputError(f"{show(token)} is not a valid string") from None
