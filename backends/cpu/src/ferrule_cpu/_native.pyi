import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_Ints = NDArray[np.int32]
_Floats = NDArray[np.float32]

PAGE_TOKENS: int

def instruction_sets() -> list[str]: ...
def trim_heap() -> None: ...
def zeros(num_bytes: int, huge_pages: bool) -> NDArray[np.uint8]: ...
def sample(machine: Machine, logits: _Floats, **arrays: NDArray[np.generic]) -> None: ...

class Machine:
    is_dry: bool
    @property
    def dry_bytes(self) -> int: ...
    def __init__(self, isa: str, num_threads: int, quantize_activations: bool = True) -> None: ...
    def close(self) -> None: ...

class BlockFormat(enum.Enum):
    q8_0 = 3
    q4_0 = 4
    q5_0 = 5
    q4_k = 6
    q5_k = 7
    q6_k = 8
    q2_k = 9
    q3_k = 10
    iq4_nl = 11
    mxfp4 = 12
    int4_g128 = 13
    int4_g32 = 14
    int8_g128 = 15
    int8_g32 = 16
    fp8_g128 = 17
    fp8_g32 = 18
    fp4_g16 = 19
    table = 20

class Matrix:
    def __init__(
        self,
        machine: Machine,
        data: Tensor,
        gated: bool,
        blocks: BlockFormat | None = None,
        consume: bool = False,
        table: Sequence[int] = (),
    ) -> None: ...

class Norm:
    def __init__(self, gain: _Floats, bias: _Floats | None, eps: float, centred: bool) -> None: ...

class PoolMode(enum.Enum):
    first = 0
    last = 1
    max = 2
    mean = 3
    mean_sqrt_len = 4
    weighted_mean = 5

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu = 2
    gelu_tanh = 3
    relu = 4
    relu2 = 5
    sigmoid = 6

class Routing(enum.Enum):
    softmax = 0
    normalised = 1
    sigmoid = 2
    normalised_sigmoid = 3
    sparse_mixer = 4
    given = 5

class Router:
    def __init__(
        self,
        num_active: int,
        routing: Routing,
        jitter: float = 0,
        bias: _Floats | None = None,
        num_groups: int = 1,
        num_active_groups: int = 1,
        scales: _Floats | None = None,
    ) -> None: ...

class Gating:
    def __init__(self, limit: float, alpha: float, up_offset: float) -> None: ...

class Function(enum.Enum):
    scale = 0
    shift = 1
    soft_cap = 2
    at_most = 3
    at_least = 4

class Caches:
    def __init__(self, tensors: Sequence[Tensor], /) -> None: ...

class States:
    def __init__(self, tensors: Sequence[Tensor], /) -> None: ...

class Layout:
    def __init__(
        self,
        caches: Caches,
        positions: _Ints,
        query_starts: _Ints,
        seq_lens: _Ints,
        slots: _Ints,
        block_tables: _Ints,
        horizons: _Ints | None = None,
    ) -> None: ...
    def add_states(self, states: States, table: _Ints) -> None: ...

class Program:
    def __init__(self, machine: Machine, num_inputs: int, num_outputs: int) -> None: ...
    @property
    def num_ops(self) -> int: ...
    def buffer(self, width: int, selected: bool) -> int: ...
    def workspace_bytes(self, num_tokens: int, num_logits: int, /) -> int: ...
    def embed(
        self,
        table: Matrix,
        target: int,
        by_position: bool = False,
        scale: float = 1.0,
        first_id: int | None = None,
    ) -> None: ...
    def overlay(self, source: int, target: int, /) -> None: ...
    def reorder(self, source: int, order: Tensor, target: int, /) -> None: ...
    def pad(self, source: int, before: int, target: int, /) -> None: ...
    def add(self, source: int, residual: int, target: int, /) -> None: ...
    def multiply(self, source: int, factors: int, target: int, /) -> None: ...
    def map(self, function: Function, constant: float, source: int, target: int, /) -> None: ...
    def copy(self, source: int, start: int, width: int, target: int, at: int, /) -> None: ...
    def select(self, source: int, target: int, /) -> None: ...
    def pool(self, mode: PoolMode, source: int, target: int, /) -> None: ...
    def attend_ragged(
        self,
        source: int,
        target: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        window: int,
        scale: float,
        soft_cap: float,
        is_causal: bool,
        bias: _Floats | None = None,
        cos_sin: _Floats | None = None,
        reads_rotary_rows: bool = False,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> None: ...
    def norm(
        self,
        norm: Norm,
        source: int,
        target: int,
        num_groups: int = 1,
        gates: int | None = None,
        activation: Activation = ...,
    ) -> None: ...
    def gate(self, activation: Activation, source: int, target: int, /) -> None: ...
    def matmul(
        self,
        parts: Sequence[Matrix],
        source: int,
        target: int,
        bias: _Floats | None = None,
        norm: Norm | None = None,
        activation: Activation = ...,
        residual: int | None = None,
    ) -> None: ...
    def adapt(
        self,
        down: Tensor,
        up: Tensor,
        widths: Sequence[int],
        source: int,
        target: int,
        low: int,
        selected: bool,
        first_id: int | None = None,
    ) -> None: ...
    def rotate(
        self, cos_sin: _Floats, reads_rotary_rows: bool, head_dim: int, target: int
    ) -> None: ...
    def attend(
        self,
        source: int,
        target: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        window: int,
        scale: float,
        soft_cap: float,
        index: int,
        group: int,
        cos_sin: _Floats | None = None,
        reads_rotary_rows: bool = False,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        is_chunked: bool = False,
        sees_ahead: bool = False,
        sinks: _Floats | None = None,
        value_norm: Norm | None = None,
        latent_dim: int = 0,
    ) -> None: ...
    def multiply_heads(
        self, matrices: Sequence[Matrix], source: int, target: int, tails: int | None = None
    ) -> None: ...
    def gain(self, factors: _Floats, source: int, target: int, /) -> None: ...
    def convolve(
        self,
        source: int,
        target: int,
        index: int,
        weight: _Floats,
        bias: _Floats | None,
        activation: Activation,
    ) -> None: ...
    def scan(
        self,
        source: int,
        dt: int,
        target: int,
        index: int,
        num_heads: int,
        num_key_heads: int,
        key_dim: int,
        value_dim: int,
        rates: _Floats,
        dt_bias: _Floats,
        skip: _Floats | None = None,
        beta: int | None = None,
    ) -> None: ...
    def route(self, router: Router, target: int, /) -> None: ...
    def experts(
        self,
        ups: Sequence[Matrix],
        downs: Sequence[Matrix],
        source: int,
        target: int,
        scores: int,
        inner: int,
        partial_sums: int,
        activation: Activation,
        router: Router,
        up_bias: _Floats | None = None,
        down_bias: _Floats | None = None,
        gating: Gating | None = None,
        scales_input: bool = False,
    ) -> None: ...
    def run(
        self,
        external: list[_Floats],
        num_tokens: int,
        token_ids: _Ints | None = None,
        logit_indices: _Ints | None = None,
        layout: Layout | None = None,
        rotary_rows: _Ints | None = None,
        is_embedded: _Ints | None = None,
        adapter_slots: _Ints | None = None,
        linger: bool = False,
        seconds: NDArray[np.float64] | None = None,
    ) -> None: ...
