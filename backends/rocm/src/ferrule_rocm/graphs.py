"""HIP graphs, which PyTorch offers under its CUDA names."""

import torch
from torch import Tensor

from ferrule.backend import Program, Shape, StepFunction

from ._gpu.graphs import CapturedGraphs


class HipGraphs(CapturedGraphs):
    def compile(self, step: StepFunction, bucket: Shape, example: Tensor) -> Program:
        """The step runs once on the capturing stream first.

        hipBLASLt makes a handle for each stream when a matmul first needs it. That allocates,
        which inside a capture ends the process. Each size of matmul may choose another library.
        """
        torch.cuda.synchronize(self.setup.device)
        with torch.cuda.stream(self._stream):
            step(example)
        torch.cuda.synchronize(self.setup.device)
        return super().compile(step, bucket, example)
