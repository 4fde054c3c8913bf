"""`torch.cuda` or `torch.xpu` over CPU tensors, for a GPU backend's whole Python path.

Kernels run in Triton's interpreter. A graph records operations with their very tensors, and a
replay runs those again, so one that reads a stale address gives a wrong answer.
"""

import contextlib
import importlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import JITFunction

from ferrule import LLM, SamplingParams
from ferrule.backend import BackendRecord
from ferrule.conformance.reference import ReferenceModel
from ferrule.conformance.tiny_models import LLAMA
from ferrule.worker import discovery
from ferrule_cuda._gpu.chip import Chip
from tests.support.tiny_models import save_quick_llama
from tests.triton.stand_ins import _Interpreter

GIB = 2**30


def offer(monkeypatch, plugin):
    """Makes the plugin's backend usable, whatever its probe would say."""
    record: BackendRecord = plugin.ferrule_backends()[0]
    monkeypatch.setattr(
        discovery, "discover", lambda: [discovery.Candidate(record.name, "", record)]
    )


class Graph(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.work = gpu, []

    def capture_begin(self, pool=None, **_):
        self.gpu.events.append(("capture", self.gpu.current_stream))
        self.gpu.capturing = self.__enter__()

    def capture_end(self):
        self.gpu.capturing = self.__exit__(None, None, None)

    def replay(self):
        self.gpu.events.append(("replay", self.gpu.current_stream))
        for work in self.work:
            work()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def again():
            fresh = op(*args, **(kwargs or {}))
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                old.copy_(new)

        assert op is not torch.ops.aten._local_scalar_dense.default, "a capture cannot wait"
        result = op(*args, **(kwargs or {}))
        if "empty" in op.__name__:
            result.zero_()  # no kernel fills it until a replay, and it may be used as an index
        elif not op.is_view:
            self.work.append(again)
        return result


class FakeGpu:
    """Only what it defines is replaced, and only names that the real module has."""

    def __init__(self, monkeypatch, module):
        importlib.import_module("torch._dynamo")  # dispatch modes do, and it indexes the real torch
        self.total, self.free, self.reserved, self.peak = 16 * GIB, 15 * GIB, 0, 0
        self.events, self.launch_options = [], []
        self.current_stream = self.capturing = None
        nothing = mock.Mock(return_value=None)
        functions = {
            "CUDAGraph" if module is torch.cuda else "XPUGraph": lambda: Graph(self),
            "graph": self._graph,
            "stream": self._stream,
            "Stream": lambda device: "side",
            "Event": lambda: mock.Mock(["record", "synchronize"]),
            "mem_get_info": lambda device: (self.free, self.total),
            "memory_reserved": lambda device: self.reserved,
            "max_memory_reserved": lambda device: self.peak,
        }
        idle = "graph_pool_handle synchronize empty_cache set_device reset_peak_memory_stats"
        for name, function in (functions | dict.fromkeys(idle.split(), nothing)).items():
            monkeypatch.setattr(module, name, function)
        monkeypatch.setattr(module, "device_count", lambda: 1)
        empty = torch.empty
        monkeypatch.setattr(torch, "empty", lambda *a, pin_memory=False, **k: empty(*a, **k))
        monkeypatch.setattr(torch, "get_device_module", lambda device: module)
        monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", nothing, raising=False)
        monkeypatch.setattr(JITFunction, "run", lambda *a, **k: self._launch(*a, **k))

    @contextlib.contextmanager
    def _stream(self, stream):
        with mock.patch.object(self, "current_stream", stream):
            yield

    @contextlib.contextmanager
    def _graph(self, graph, pool):
        graph.capture_begin(pool)
        try:
            yield
        finally:
            graph.capture_end()

    def _launch(self, kernel, *args, grid, warmup, CHAINED, **constants):
        def launch():
            _Interpreter(Chip(num_cores=1))(kernel, grid, *args, **constants)

        assert not CHAINED, "dependent launch is NVIDIA's"
        self.launch_options.append(constants)
        if warmup:
            return kernel
        if self.capturing:
            self.capturing.work.append(launch)
        else:
            self.events.append(("launch", self.current_stream))
            with _disable_current_modes():
                launch()
        return kernel


def assert_generates_rightly(folder, device, **options):
    """Greedy tokens of two prompts, one of them chunked, against the float64 reference."""
    prompts = [[5, 9, 200], [17]]
    sizes = {"max_model_len": 16, "max_num_batched_tokens": 2, "max_num_seqs": 2}
    model = str(save_quick_llama(folder))
    with LLM(
        model, device=device, dtype="float32", skip_tokenizer_init=True, **sizes, **options
    ) as llm:
        outputs = llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            SamplingParams(temperature=0, max_tokens=3, ignore_eos=True),
            use_tqdm=False,
        )
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens = list(output.outputs[0].token_ids)
        expected = ReferenceModel(LLAMA).logprobs(prompt + tokens[:-1])[-3:].argmax(1)
        assert tokens == expected.tolist()
