"""What backends and families use, as lines of text. As a module, it records additions in api.txt.

The lines are cut so that a compatible change only adds some. A field with a default, a value of a
`Literal`, or an optional parameter of something that backends only call, has a line of its own. A
method that they may override is one line, and so is a named tuple, as they unpack it.
"""

import ast
import inspect
import re
import sys
import textwrap
from pathlib import Path

import ferrule.backend
import ferrule.conformance
import ferrule.models

SNAPSHOT = Path(__file__).with_name("api.txt")
_LITERAL = r"Literal\[(.*?)\]"
# A family is handed these objects, and what only the core does with them may change.
_CORES_OWN = re.compile(
    r"ferrule\.models\.("
    r"(Family|Llama)\W+(build_image_encoder|can_be_|check_setup|outline|record|scheme)"
    r"|Loader\W+(__init__|add_cache|checkpoint|recording)"
    r"|Matrix\W+(is |bias|columns|format|origin|weight|with_bias|zeros)"
    r"|ModelConfig\W+(__init__|choices|load|nulls|with_defaults)"
    r"|Rotary\W+(cos_sin|switch)"
    r"|Traced\W+(__init__|apply|recording|value))"
)
_NEVER_SUBCLASSED = re.compile(
    r".*\.(Buckets|Fusion|Layout|Loader|Matrix|ModelConfig|StepFunction|StepLimits|Traced)"
)


def recorded():
    return set(SNAPSHOT.read_text().splitlines()) if SNAPSHOT.exists() else set()


def current():
    return {
        line
        for package in (ferrule.backend, ferrule.conformance, ferrule.models)
        for name in package.__all__
        for line in describe(f"{package.__name__}.{name}", getattr(package, name))
        if not _CORES_OWN.match(line)
    }


def describe(path, value):
    if inspect.isfunction(value):
        yield from _callable(path, _parse(value))
    elif inspect.isclass(value) and value.__module__.startswith("ferrule."):
        for owner in value.__mro__:
            if owner.__module__.startswith("ferrule."):
                heading, *members = describe_class(path, _parse(owner))
                yield from [heading] * (owner is value) + members
    else:
        yield f"{path} = {value!r}" if isinstance(value, int | float | str) else path


def describe_class(path, tree):
    fields = [node for node in tree.body if isinstance(node, ast.AnnAssign)]
    bases = ", ".join(map(ast.unparse, tree.bases))
    kind = " ".join(f"@{ast.unparse(decorator)}" for decorator in tree.decorator_list)
    needed = [node.target.id for node in fields if node.value is None or bases == "NamedTuple"]
    if "kw_only=True" in kind:
        needed.sort()
    yield f"{path} is class({bases}) {kind} needing {needed}".replace("  ", " ")
    for node in tree.body:
        if isinstance(node, ast.AnnAssign | ast.Assign):
            if not (text := ast.unparse(node)).startswith("_"):
                yield f"{path}.{re.sub(_LITERAL, 'Literal', text)}"
                for values in re.findall(_LITERAL, text):
                    name = text.partition(":")[0]
                    yield from (f"{path}.{name} may be {value}" for value in values.split(", "))
        elif isinstance(node, ast.FunctionDef) and node.name == "__init__":
            yield from _callable(f"{path}.__init__", node)
            for part in ast.walk(node):
                is_set = isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store)
                if is_set and not part.attr.startswith("_"):
                    yield f"{path}().{part.attr}"
        elif isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            marks = "".join(f" @{ast.unparse(decorator)}" for decorator in node.decorator_list)
            if _NEVER_SUBCLASSED.fullmatch(path) and not marks:
                yield from _callable(f"{path}.{node.name}", node)
            else:
                yield f"{path}.{node.name}({ast.unparse(node.args)}){_returns(node)}{marks}"


def _callable(path, node):
    args = node.args
    positional = [*args.posonlyargs, *args.args]
    num_needed = len(positional) - len(args.defaults)
    for index, default in enumerate(args.defaults, num_needed):
        yield f"{path} takes [{index}] {ast.unparse(positional[index])} = {ast.unparse(default)}"
    needed = [ast.unparse(each) for each in positional[:num_needed]]
    needed.append(f"*{ast.unparse(args.vararg) if args.vararg else ''}")
    for keyword, default in zip(args.kwonlyargs, args.kw_defaults, strict=True):
        if default is None:
            needed.append(ast.unparse(keyword))
        else:
            yield f"{path} takes {ast.unparse(keyword)} = {ast.unparse(default)}"
    yield f"{path}({', '.join(needed).removesuffix('*').removesuffix(', ')}){_returns(node)}"


def _returns(node):
    return f" -> {ast.unparse(node.returns)}" if node.returns else ""


def _parse(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


if __name__ == "__main__":
    if lost := recorded() - current():
        sys.exit("\n".join(["Only additions are recorded, and these are gone:", *sorted(lost)]))
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(current())))
