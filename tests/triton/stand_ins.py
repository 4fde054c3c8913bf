"""The GPU backend's whole Python path on CPU tensors, with kernels interpreted or only built."""

import contextlib
import warnings
from typing import ClassVar
from unittest import mock

import numpy as np
import torch
import triton.experimental.gluon.language  # noqa: F401 (it copies what the interpreter patches)
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, interpreter

from ferrule.backend import BackendRecord, Buckets, Graphs, Transfers
from ferrule.worker import discovery
from ferrule_cuda._gpu import graphs
from ferrule_cuda._gpu.backend import TritonBackend
from ferrule_cuda._gpu.chip import Chip, Launcher


@contextlib.contextmanager
def installed(name):
    """Makes the class `name` of this module the one backend, under that name."""
    record = BackendRecord(
        name=name, api_version=2, priority=0, probe=str, factory=f"{__name__}:{name}"
    )
    with mock.patch.object(
        discovery, "discover", return_value=[discovery.Candidate(name, "", record)]
    ):
        yield name


class _PaddedSteps(Graphs):
    """A few decodes are padded as for a graph, and nothing is captured."""

    retains_logits = True

    def buckets(self):
        return Buckets([self.setup.limits.shape(3, 3, 1)], eager=True)


class _Interpreter(Launcher):
    """Needs no TRITON_INTERPRET, which would hold for the whole process."""

    def __call__(self, kernel, grid, *args, **constants):
        scope = interpreter._patch_lang(tl.max.fn)
        scope.set_attr(JITFunction, "__call__", lambda f, *a, **k: _rewritten(f)(*a, **k))
        for name, method in vars(tl.tensor).items():
            if isinstance(method, JITFunction):
                scope.set_attr(tl.tensor, name, _rewritten(method))
        patch_tensor = interpreter._patch_lang_tensor

        def with_index(tensor, scope):  # NumPy 2.4 refuses int() of a one-element array
            patch_tensor(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

        scope.set_attr(interpreter, "_patch_lang_tensor", with_index)
        scope.set_attr(interpreter, "_convert_float", _convert_float)
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                run = interpreter.GridExecutor(_rewritten(kernel), kernel.arg_names, grid)
                run(*args, **constants, CHAINED=False)
        finally:
            scope.restore()


def _convert_float(data, source, target, rounding, convert=interpreter._convert_float):
    """The interpreter's own rounding to e4m3 loses a carry into the exponent."""
    if target != tl.float8e4nv:
        return convert(data, source, target, rounding)
    return torch.tensor(data).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


def _rewritten(function, cache={}):  # noqa: B006
    if function.fn not in cache:
        cache[function.fn] = interpreter.InterpretedFunction(function.fn).rewrite()
    return cache[function.fn]


class Interpreted(TritonBackend):
    """A small Hopper. The interpreter computes bfloat16 wrongly, so it has none."""

    device = torch.device("cpu")
    dtypes = (torch.float16, torch.float32)
    overlap = 1

    def __init__(self, options):
        super().__init__(options, Chip(num_cores=4, is_hopper=True))
        self.launch = _Interpreter(self.launch.chip)

    def graphs(self, setup):
        return _PaddedSteps(setup)


class Driver:
    """All that Triton asks of a driver before it launches."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


class Recorder(Launcher):
    """Runs nothing. Keeps one launch of each variant, as Triton itself tells them apart."""

    def __init__(self, chip):
        super().__init__(chip)
        self.launches = {}

    def __call__(self, kernel, grid, *args, **constants):
        from triton.runtime import driver

        constants |= self._options
        *_, bind = kernel.device_caches[driver.active.get_current_device()]
        _, specialisation, options = bind(*args, **constants)
        self.launches.setdefault((kernel, *specialisation, str(options)), (args, constants))

    def keep(self, *names):
        """Only the launches of these kernels."""
        self.launches = {k: v for k, v in self.launches.items() if k[0].__name__ in names}

    def keep_one_of_each(self):
        """Each kernel's launch with the most rows in a tile."""
        tallest = sorted(self.launches.items(), key=lambda each: each[1][1].get("BLOCK_M", 0))
        self.launches = dict({key[0]: (key, call) for key, call in tallest}.values())

    def build(self):
        for (kernel, *_), (args, constants) in self.launches.items():
            yield kernel.run(*args, grid=None, warmup=True, **constants)


class _NoResults(Transfers):
    def download(self, tensors):
        return lambda: [np.ones(t.shape, str(t.dtype).removeprefix("torch.")) for t in tensors]


class _WarmedUp(Graphs):
    def eager_warm_up(self):
        return graphs.kernel_shapes(self.setup)

    def num_compilations(self):
        return len(Recorded.recorder.launches)


class Recorded(TritonBackend):
    """Its tensors have no data, so a model of any size costs nothing."""

    device = torch.device("meta")
    recorder: ClassVar[Recorder]

    def __init__(self, options):
        super().__init__(options, self.recorder.chip)
        self.launch = self.recorder

    def graphs(self, setup):
        return _WarmedUp(setup)

    def transfers(self, setup):
        return _NoResults(setup)
