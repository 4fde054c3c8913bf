"""From a step's export to StableHLO, for the platforms named. It needs no chip."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch.export import ExportedProgram
from torch.fx import Interpreter, Node

from ferrule.backend import StepFunction

from .dtypes import abstract, jax_dtype, to_numpy
from .operators import RESHAPES, RULES


def to_stablehlo(step: StepFunction, platforms: Sequence[str] = ("cpu",)) -> bytes:
    program = _with_known_operators(step.export())
    specs = program.graph_signature.input_specs
    constants = [to_numpy(program.constants[spec.target]) for spec in specs if spec.target]

    def function(*inputs: Array) -> tuple[Array, ...]:
        arguments = *map(jnp.asarray, constants), *inputs
        return _Translator(program.graph_module).run(*arguments, enable_io_processing=False)

    packed = jax.ShapeDtypeStruct((step.upload_size,), jnp.int32)
    buffers = map(abstract, step.signature.inputs.values())
    with jax.default_matmul_precision("highest"):  # or a TPU would round float32 to bfloat16
        exported = jax.export.export(jax.jit(function), platforms=platforms)(packed, *buffers)
    return bytes(exported.serialize())


def _with_known_operators(program: ExportedProgram) -> ExportedProgram:
    """Torch breaks up those that have no rule. That is a second trace, which few models need."""
    if _unknown(program):
        table = torch.export.default_decompositions()
        unruled = {op: each for op, each in table.items() if not _is_known(op)}
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of torch's code
            program = program.run_decompositions(unruled)
    if names := _unknown(program):
        raise NotImplementedError(
            f"the JAX backend cannot translate {', '.join(names)}; use another device"
        )
    return program


def _unknown(program: ExportedProgram) -> list[str]:
    targets = {node.target for node in program.graph.nodes if node.op == "call_function"}
    return sorted(str(target) for target in targets if not _is_known(target))


def _is_known(operator: Any) -> bool:
    return str(operator) in RULES or str(operator) in RESHAPES


class _Translator(Interpreter):
    """It runs a graph on JAX's tracers. Each result is given the dtype that torch found for it."""

    def run_node(self, node: Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        name, expected = str(node.target), node.meta.get("val")
        if name in RESHAPES:
            return args[0].reshape(node.meta["val"].shape)
        result = RULES[name](*args, **kwargs)
        if isinstance(expected, tuple | list):
            return [_conform(node, *pair) for pair in zip(result, expected, strict=True)]
        return result if expected is None else _conform(node, result, expected)


def _conform(node: Node, array: Array, expected: torch.Tensor) -> Array:
    assert jnp.shape(array) == expected.shape, f"{node.format_node()} gave {jnp.shape(array)}"
    return jnp.asarray(array, jax_dtype(expected.dtype))
