"""What the backend declares, and which ops it gives to ONNX's own operators."""

from importlib.metadata import version

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.onnx.ops import rotary_embedding as rotate

from ferrule.backend import (
    AheadOfTime,
    Backend,
    Buckets,
    Graph,
    Norm,
    Program,
    Rotary,
    Setup,
    StepFunction,
)

from .attention import OnnxAttention
from .convert import to_onnx
from .runtime import OnnxTransfers, Runtime


class OnnxBackend(Backend):
    dtypes = (torch.float32,)
    features = Backend.features | {"images", "lora", "pooling", "recurrent"}
    features |= {"weight_updates", "processed_logprobs"}
    option_names = frozenset({"provider", "provider_options"})
    max_num_batched_tokens = 512
    max_num_seqs = 32
    selects_rows_early = True
    _has_states = False

    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        self._has_states |= isinstance(module, Graph) and "state_table" in module.inputs
        if type(module) is Norm and module.spec.only_uses("size", "eps", kind=["rms"]):
            return OnnxNorm(module.spec, module.weight) if module.bias is None else module
        if type(module) is Rotary and module.spec.only_uses("head_dim", "dim"):
            return OnnxRotary(module.spec, module.cos_sin)
        return module

    def buffers(self) -> Runtime:
        return Runtime(**self.options.backend_options)

    def attention(self, setup: Setup) -> OnnxAttention:
        return OnnxAttention(setup)

    def graphs(self, setup: Setup) -> AheadOfTime:
        # The recurrent ops' references are unrolled, token by token.
        return OnnxGraphs(setup, (1, 8) if self._has_states else (1, 16, 32, 128, 512, 2048))

    def transfers(self, setup: Setup) -> OnnxTransfers:
        return OnnxTransfers(setup)


class OnnxGraphs(AheadOfTime):
    version = version("ferrule-onnx")
    samples_on_host = True

    def __init__(self, setup: Setup, bucket_sizes: tuple[int, ...]) -> None:
        super().__init__(setup)
        self._bucket_sizes = bucket_sizes

    def buckets(self) -> Buckets:
        return Buckets(map(self.setup.limits.shape, self._bucket_sizes))

    def build(self, step: StepFunction) -> bytes:
        return to_onnx(step)

    def load(self, code: bytes, step: StepFunction) -> Program:
        assert isinstance(self.setup.buffers, Runtime)
        return self.setup.buffers.load(code, step.signature)


class OnnxNorm(Norm):
    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.spec.size:
            return self.forward(x.reshape(-1, self.spec.size)).view(x.shape)
        return F.rms_norm(x, [self.spec.size], self.weight, self.spec.eps)


class OnnxRotary(Rotary):
    def forward(self, x: Tensor, rows: Tensor) -> Tensor:
        cos, sin = F.embedding(rows[None], self.cos_sin).chunk(2, -1)
        heads, dim = x.shape[1] // self.spec.head_dim, self.spec.dim
        return rotate(x[None], cos, sin, num_heads=heads, rotary_embedding_dim=dim).squeeze(0)
