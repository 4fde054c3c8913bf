"""The shared Triton kernels on an Intel GPU, with graphs on request."""

import torch
from torch import Tensor

from ferrule.backend import Buckets, Graphs, Options, Program, Samples, Setup, Shape

from ._gpu.backend import TritonBackend
from ._gpu.chip import Chip, Launcher
from ._gpu.graphs import kernel_shapes, shapes
from .backend import XpuDevice, current_gpu


class FusedXpuBackend(XpuDevice, TritonBackend):
    def __init__(self, options: Options, *, graphs: bool) -> None:
        if graphs and not hasattr(torch.xpu, "XPUGraph"):
            raise RuntimeError(
                f"backend_options: graphs=true needs torch.xpu.XPUGraph, which torch "
                f"{torch.__version__} lacks; upgrade torch, or leave graphs off"
            )
        if graphs and options.placement.tensor_size > 1:
            raise ValueError(
                "backend_options: XPU graphs cannot hold the sums of tensor_parallel_size="
                f"{options.placement.tensor_size}; leave graphs off"
            )
        self.take_seat(options)
        gpu = current_gpu()
        TritonBackend.__init__(self, options, Chip(num_cores=gpu.num_cores, reads_blocks=False))
        self.bind(gpu)
        self.captures = graphs

    def graphs(self, setup: Setup) -> Graphs:
        return (_XpuGraphs if self.captures else _EagerSteps)(setup, self.launch)


class _EagerSteps(Graphs):
    def __init__(self, setup: Setup, launch: Launcher) -> None:
        super().__init__(setup)
        self._launch = launch

    def eager_warm_up(self) -> list[Shape]:
        return kernel_shapes(self.setup)

    def num_compilations(self) -> int:
        return self._launch.num_variants


class _XpuGraphs(_EagerSteps):
    def __init__(self, setup: Setup, launch: Launcher) -> None:
        super().__init__(setup, launch)
        self._num_graphs = 0
        self._pool = torch.xpu.graph_pool_handle()

    def buckets(self) -> Buckets:
        return Buckets(shapes(self.setup), eager=True)

    def compile(self, step: Program, bucket: Shape, example: Tensor) -> Program:
        step(example)  # oneDNN builds a product for each size, which is best not captured
        graph = torch.xpu.XPUGraph()
        with torch.xpu.graph(graph, pool=self._pool):
            samples = step(example)
        self._num_graphs += 1

        def replay(packed: Tensor) -> Samples:
            if packed.data_ptr() != example.data_ptr():
                example[: len(packed)].copy_(packed)
            graph.replay()
            return samples

        return replay

    def num_compilations(self) -> int:
        return self._num_graphs + super().num_compilations()
