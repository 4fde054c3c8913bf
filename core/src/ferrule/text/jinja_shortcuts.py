"""Shortcuts through Jinja's sandbox, for what a chat template does to every message.

None changes a result, or lets a template do more. All that is unusual takes the sandbox's own way.
"""

from types import BuiltinMethodType
from typing import Any

from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))


def with_shortcuts(sandbox: Any) -> Any:
    """Return a faster copy of transformers' sandbox."""
    environment = sandbox.overlay()
    look_up, judge, call = environment.getattr, environment.is_safe_attribute, environment.call
    safe: set[tuple[type, str]] = set()  # only an attribute's name and its owner's type count

    def is_safe(owner: object, name: str, value: object) -> bool:
        if verdict := judge(owner, name, value):
            safe.add((type(owner), name))
        return verdict

    def get(owner: Any, name: str) -> Any:
        kind = type(owner)
        if kind is dict and name not in _DICT_ATTRIBUTES:  # the sandbox would try it as one first
            return owner[name] if name in owner else environment.undefined(None, owner, name)
        if (kind, name) in safe and (value := getattr(owner, name, safe)) is not safe:
            return value
        return look_up(owner, name)

    def call_directly(context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is not BuiltinMethodType:  # only others can be marked, or take a context
            return call(context, function, *args, **kwargs)
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return function(*args, **kwargs)

    environment.getattr, environment.is_safe_attribute = get, is_safe
    environment.call = call_directly
    environment.globals = environment.globals | {"namespace": _Namespace}
    return environment


class _Namespace(Namespace):
    """Its values are plain attributes, which take no Python to read."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name[:1] == "_":
            raise SecurityError(f"a namespace cannot have the private attribute {name!r}")
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"
