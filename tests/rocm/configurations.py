"""Every configuration that the backend can choose for a chip: kernel, tile and launch settings.

They are found by starting engines, so a new tile or kernel needs no entry here, unless it takes
a model or an option that none of those engines has. Its test then fails, and says so.
"""

import re
from functools import cache
from pathlib import Path

import pytest
import torch

from ferrule.backend import BLOCK_FORMATS, WEIGHT_FORMATS, Rotary, RotarySpec
from ferrule.cli.bench.shapes import ALL_SHAPES, SHAPES
from ferrule.models.pooling.recipe import PoolingChoices
from ferrule_rocm._gpu import kernels
from ferrule_rocm._gpu.draft_ops import FusedDraftOps
from ferrule_rocm._gpu.kernels.norm import add_partials
from ferrule_rocm._gpu.kernels.rotary import rotate
from tests.rocm.compiling import assert_fit, declared, record, record_call
from tests.support.tiny_models import NEMOTRON_3_NANO

HOPPERS = {"multiply_vector", "multiply_experts", "_expand_latents"}  # and all that are in Gluon
KERNELS = sorted(
    {
        name
        for path in Path(kernels.__file__).parent.glob("*.py")
        if path.stem != "chain"
        for name in re.findall(r"@triton\.jit.*\ndef (\w+)\([^)]*CHAINED", path.read_text())
    }
    - HOPPERS
)
NEEDS_FORMAT = {"_quantize": "fp8", "_multiply_blocks": "q8_0", "_dequantize": "q8_0"}

EXPERTS = SHAPES["qwen3-30b-a3b"]
CAPPED = SHAPES["llama-3.1-8b"] | {"model_type": "gemma2", "rope_parameters": None}
"""A window and a soft cap, with which attention needs the most registers."""
MEAN = PoolingChoices("embed", {"pooling_type": "MEAN"})
HYBRID = SHAPES["llama-3.1-8b"] | {
    "model_type": "qwen3_5_text",
    "full_attention_interval": 2,
    "rope_parameters": None,
}
UNGATED = NEMOTRON_3_NANO | {"hybrid_override_pattern": "ME*"}
LATENT = ALL_SHAPES["glm-4.7-flash"] | {"mlp_layer_types": ["dense"] * 2}


def draft(launch, x, rows):
    ops = FusedDraftOps(launch)
    ops.spread_logits(x, rows)
    ops.accept(rows.view(4, 4), rows, rows, x, rows)
    ops.pick(rows, 2, 4, rows)


@cache
def launches_of_every_kind(arch):
    backend, launches = declared(arch), []
    for dtype in ("bfloat16", "float32"):
        for head_dim in (16, 32, 64, 128, 256, 512):
            launches += record(arch, CAPPED | {"head_dim": head_dim}, dtype)
        launches += record(arch, EXPERTS, dtype)
        launches += record(arch, HYBRID, dtype)
        launches += record(arch, UNGATED, dtype)
        launches += record(arch, LATENT, dtype)
        launches += record(arch, SHAPES["llama-3.1-8b"], dtype, pooling=MEAN)
        launches += record(arch, CAPPED, dtype, deterministic=True)
        if "lora" in backend.features:
            for rank in (8, 64, 256):
                launches += record(arch, CAPPED, dtype, num_adapter_slots=2, max_adapter_rank=rank)
        for format in sorted(backend.weight_formats & {"fp8", *BLOCK_FORMATS}):
            launches += record(arch, EXPERTS, dtype, quantization=format)
    for block_size in backend.block_sizes[1:]:
        launches += record(arch, CAPPED, "bfloat16", block_size=block_size)
    partials = torch.empty(8, 16, 4096, dtype=torch.bfloat16, device="meta")
    launches += record_call(arch, add_partials, partials, partials.dtype)
    rotary = Rotary(RotarySpec(head_dim=128, dim=128), partials.new_empty(16, 128).float())
    launches += record_call(arch, rotate, rotary, partials[0], partials[0, :, 0].int())
    launches += record_call(arch, draft, partials[0], partials[0, :, 0].int())
    return launches + record(arch, SHAPES["pythia-2.8b"], "float16", deterministic=True)


def traits(launch):
    """Its configuration, and its weight format. Launch settings are the names in lower case."""
    constants = launch.constants
    chosen = {k: v for k, v in constants.items() if k.startswith("BLOCK") or k.islower()}
    return {(launch.args[0].itemsize, *chosen.items()), constants.get("FORMAT")}


def covering(launches):
    """A few that have every trait between them."""
    chosen, missing = [], set().union(*map(traits, launches))
    while missing:
        chosen.append(max(launches, key=lambda launch: len(traits(launch) & missing)))
        missing -= traits(chosen[-1])
    return chosen


def suite(arch):
    """Each chip has a test file, so that several processes can share the work."""

    class Suite:
        @pytest.fixture(params=KERNELS)
        def launches(self, request):
            name, everything = request.param, launches_of_every_kind(arch)
            if found := [launch for launch in everything if launch.name == name]:
                return found
            if NEEDS_FORMAT.get(name, "dense") not in declared(arch).weight_formats:
                pytest.skip(f"{arch} has no {NEEDS_FORMAT[name]} weights")
            pytest.fail(f"no engine launched {name}; add one to launches_of_every_kind")

        def test_every_configuration(self, launches):
            assert_fit(arch, covering(launches))

        @pytest.mark.slow
        def test_every_variant(self, launches):
            assert_fit(arch, launches)

        @pytest.mark.slow
        @pytest.mark.parametrize("format", sorted(WEIGHT_FORMATS.keys() - set(BLOCK_FORMATS)))
        def test_the_formats_of_checkpoints(self, format):
            if format not in declared(arch).weight_formats:
                pytest.skip(f"{arch} has no {format} weights")
            launches = record(arch, EXPERTS, "bfloat16", quantization=format)
            assert_fit(arch, covering([each for each in launches if each.constants.get("FORMAT")]))

    return Suite
