"""What the backend declares, and its buckets."""

import os
from importlib.metadata import version

import torch
from torch import nn

from ferrule.backend import AheadOfTime, Backend, Buckets, Graph, Program, Setup, StepFunction

# JAX and libtpu read these as they start.
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("ENABLE_RUNTIME_UPTIME_TELEMETRY", "0")

from .attention import JaxAttention
from .convert import to_stablehlo
from .runtime import Arrays, JaxMemory, JaxTransfers, load


class JaxBackend(Backend):
    dtypes = (torch.bfloat16, torch.float32)
    features = Backend.features | {"images", "lora", "pooling", "recurrent"}
    max_num_batched_tokens = 512
    max_num_seqs = 32
    _has_states = False

    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        self._has_states |= isinstance(module, Graph) and "state_table" in module.inputs
        return module

    def buffers(self) -> Arrays:
        return Arrays()

    def attention(self, setup: Setup) -> JaxAttention:
        return JaxAttention(setup)

    def graphs(self, setup: Setup) -> AheadOfTime:
        # The recurrent ops' references are unrolled, token by token.
        return JaxGraphs(setup, (1, 8) if self._has_states else (16, 128, 512, 2048))

    def memory(self, setup: Setup) -> JaxMemory:
        return JaxMemory(setup)

    def transfers(self, setup: Setup) -> JaxTransfers:
        return JaxTransfers(setup)


class JaxGraphs(AheadOfTime):
    version = f"{version('ferrule-jax')} with JAX {version('jax')}"
    can_branch = False

    def __init__(self, setup: Setup, bucket_sizes: tuple[int, ...]) -> None:
        super().__init__(setup)
        self._bucket_sizes = bucket_sizes

    def buckets(self) -> Buckets:
        return Buckets(map(self.setup.limits.shape, self._bucket_sizes))

    def build(self, step: StepFunction) -> bytes:
        return to_stablehlo(step)

    def load(self, code: bytes, step: StepFunction) -> Program:
        return load(code, step.signature)
