"""From a program that torch has exported to a function of JAX's arrays."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter, Node

from .dtypes import jax_dtype, to_numpy
from .operators import RESHAPES, RULES, Rule


def translate(
    program: ExportedProgram, rules: Mapping[str, Rule] = RULES
) -> Callable[..., tuple[Array, ...]]:
    program = _with_known_operators(program, rules.keys() | RESHAPES)
    specs = program.graph_signature.input_specs
    constants = [to_numpy(program.constants[spec.target]) for spec in specs if spec.target]

    def function(*inputs: Array) -> tuple[Array, ...]:
        arguments = *map(jnp.asarray, constants), *inputs
        return _Translator(program.graph_module, rules).run(*arguments, enable_io_processing=False)

    return function


def _with_known_operators(program: ExportedProgram, known: set[str]) -> ExportedProgram:
    """Torch breaks up those that have no rule. That is a second trace, which few models need."""
    if _unknown(program, known):
        table = torch.export.default_decompositions()
        unruled = {op: each for op, each in table.items() if str(op) not in known}
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of torch's code
            program = program.run_decompositions(unruled)
    if names := _unknown(program, known):
        raise NotImplementedError(
            f"the JAX backend cannot translate {', '.join(names)}; use another device"
        )
    return program


def _unknown(program: ExportedProgram, known: set[str]) -> list[str]:
    targets = {str(node.target) for node in program.graph.nodes if node.op == "call_function"}
    return sorted(targets - known)


class _Translator(Interpreter):
    """It runs a graph on JAX's tracers. Each result is given the dtype that torch found for it."""

    def __init__(self, module: GraphModule, rules: Mapping[str, Rule]) -> None:
        super().__init__(module)
        self._rules = rules

    def run_node(self, node: Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        name, expected = str(node.target), node.meta.get("val")
        if name in RESHAPES:
            return args[0].reshape(node.meta["val"].shape)
        result = self._rules[name](*args, **kwargs)
        if isinstance(expected, tuple | list):
            return [_conform(node, *pair) for pair in zip(result, expected, strict=True)]
        return result if expected is None else _conform(node, result, expected)


def _conform(node: Node, array: Array, expected: torch.Tensor) -> Array:
    assert jnp.shape(array) == expected.shape, f"{node.format_node()} gave {jnp.shape(array)}"
    return jnp.asarray(array, jax_dtype(expected.dtype))
