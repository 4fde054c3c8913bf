"""Running a model on one token, and noting what it computes."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from . import calls
from .code import PreTrained
from .recognize import recognize_activation, recognize_norm
from .replay import Replay, sample_positions
from .sketch import Mixer, Sketch, Sketching
from .survey import Survey
from .trace import Call, Depends, Elements, Input, Stored, Trace, Untraceable, aten

_MOVES = {"cat", "stack", "clone", "repeat", "flip", "roll", "index", "index_select", "gather"}
"""Their elements are those of their first argument."""
_SHAPE_ONLY = {f"{fill}_like" for fill in ("zeros", "ones", "full", "empty")}
_SHAPE_ONLY |= {f"new_{fill}" for fill in ("zeros", "ones", "full", "empty")}
_REINTERPRETS = (aten.view_as_complex.default, aten.view_as_real.default, aten.view.dtype)


def trace_model(model: PreTrained, sketch: Sketch, survey: Survey) -> Trace:
    """That the same holds for a token among others is for `gate` to find."""
    layers = {x for each in model.modules() if isinstance(each, nn.ModuleList) for x in each}
    tracer, specs = _Tracer(sketch, layers), iter(survey.attention)

    def attend(
        _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any
    ) -> Tensor:
        with _disable_current_modes():
            tracer.num_attended += 1
            output = torch.zeros(1, 1, query.shape[1], value.shape[3])
            return tracer.note(next(specs), output, query, key, value)

    token_ids = tracer.given(Input("token_ids"), torch.tensor([1]), Depends.TOKEN_IDS)
    positions = tracer.given(Input("positions"), torch.tensor([1]), Depends.POSITIONS)
    calls.use(model, calls.UNMASKED)
    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(tracer.enter))
            stack.enter_context(module.register_forward_hook(tracer.leave, with_kwargs=True))
        with tracer, _NoExports(tracer):
            logits = calls.run(model, attend, token_ids, positions, torch.tensor([0]))
    positions = sample_positions(survey.max_positions - 1)  # `gate` tries the last
    for call in tracer.reads:  # dynamic rope reads a condition that no position within it meets
        values = Replay(tracer.trace, call.args[0])(positions)
        if (values != values[0]).any():
            raise Untraceable(f"{call.module} reads a position, and may branch on it")
    tracer.trace.logits = tracer.elements(logits)
    return tracer.trace


class _Tracer(Sketching):
    """Beside each traced tensor's storage it keeps one of ids, so any view finds its own."""

    def __init__(self, sketch: Sketch, layers: set[nn.Module]) -> None:
        super().__init__(sketch)
        self.trace, self.num_attended, self.layers = Trace(), 0, layers
        self.reads: list[Call] = []
        self._ids: dict[torch.UntypedStorage, Tensor] = {}
        self._running: list[tuple[nn.Module, int]] = []  # with `num_attended` at its start

    def given(self, op: object, tensor: Tensor, depends: Depends) -> Tensor:
        result = self.trace.add(Call(op), tensor, depends)
        self._assign(tensor, torch.from_numpy(result.ids))
        return tensor

    def note(self, op: object, output: Tensor, *inputs: Tensor) -> Tensor:
        """A copy of `output`, as the result of an op of the graph."""
        call = Call(op, tuple(map(self.elements, inputs)), module=self._module)
        result = self.trace.add(call, output, Depends.ACTIVATIONS)
        self._assign(output := output.clone(), torch.from_numpy(result.ids))
        return output

    def elements(self, tensor: Tensor) -> Elements:
        return Elements(self._ids_of(tensor).numpy().copy(), tensor.dtype)

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if module in self.layers and not self.num_attended and args:
            with _disable_current_modes():
                self.trace.layer_inputs[:] = self._activations(args[0])
        self._running.append((module, self.num_attended))

    def leave(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Any) -> Any:
        with _disable_current_modes():
            if op := None if kwargs else self._recognize(module, args, output):
                output = self.note(op, output, *args)
            _, num_attended = self._running.pop()
            is_outermost = not any(outer in self.layers for outer, _ in self._running)
            if module in self.layers and is_outermost and num_attended < self.num_attended:
                self.trace.layer_outputs += self._activations(tree_leaves(output)[0])
        return output

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if parsed := self.sketch.parse(op, args):
            return self.note(parsed[0], self.sketch.compute(*parsed), parsed[1])
        name = op.overloadpacket.__name__
        is_a_view = (op.is_view or name == "_unsafe_view") and op not in _REINTERPRETS
        if is_a_view or name in _SHAPE_ONLY or not self._is_traced((args, kwargs)):
            return op(*args, **kwargs)
        if not op._schema.is_mutable:
            return self._compute(op, name, args, kwargs)
        if name == "copy_":
            new = self._compute(
                aten._to_copy.default, "_to_copy", args[1:2], {"dtype": args[0].dtype}
            )
        elif name == "index_put_" and _is_a_masked_fill(*args):
            new = self._compute(aten.where.self, "where", (args[1][0], args[2], args[0]), {})
        elif name.endswith("_") and hasattr(aten, name[:-1]):
            pure = getattr(getattr(aten, name[:-1]), op._overloadname)
            new = self._compute(pure, name[:-1], args, kwargs)
        else:
            raise Untraceable(f"{self._module} calls {op}, which writes to its arguments")
        if self.sketch.name_of(args[0]):
            raise Untraceable(f"{self._module} changes its weights as it runs")
        self._ids_of(args[0]).copy_(self._ids_of(new))
        return args[0].copy_(new)

    def _compute(self, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        output = op(*args, **kwargs)
        output = output.clone() if op in _REINTERPRETS else output
        if name in _MOVES and not self._is_traced((args[1:], kwargs)):
            self._assign(
                output, op(tree_map_only(Tensor, self._ids_of, args[0]), *args[1:], **kwargs)
            )
        elif name == "_to_copy" and _is_same_kind(args[0].dtype, output.dtype):
            self._assign(output, self._ids_of(args[0]))
        else:
            kwargs = {key: value for key, value in kwargs.items() if key != "device"}
            args, kwargs = tree_map_only(Tensor, self._argument, (args, kwargs))
            self._add(Call(op, tuple(args), kwargs, self._module), output)
        return output

    def _add(self, call: Call, output: Any) -> None:
        depends = self.trace.depends(*call.operands)
        if torch.Tag.data_dependent_output in call.op.tags:
            if depends != Depends.POSITIONS or call.op is not aten._local_scalar_dense.default:
                raise Untraceable(f"{call.module} reads a value, and may branch on it")
            self.reads.append(call)
            return
        is_masked = any(x.dtype == torch.bool for x in call.operands)
        if torch.Tag.dynamic_output_shape in call.op.tags and (
            call.op is not aten.index.Tensor or is_masked
        ):
            raise Untraceable(f"a shape in {self._module} depends on values ({call.op})")
        for index, tensor in enumerate(tree_leaves(output)):
            result = self.trace.add(call, tensor, depends, index)
            self._assign(tensor, torch.from_numpy(result.ids))

    def _recognize(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> object:
        if isinstance(module, Mixer):
            return module.experts
        weights = list(module.parameters())
        is_simple = len(args) == 1 and len(weights) <= 2 and all(x.ndim == 1 for x in weights)
        if not is_simple or not self._activations(args[0]) or any(module.children()):
            return None
        if len(module.state_dict()) > len(weights):  # a checkpoint may change its buffers
            return None
        shape = args[0].shape
        if getattr(output, "shape", None) != shape or (
            output is args[0] and not getattr(module, "inplace", False)
        ):
            return None
        if not weights and (activation := recognize_activation(module.forward, shape)):
            return activation
        named = {self.sketch.name_of(x) or "": x.data for x in weights}
        numbers = [x for x in vars(module).values() if type(x) is float]
        return recognize_norm(module.forward, shape, named, numbers)

    def _activations(self, x: object) -> list[Elements]:
        """`x` as the one item, if it is a tensor of them."""
        found = [self.elements(x)] if isinstance(x, Tensor) and self._is_traced(x) else []
        return found if Depends.ACTIVATIONS in self.trace.depends(*found) else []

    def _argument(self, tensor: Tensor) -> Elements | Tensor:
        return self.elements(tensor) if self._is_traced(tensor) else tensor.clone()

    def _is_traced(self, tree: object) -> bool:
        tensors = (x for x in tree_leaves(tree) if isinstance(x, Tensor))
        return any(x.untyped_storage() in self._ids or self.sketch.name_of(x) for x in tensors)

    def _ids_of(self, tensor: Tensor) -> Tensor:
        """A view. A weight or a constant gets its ids when they are first asked for."""
        if (storage := tensor.untyped_storage()) not in self._ids:
            if name := self.sketch.name_of(tensor):
                weight = self.sketch.weights[name]
                if not weight.is_contiguous() or not weight.is_floating_point():
                    raise Untraceable(f"{self._module} uses {name} in another way than as a factor")
                self.given(Stored(name), weight, Depends.WEIGHTS)
            else:
                whole = tensor.as_strided([storage.nbytes() // tensor.itemsize], [1], 0)
                self.given(whole.clone(), whole, Depends.NOTHING)
        return self._ids[storage].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _assign(self, tensor: Tensor, ids: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._ids[storage] = torch.zeros(storage.nbytes() // tensor.itemsize, dtype=torch.int64)
        self._ids_of(tensor).copy_(ids.reshape(tensor.shape))

    @property
    def _module(self) -> str:
        return type(self._running[-1][0]).__name__ if self._running else "the model"


class _NoExports(TorchFunctionMode):
    """These hand values to Python with no ATen call, so the trace would hold them as constants."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tracer = self._tracer
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and tracer._is_traced(args):
            raise Untraceable(f"{tracer._module} reads a value, and may branch on it")
        return function(*args, **(kwargs or {}))


def _is_a_masked_fill(x: Tensor, index: list[Any], value: Tensor, adds: bool = False) -> bool:
    """`x[mask] = number`, which could not be replayed for many tokens as it is."""
    is_a_mask = [getattr(each, "dtype", None) for each in index] == [torch.bool]
    return is_a_mask and index[0].shape == x.shape and not value.ndim and not adds


def _is_same_kind(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a cast keeps the values, but for rounding."""
    return source == target or (source.is_floating_point and target.is_floating_point)
