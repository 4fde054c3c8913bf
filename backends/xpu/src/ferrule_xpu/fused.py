"""The shared Triton kernels on an Intel GPU, with graphs on request."""

from typing import Any

import torch
from torch import Tensor

from ferrule.backend import Graphs, Options, Program, Setup

from ._gpu.backend import TritonBackend
from ._gpu.chip import Chip, Launcher
from ._gpu.graphs import EagerSteps, ReplayedGraphs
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
        self.take_device(options)
        gpu = current_gpu()
        TritonBackend.__init__(self, options, Chip(num_cores=gpu.num_cores, reads_blocks=False))
        self.adopt(gpu)
        self.captures = graphs

    def graphs(self, setup: Setup) -> Graphs:
        return (_XpuGraphs if self.captures else EagerSteps)(setup, self.launch)


class _XpuGraphs(ReplayedGraphs):
    def __init__(self, setup: Setup, launch: Launcher) -> None:
        super().__init__(setup, launch)
        self._pool = torch.xpu.graph_pool_handle()

    def capture(self, step: Program, example: Tensor) -> tuple[Any, dict[str, Tensor]]:
        step(example)  # oneDNN builds a matmul for each size, which is best not captured
        graph = torch.xpu.XPUGraph()
        with torch.xpu.graph(graph, pool=self._pool):
            return graph, step(example)
