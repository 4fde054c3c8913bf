"""The backend's parts, and its buckets."""

import os
from functools import partial
from importlib.metadata import version

from torch import nn

from ferrule.backend import (
    WEIGHT_FORMATS,
    AheadOfTime,
    Buckets,
    Graph,
    Linear,
    Program,
    Setup,
    StepFunction,
    TiledExperts,
    chunk_scans,
    lower_layers,
)

# JAX and libtpu read these as they start.
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("ENABLE_RUNTIME_UPTIME_TELEMETRY", "0")

from .attention import JaxAttention, PallasAttention
from .convert import to_stablehlo
from .declarations import PLATFORMS, Declarations
from .experts import JaxExperts
from .runtime import Arrays, JaxMemory, JaxTransfers, load
from .weights import PackedWeight


class JaxBackend(Declarations):
    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        if isinstance(module, Graph):
            return lower_layers(chunk_scans(module), partial(self.lower, setup=setup))
        if type(module) is Linear and module.weight.format in WEIGHT_FORMATS:
            module.weight = PackedWeight(module.weight.data, module.weight.format)
        return JaxExperts(module) if TiledExperts.covers(module) else module

    def buffers(self) -> Arrays:
        return Arrays()

    def attention(self, setup: Setup) -> JaxAttention:
        return (PallasAttention if self.pallas else JaxAttention)(setup)

    def graphs(self, setup: Setup) -> AheadOfTime:
        return JaxGraphs(setup)

    def memory(self, setup: Setup) -> JaxMemory:
        return JaxMemory(setup)

    def transfers(self, setup: Setup) -> JaxTransfers:
        return JaxTransfers(setup)


class JaxGraphs(AheadOfTime):
    version = f"{version('ferrule-jax')} with JAX {version('jax')}"
    can_branch = False

    def buckets(self) -> Buckets:
        return Buckets(map(self.setup.limits.shape, (16, 128, 512, 2048)))

    def build(self, step: StepFunction) -> bytes:
        only = self.setup.options.backend_options.get("pallas")  # a kernel is for one platform
        return to_stablehlo(step, (only,) if only else PLATFORMS)

    def load(self, code: bytes, step: StepFunction) -> Program:
        return load(code, step.signature)
