"""ATen's operators in JAX, by overload. A rule need not give the right dtype: it is cast after."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .dtypes import jax_dtype

Rule = Callable[..., Any]

_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"


def _along(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    return *[slice(None)] * (dim % x.ndim), index


def _slice(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    return x[_along(x, dim, slice(*slice(start, end, step).indices(x.shape[dim])))]


def _indices(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(x: Array, indices: Sequence[Array], values: Array, accumulate: bool = False) -> Any:
    target = x.at[_indices(indices)]
    return target.add(values) if accumulate else target.set(values)


def _gather(x: Array, dim: int, index: Array) -> Array:
    places = list(jnp.indices(index.shape, sparse=True))
    places[dim] = index
    return x[tuple(places)]


def _expand(x: Array, sizes: Sequence[int]) -> Array:
    return jnp.broadcast_to(
        x, [x.shape[i - len(sizes)] if n < 0 else n for i, n in enumerate(sizes)]
    )


def _split(x: Array, size: int, dim: int = 0) -> list[Array]:
    return jnp.split(x, [*range(size, x.shape[dim], size)], dim)


def _pad(x: Array, widths: Sequence[int], value: float = 0) -> Array:
    """`widths` has a pair for each of the last axes, the very last first."""
    edges = [(widths[i], widths[i + 1], 0) for i in range(0, len(widths), 2)]
    edges += [(0, 0, 0)] * (x.ndim - len(edges))
    return lax.pad(x, jnp.asarray(value, x.dtype), edges[::-1])


def _linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    y = jnp.einsum("...i,oi->...o", x, weight, preferred_element_type=jnp.float32)
    return y if bias is None else y + bias


def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


def _topk(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    _, indices = lax.top_k(x if largest else -x, k, axis=dim)
    return jnp.take_along_axis(x, indices, dim), indices


def _reduction(function: Rule) -> Rule:
    def rule(x: Array, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
        x = x.astype(jax_dtype(dtype)) if dtype else x
        return function(x, axis=None if dim == [] else dim, keepdims=keepdim)

    return rule


def _widened(function: Rule) -> Rule:
    """Torch computes on bfloat16 in float32, and rounds only the result."""

    def widen(x: Any) -> Any:
        return x.astype(jnp.float32) if getattr(x, "dtype", None) == jnp.bfloat16 else x

    return lambda *args, **kwargs: function(*map(widen, args), **kwargs)


_ARITHMETIC: dict[str, Rule] = {
    "add.Tensor add.Scalar": lambda x, y, alpha=1: x + (y if alpha == 1 else alpha * y),
    "sub.Tensor sub.Scalar": lambda x, y, alpha=1: x - (y if alpha == 1 else alpha * y),
    "mul.Tensor mul.Scalar": jnp.multiply,
    "div.Tensor div.Scalar": jnp.divide,
    "floor_divide floor_divide.Scalar": jnp.floor_divide,
    "remainder.Tensor remainder.Scalar": jnp.remainder,
    "fmod.Tensor fmod.Scalar": jnp.fmod,
    "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": jnp.power,
    **{name: getattr(jnp, name) for name in ("abs", "cos", "exp", "log", "log1p", "maximum")},
    **{name: getattr(jnp, name) for name in ("minimum", "reciprocal", "sin", "sqrt", "square")},
    "tanh": jnp.tanh,
    "isnan": jnp.isnan,
    "isinf": jnp.isinf,
    "neg": jnp.negative,
    "rsqrt": lax.rsqrt,
    "clamp clamp.Tensor clamp_min": jnp.clip,
    "clamp_max": jnp.minimum,
    **{name: getattr(jax.nn, name) for name in ("relu", "sigmoid", "silu")},
    "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "softplus": _softplus,
    "softmax.int _softmax": lambda x, dim, _=None: jax.nn.softmax(x, dim),
    "log_softmax.int _log_softmax": lambda x, dim, _=None: jax.nn.log_softmax(x, dim),
    "sum sum.dim_IntList": _reduction(jnp.sum),
    "cumsum": lambda x, dim, dtype=None: jnp.cumsum(x, dim, dtype and jax_dtype(dtype)),
    "mean mean.dim": _reduction(jnp.mean),
}

_OTHERS: dict[str, Rule] = {
    **{f"{op}.Tensor {op}.Scalar": getattr(operator, op) for op in _COMPARISONS},
    "bitwise_and.Tensor bitwise_and.Scalar __and__.Tensor __and__.Scalar": jnp.bitwise_and,
    "bitwise_or.Tensor bitwise_or.Scalar __or__.Tensor __or__.Scalar": jnp.bitwise_or,
    "bitwise_xor.Tensor bitwise_xor.Scalar __xor__.Tensor __xor__.Scalar": jnp.bitwise_xor,
    "bitwise_left_shift.Tensor __lshift__.Scalar": jnp.left_shift,
    "bitwise_right_shift.Tensor __rshift__.Scalar": jnp.right_shift,
    **{name: getattr(jnp, name) for name in ("bitwise_not", "logical_and", "logical_not")},
    "where.self where.ScalarSelf where.ScalarOther where.Scalar": jnp.where,
    "all all.dim all.dims": _reduction(jnp.all),
    "any any.dim any.dims": _reduction(jnp.any),
    "amax": _reduction(jnp.max),
    "argmax": _reduction(jnp.argmax),
    "topk": _topk,
    "linear": _linear,
    "matmul mm bmm": jnp.matmul,
    "einsum": lambda equation, operands, path=None: jnp.einsum(equation, *operands),
    "arange arange.start arange.start_step": lambda *bounds, **_: jnp.arange(*bounds),
    "scalar_tensor": lambda value, **_: value,
    "full": lambda shape, value, **_: jnp.full(shape, value),
    "new_full": lambda x, shape, value, **_: jnp.full(shape, value),
    "new_zeros": lambda x, shape, **_: jnp.zeros(shape),
    "full_like": lambda x, value, **_: jnp.full(x.shape, value),
    "zeros_like": lambda x, **_: jnp.zeros_like(x),
    "_to_copy clone alias detach lift_fresh_copy": lambda x, **_: x,
    "_assert_tensor_metadata": lambda *_, **__: None,
    "copy": lambda x, source: jnp.broadcast_to(source, x.shape),
    "view.dtype": lambda x, dtype: x.view(jax_dtype(dtype)),
    "expand": _expand,
    "flip": jnp.flip,
    "permute": jnp.transpose,
    "transpose.int": jnp.swapaxes,
    "mT": jnp.matrix_transpose,
    "cat": jnp.concatenate,
    "stack": jnp.stack,
    "constant_pad_nd": _pad,
    "split.Tensor": _split,
    "split_with_sizes": lax.split,
    "unbind.int": lambda x, dim=0: jnp.unstack(x, axis=dim),
    "select.int": lambda x, dim, index: lax.index_in_dim(x, index, dim % x.ndim, keepdims=False),
    "slice.Tensor": _slice,
    "index_select": lambda x, dim, index: x[_along(x, dim, index)],
    "index.Tensor": lambda x, indices: x[_indices(indices)],
    "embedding": lambda table, ids, *_: table[ids],
    "gather": _gather,
    "index_put": _index_put,
    "index_copy": lambda x, dim, index, values: x.at[_along(x, dim, index)].set(values),
}


def _overloads(names: str) -> list[str]:
    return [f"aten.{name}" if "." in name else f"aten.{name}.default" for name in names.split()]


RESHAPES = frozenset(_overloads("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims"))
RULES: dict[str, Rule] = {
    **{op: _widened(rule) for names, rule in _ARITHMETIC.items() for op in _overloads(names)},
    **{op: rule for names, rule in _OTHERS.items() for op in _overloads(names)},
    str(operator.getitem): operator.getitem,
}
