"""Dataclasses of options. A field carries its check and its help, for Python and flags alike."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ferrule.text import checks

Check = Callable[[str, Any], Any]
"""Takes an option's name and value; returns the value in its normal form, or raises."""

Alias = Callable[[str, Any, dict[str, Any]], None]
"""Takes an argument's name and value, and changes the other arguments to the same effect."""

_Class = TypeVar("_Class", bound=type)


def option(default: Any, check: Check, help: str, *, secret: bool = False) -> Any:
    return dataclasses.field(
        default=default, repr=not secret, metadata={"check": check, "help": help}
    )


def unsupported_option(default: Any, feature: str, *also_neutral: Any) -> Any:
    """An option of a feature that Ferrule lacks. It takes only values that ask for nothing."""
    return option(default, only_neutral(feature, default, *also_neutral), "")


def only_neutral(feature: str, *neutral: Any) -> Check:
    def check(name: str, value: Any) -> Any:
        is_plain = isinstance(value, int | float | str | list | dict)
        if value is not None and not (is_plain and value in neutral):
            raise checks.unsupported(name, value, feature)
        return value

    return check


def refused(feature: str, names: str, *neutral: Any) -> dict[str, Check]:
    """For each of `names`, a check that takes only None and the `neutral` values."""
    return dict.fromkeys(names.split(), only_neutral(feature, *neutral))


def not_needed(reason: str, names: str) -> dict[str, Check]:
    """For each of `names`, a check that takes any value, and says why it has no effect."""

    def check(name: str, value: Any) -> None:
        if value is not None:
            warn(f"{name} is not needed: {reason}")

    return dict.fromkeys(names.split(), check)


def integer(low: int = -checks.INT64_MAX - 1, high: int = checks.INT64_MAX) -> Check:
    return functools.partial(checks.integer, low=low, high=high)


def number(low: float, high: float, *, above: bool = False) -> Check:
    return functools.partial(checks.number, low=low, high=high, above=above)


def choice(*choices: str) -> Check:
    return functools.partial(checks.choice, choices=choices)


def check_options(options: Any, *, keep_none: tuple[str, ...] = ()) -> None:
    """Put each field in its normal form. None stands for the default, except in `keep_none`."""
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if value is None and field.name not in keep_none:
            setattr(options, field.name, field.default)
        elif value is not None and value is not field.default:
            setattr(options, field.name, field.metadata["check"](field.name, value))


def vllm_keywords(
    *, unsupported: Mapping[str, Check], aliases: Mapping[str, Alias] = {}
) -> Callable[[_Class], _Class]:
    """Let a dataclass take keywords that are not its fields, and explain any unknown one.

    Each of `unsupported` is checked and dropped. Each of `aliases` becomes fields.
    """

    def decorate(cls: _Class) -> _Class:
        init = cls.__init__  # type: ignore[misc]
        fields = frozenset(inspect.signature(cls).parameters)

        @functools.wraps(init)
        def checked_init(self: Any, /, *args: Any, **keywords: Any) -> None:
            for name in [name for name in keywords if name not in fields]:
                value = keywords.pop(name)
                if name in unsupported:
                    unsupported[name](name, value)
                elif name in aliases:
                    if value is not None:
                        aliases[name](name, value, keywords)
                else:
                    hint = checks.did_you_mean(name, [*fields, *unsupported, *aliases])
                    raise TypeError(f"unknown argument {name!r}{hint}")
            init(self, *args, **keywords)

        cls.__init__ = checked_init  # type: ignore[misc]
        return cls

    return decorate


def warn(message: str) -> None:
    """Blame the user's own line, so that Python shows the warning once for it."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("ferrule."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FutureWarning, stacklevel=level)
