"""A backend for a chip with memory and a compiler of its own, and no PyTorch device.

NumPy arrays are its memory. Its compiler keeps nothing of a step but the exported operators, which
it runs one by one. It uses only what a vendor may.
"""

from types import SimpleNamespace

import numpy as np
import torch

from ferrule.backend import (
    Backend,
    BackendRecord,
    Buckets,
    Graphs,
    Handles,
    Transfers,
    allocation_of,
    hookimpl,
    make_handle,
)


@hookimpl
def ferrule_backends():
    factory = f"{__name__}:Island"
    return [BackendRecord(name="island", api_version=2, priority=-1, probe=str, factory=factory)]


class Island(Backend):
    dtypes = (torch.float32,)
    features = Backend.features | {"images", "lora"}
    option_names = frozenset({"samples_on_host"})
    max_num_batched_tokens = 32
    max_num_seqs = 32

    def buffers(self):
        return Arrays()

    def graphs(self, setup):
        return Compiler(setup)

    def transfers(self, setup):
        return Copies(setup)


def handle(array):
    return make_handle(array, array.shape, getattr(torch, array.dtype.name))


class Arrays(Handles):
    def zeros(self, shape, dtype):
        return handle(np.zeros(shape, str(dtype).removeprefix("torch.")))

    def put(self, name, tensor):
        array = tensor.numpy().copy()
        array.flags.writeable = False
        return handle(array)

    def write(self, buffer, rows, values):
        assert values.dtype == buffer.dtype
        allocation_of(buffer).reshape(-1, buffer.shape[-1])[rows] = values.numpy()


class Copies(Transfers):
    can_bitcast = False

    def upload(self, arrays):
        return handle(np.concatenate(arrays, axis=None))

    def download(self, tensors):
        arrays = [allocation_of(each).copy() for each in tensors]
        return lambda: arrays


class Compiler(Graphs):
    def __init__(self, setup):
        super().__init__(setup)
        self.samples_on_host = setup.options.backend_options.get("samples_on_host", True)
        self.compiled = []

    def buckets(self):
        return Buckets([self.setup.limits.shape(32)])

    def compile(self, step, bucket, example):
        signature, graph = step.signature, step.export().graph
        self.compiled.append(SimpleNamespace(key=step.key, signature=signature, graph=graph))
        buffers = {name: allocation_of(each) for name, each in signature.inputs.items()}

        def program(packed):
            results = interpret(graph, {"packed": allocation_of(packed), **buffers})
            results = dict(zip([*signature.outputs, *signature.updates], results, strict=True))
            for output, name in signature.updates.items():
                buffers[name][...] = results[output]
            return {name: handle(results[name]) for name in signature.outputs}

        return program

    def num_compilations(self):
        return len(self.compiled)


def interpret(graph, inputs):
    values = {}
    for node in graph.nodes:
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.get)
        if node.op == "placeholder":
            values[node] = torch.tensor(inputs[node.name])  # a copy, so that a write would be lost
        elif node.op == "output":
            return [each.numpy() for each in args[0]]
        else:
            values[node] = node.target(*args, **kwargs)
