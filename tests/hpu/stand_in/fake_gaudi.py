"""A Gaudi card made of the processor: it computes at once, and keeps a real one's books and rules.

Stock torch cannot make an "hpu" tensor. Here a tensor is on the card if it was made for `DEVICE`,
or computed from one that was. The rules are those of the bridge's release 1.19, and
stricter where its source leaves doubt.

FAKE_GAUDI_FAILS lists row counts, or is "all": a graph whose products have that many fails.
"""

import itertools
import os
import weakref
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

DEVICE = torch.device("cpu", 1)
GRAPH_BYTES = 2**20
COMPILE_FAILED = "Graph compile failed. synStatus=synStatus 26 [Generic failure]."

_DYNAMIC = {aten.nonzero, aten.masked_select, aten._unique2, aten.bincount, aten.index}
_TAKE_INT64_INDICES = {aten.gather, aten.index_copy_, aten.index_put_, aten.index_select}
_MAKE_INT64_INDICES = {aten.argmax, aten.topk, aten._to_copy}
_NO_FLOAT16 = {aten.silu, aten.log1p, aten.index_put_, aten.stack}
_NO_BYTES = {aten.add, aten.sub, aten.ge, aten.where, aten.stack, aten.split_with_sizes}
_BITWISE = {aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor, aten.bitwise_left_shift}
_BITWISE |= {aten.bitwise_right_shift, aten.__lshift__, aten.__rshift__}
_PRODUCTS = {aten.mm, aten.addmm}

card = None
"""The card, once the bridge has started it."""


class Card(TorchDispatchMode):
    def __init__(self, is_lazy):
        super().__init__()
        self.is_lazy = is_lazy
        self.limit_bytes = 2**32
        self.used_bytes = self.peak_bytes = 0
        self.recipes = set()
        self.fallbacks = {}
        self.num_captures = self.num_replays = self.most_ops = 0
        self.ops, self.copied = set(), set()
        self.traces = []
        self._storages = set()
        self._pending = []
        self._tape = None
        self._is_in_graph = False

    @classmethod
    def ignore_compile_internals(cls):
        return True

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # hiding from torch.compile means importing it, which takes seconds

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "c10d":
            return self._communicate(op, args, kwargs)
        result = op(*args, **kwargs)
        if self._tape is not None:
            self._tape.record(op, args, kwargs, result)
        inputs, outputs = _tensors(args), _tensors([result])
        is_made_here = kwargs.get("device") == DEVICE
        if not is_made_here and not any(_key(x) in self._storages for x in inputs):
            return result

        if self._is_transfer(op, inputs, kwargs):
            self.launch()
            return result

        self._check(op, args, kwargs, inputs, outputs)
        if not op.is_view:
            for tensor in outputs:
                self._hold(tensor)
            if not (is_made_here and inputs):  # an upload is no computation
                self._pending.append((op, _describe(args), _describe(kwargs.values())))
                if not self.is_lazy and not self._is_in_graph:
                    self.launch()
        return result

    def _is_transfer(self, op, inputs, kwargs):
        """To the host, or from it into a whole tensor of the same dtype: that takes no recipe."""
        if op is aten._to_copy.default:
            return kwargs.get("device", DEVICE) != DEVICE and kwargs["dtype"] == inputs[0].dtype
        if op is not aten.copy_.default:
            return False
        target, source = inputs
        is_alike = (target.shape, target.dtype) == (source.shape, source.dtype)
        return is_alike and not target._is_view() and _key(source) not in self._storages

    def _communicate(self, op, args, kwargs):
        """A collective ends the graph before it, and has no recipe."""

        def replay(*args):
            result = op(*args, **kwargs)
            (result[-1] if isinstance(result, tuple) else result).wait()
            return []

        self.launch()
        if self._tape is not None:
            self._tape.record(replay, args, {}, None)
        return op(*args, **kwargs)  # its caller waits: a second wait for a send would never end

    def launch(self):
        """Compile the pending ops as one graph, unless they have a recipe."""
        graph, self._pending = tuple(self._pending), []
        if not graph or graph in self.recipes:
            return
        failing = os.environ.get("FAKE_GAUDI_FAILS", "").split(",")
        for op, args, _ in graph:
            if op.overloadpacket in _PRODUCTS and {str(args[-2][0][0]), "all"} & {*failing}:
                raise RuntimeError(COMPILE_FAILED)
        self.recipes.add(graph)
        self.ops.update(op.name() for op, _, _ in graph)
        self.most_ops = max(self.most_ops, len(graph))

    @contextmanager
    def one_graph(self):
        """What torch.compile makes of a function in eager mode."""
        self._is_in_graph = True
        try:
            yield
        finally:
            self._is_in_graph = False
        self.launch()

    def capture(self, function, args):
        if self._tape is not None:
            raise RuntimeError("a capture is open already")
        self.launch()
        tape = self._tape = Tape()
        outputs = function(*args)  # if it raises the capture stays open, as the real one does
        self.launch()
        self._tape = None
        self.num_captures += 1
        tape.finish(outputs, torch.empty(GRAPH_BYTES, dtype=torch.int8, device=DEVICE))
        self._pending.clear()
        return tape

    def replay(self, tape):
        self.launch()
        self.num_replays += 1
        with torch._C._DisableTorchDispatch():
            tape.replay()

    def _check(self, op, args, kwargs, inputs, outputs):
        """Never a TypeError, which `==` would take for "not comparable" and answer False."""
        name, dtypes = op.overloadpacket, {x.dtype for x in inputs + outputs}
        if name in _DYNAMIC:
            raise RuntimeError(f"{op} has no static shape, or leaves the graph")
        if name is aten._local_scalar_dense and (self._tape or self._is_in_graph):
            raise RuntimeError("a graph cannot read a value back")
        if op is aten.view.dtype:
            raise RuntimeError("a graph cannot be trusted to read a tensor as another dtype")
        if torch.float64 in dtypes:
            raise RuntimeError(f"{op} uses float64, which the card narrows")
        if torch.float16 in dtypes and name in _NO_FLOAT16:
            raise RuntimeError(f"{op} has no float16 kernel")
        if torch.float8_e4m3fn in dtypes:
            raise RuntimeError(f"{op} uses torch's e4m3, and a Gaudi 2's ends at 240")
        if dtypes & {torch.uint8, torch.int8} and name in _NO_BYTES:
            raise RuntimeError(f"{op} has no kernel for bytes")
        if torch.int16 in dtypes and name in _BITWISE:
            raise RuntimeError(f"{op} has no int16 kernel")
        if torch.int64 in dtypes and not op.is_view:
            takes_indices = name in _TAKE_INT64_INDICES or op.namespace == "hpu"
            is_index = takes_indices and inputs[0].dtype != torch.int64
            if not is_index and name not in _MAKE_INT64_INDICES:
                raise RuntimeError(f"{op} computes in int64, which the card narrows")
        if name is aten.index_reduce_ and not _is_native_reduction(*args, **kwargs):
            self.fallbacks[name.__name__] = self.fallbacks.get(name.__name__, 0) + 1
        if not op.is_view and max(x.ndim for x in inputs + outputs) > 5:
            raise RuntimeError(f"{op} has more than 5 axes, and would run on the host")
        if name is aten.index_put_:  # it makes a new tensor, and copies that back
            self.copied.add(tuple(args[0].shape))
            self.peak_bytes = max(self.peak_bytes, self.used_bytes + args[0].nbytes)
        if name is aten.index_copy_ and args[0]._is_view():
            raise RuntimeError("a write through a view copies the whole tensor")

    def _hold(self, tensor):
        if (key := _key(tensor)) not in self._storages:
            storage = tensor.untyped_storage()
            if self.used_bytes + storage.nbytes() > self.limit_bytes:
                raise RuntimeError(f"Allocation failed for size::{storage.nbytes()}")
            self._storages.add(key)
            self.used_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.used_bytes)
            weakref.finalize(storage, self._free, key, storage.nbytes())

    def _free(self, key, num_bytes):
        self._storages.remove(key)
        self.used_bytes -= num_bytes


class _Slot(int):
    """Stands for a tensor that an earlier op on the tape made."""


class Tape:
    """An HPU graph. A replay runs no Python of the step's, and fills the same output tensors."""

    def __init__(self):
        self._ops, self._slots, self._last_use = [], {}, {}
        self._numbers = itertools.count()

    def record(self, op, args, kwargs, result):
        if op is aten.lift_fresh.default:
            raise RuntimeError("a graph would freeze the host values that a tensor is made from")
        args = self._refer(args)
        made = [_Slot(next(self._numbers)) for _ in _tensors([result])]
        self._ops.append((op, args, kwargs, made))
        self._slots.update(zip((x._cdata for x in _tensors([result])), made, strict=True))

    def finish(self, outputs, memory):
        self.outputs, self._memory = outputs, memory
        self._output_slots = self._refer(tree_leaves(outputs))
        self._dead = [[] for _ in range(len(self._ops) + 1)]
        for slot, index in self._last_use.items():
            self._dead[index].append(slot)

    def replay(self):
        values = {}

        def fill(args):
            return [
                values[x] if type(x) is _Slot else fill(x) if type(x) is list else x for x in args
            ]

        for (op, args, kwargs, made), dead in zip(self._ops, self._dead, strict=False):
            values.update(zip(made, _tensors([op(*fill(args), **kwargs)]), strict=True))
            for slot in dead:
                del values[slot]
        for output, value in zip(tree_leaves(self.outputs), fill(self._output_slots), strict=True):
            output.copy_(value)

    def _refer(self, values):
        referred = []
        for value in values:
            if isinstance(value, Tensor) and value._cdata in self._slots:
                value = self._slots[value._cdata]
                self._last_use[value] = len(self._ops)
            referred.append(self._refer(value) if isinstance(value, list | tuple) else value)
        return referred


def start(is_lazy):
    global card
    if card is None:
        card = Card(is_lazy)
        card.__enter__()


def stop():
    global card
    if card is not None:
        card.__exit__(None, None, None)
        card = None


def _is_native_reduction(tensor, dim, index, source, reduce, include_self=True):
    return (dim, reduce, include_self) == (0, "amax", True)


def _key(tensor):
    return tensor.untyped_storage()._cdata


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _describe(values):
    return tuple(
        (tuple(value.shape), value.dtype)
        if isinstance(value, Tensor)
        else _describe(value)
        if isinstance(value, list | tuple)
        else value
        for value in values
    )
