"""The ops that carry a state of fixed size from each token of a sequence to the next.

Only a backend with the feature "recurrent" meets them. Each ends its inputs with `states`, which is
[num_slots, *spec.state_shape] float32, and with `Batch.state_table`. Their weights are float32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layout import NO_STATE, SPARE_SLOT
from ..specs import Spec
from .pointwise import ACTIVATIONS, ActivationName

Scan = Callable[..., Tensor]
"""The part of an op that looks back: from its tokens' inputs in float32 to their outputs."""


@dataclass(frozen=True, kw_only=True)
class CausalConvSpec(Spec):
    """A convolution of each channel alone, over a token and the `kernel_size - 1` before it."""

    num_channels: int
    kernel_size: int
    activation: ActivationName | None = None

    @property
    def state_shape(self) -> tuple[int, ...]:
        """The last inputs, oldest first."""
        return self.kernel_size - 1, self.num_channels


class CausalConv(nn.Module):
    """Convolves `x` along its sequence, and activates.

    Attributes:
        weight: [kernel_size, num_channels] The last row is for the token itself.
        bias: [num_channels]
    """

    def __init__(self, spec: CausalConvSpec, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.spec, self.weight, self.bias = spec, weight, bias

    def forward(self, x: Tensor, states: Tensor, state_table: Tensor) -> Tensor:
        return self._around(partial(_scan, self._step, states, state_table), x)

    def _around(self, scan: Scan, x: Tensor) -> Tensor:
        y = scan(x.float())
        y = y if self.bias is None else y + self.bias
        return (ACTIVATIONS[name](y) if (name := self.spec.activation) else y).to(x.dtype)

    def _step(self, state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        window = torch.cat((state, x[None]))
        return window[1:], (window * self.weight).sum(dim=0)


@dataclass(frozen=True, kw_only=True)
class ScanSpec(Spec):
    """The heads of a layer whose state is a matrix from keys to values.

    Attributes:
        num_key_heads: Head `h` takes query and key `h // (num_heads // num_key_heads)`. Mamba
            calls these groups, and `key_dim` the state size.
    """

    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.num_heads, self.key_dim, self.value_dim

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.num_heads * self.value_dim


class GatedDelta(nn.Module):
    """The gated delta rule: a state decays, and then its answer to the key moves to the value.

    Attributes:
        rates: [num_heads] Negative. A state decays by `exp(rates * softplus(dt + dt_bias))`.
        dt_bias: [num_heads]
    """

    def __init__(self, spec: ScanSpec, rates: Tensor, dt_bias: Tensor) -> None:
        super().__init__()
        self.spec, self.rates, self.dt_bias = spec, rates, dt_bias

    def forward(
        self, qkv: Tensor, dt: Tensor, beta: Tensor, states: Tensor, state_table: Tensor
    ) -> Tensor:
        """Queries and keys are scaled to unit length, and the move is by `sigmoid(beta)`."""
        return self._around(partial(_scan, self._step, states, state_table), qkv, dt, beta)

    def _around(self, scan: Scan, qkv: Tensor, dt: Tensor, beta: Tensor) -> Tensor:
        spec = self.spec
        query, key, value = qkv.float().split([spec.key_width, spec.key_width, spec.value_width], 1)
        query, key = (_unit_length(_for_each_head(spec, x)) for x in (query, key))
        value = value.unflatten(1, (spec.num_heads, -1))
        log_decay = self.rates * F.softplus(dt.float() + self.dt_bias)
        inputs = query * spec.key_dim**-0.5, key, value, log_decay, beta.float().sigmoid()
        return scan(*inputs).flatten(1).to(qkv.dtype)

    @staticmethod
    def _step(
        state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        state = state * log_decay.exp()[:, None, None]
        change = beta[:, None] * (value - _answer(state, key))
        state = state + key[:, :, None] * change[:, None]
        return state, _answer(state, query)


class SSMScan(nn.Module):
    """Mamba 2's selective scan: a state decays, and then gains its key times its value.

    Attributes:
        rates: [num_heads] Mamba's A. A state decays by `exp(rates * softplus(dt + dt_bias))`.
        dt_bias: [num_heads]
        skip: [num_heads] Mamba's D: so much of the value joins the output.
    """

    def __init__(self, spec: ScanSpec, rates: Tensor, dt_bias: Tensor, skip: Tensor) -> None:
        super().__init__()
        self.spec, self.rates, self.dt_bias, self.skip = spec, rates, dt_bias, skip

    def forward(self, xbc: Tensor, dt: Tensor, states: Tensor, state_table: Tensor) -> Tensor:
        """`xbc` is Mamba's x, B and C side by side: the values, the keys and the queries."""
        return self._around(partial(_scan, self._step, states, state_table), xbc, dt)

    def _around(self, scan: Scan, xbc: Tensor, dt: Tensor) -> Tensor:
        spec = self.spec
        value, key, query = xbc.float().split([spec.value_width, spec.key_width, spec.key_width], 1)
        query, key = (_for_each_head(spec, x) for x in (query, key))
        value, dt = value.unflatten(1, (spec.num_heads, -1)), F.softplus(dt.float() + self.dt_bias)
        y = scan(query, key, value * dt[..., None], self.rates * dt) + self.skip[:, None] * value
        return y.flatten(1).to(xbc.dtype)

    @staticmethod
    def _step(
        state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor
    ) -> tuple[Tensor, Tensor]:
        state = state * log_decay.exp()[:, None, None] + key[:, :, None] * value[:, None]
        return state, _answer(state, query)


def _scan(
    step: Callable[..., tuple[Tensor, Tensor]], states: Tensor, table: Tensor, *inputs: Tensor
) -> Tensor:
    """Each token's output of `step(state, *inputs)`. One at a time keeps the shapes static."""
    tokens = torch.arange(len(inputs[0]), dtype=torch.int32, device=table.device)[:, None]
    starts, stops, reads, writes = table.unbind(1)
    is_own = (starts <= tokens) & (tokens < stops)

    def by_token(slots: Tensor) -> list[Tensor]:
        slots = torch.where(is_own, slots, SPARE_SLOT).sum(dim=1, dtype=torch.int32)
        return list(slots[:, None].unbind())

    outputs, rows = [], zip(*(x.unbind() for x in inputs), strict=True)
    reads = torch.where(tokens == starts, reads, writes)
    for read, write, row in zip(by_token(reads), by_token(writes), rows, strict=True):
        before = torch.where(read == NO_STATE, 0, states.index_select(0, read.clamp(min=0))[0])
        after, output = step(before, *row)
        states.index_put_((write,), after[None])
        outputs.append(output)
    return torch.stack(outputs)


def _for_each_head(spec: ScanSpec, keys: Tensor) -> Tensor:
    heads = keys.unflatten(1, (spec.num_key_heads, 1, -1))
    return heads.expand(-1, -1, spec.num_heads // spec.num_key_heads, -1).flatten(1, 2)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + 1e-6)


def _answer(state: Tensor, key: Tensor) -> Tensor:
    return (state * key[:, :, None]).sum(dim=1)
