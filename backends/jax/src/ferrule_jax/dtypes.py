"""Torch's types and tensors, as JAX takes them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def jax_dtype(dtype: torch.dtype) -> jnp.dtype[Any]:
    """Unless JAX is in its 64-bit mode, that of 64 bits has 32."""
    return jax.dtypes.canonicalize_dtype(jnp.dtype(str(dtype).removeprefix("torch.")))


def abstract(tensor: Tensor) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(tensor.shape), jax_dtype(tensor.dtype))


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """A copy, since JAX may keep the memory that it is given, or read it later."""
    if tensor.dtype == torch.bfloat16:  # which torch does not give to NumPy
        return to_numpy(tensor.view(torch.int16)).view(jnp.bfloat16)
    return tensor.numpy().astype(jax_dtype(tensor.dtype))


def to_torch(array: jax.Array) -> Tensor:
    raw = np.array(array).view(np.uint8)
    return torch.from_numpy(raw).view(getattr(torch, array.dtype.name))
