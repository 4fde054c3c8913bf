"""From a step's export to StableHLO, for the platforms named. It needs no chip."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ferrule.backend import StepFunction

from .attention import paged_attention
from .dtypes import abstract
from .experts import grouped_matmul
from .operators import RULES, Rule
from .translator import translate
from .weights import decode

_OWN_RULES: dict[str, Rule] = {
    "ferrule_jax.paged_attention.default": paged_attention,
    "ferrule_jax.grouped_matmul.default": grouped_matmul,
    "ferrule_jax.decode.default": decode,
}


def to_stablehlo(step: StepFunction, platforms: Sequence[str] = ("cpu",)) -> bytes:
    function = translate(step.export(), RULES | _OWN_RULES)
    packed = jax.ShapeDtypeStruct((step.upload_size,), jnp.int32)
    buffers = map(abstract, step.signature.inputs.values())
    with jax.default_matmul_precision("highest"):  # or a TPU would round float32 to bfloat16
        exported = jax.export.export(jax.jit(function), platforms=platforms)(packed, *buffers)
    return bytes(exported.serialize())
