"""Each chip's own file compiles its configurations. These cross them with models and caches."""

import itertools

import pytest

from ferrule.backend import Backend
from ferrule.cli.bench.shapes import SHAPES
from ferrule_rocm.launch import RDNA_SETTINGS
from tests.rocm.compiling import WAVES, assert_fit, record
from tests.rocm.configurations import KERNELS

WINDOWED = SHAPES["qwen2-7b"] | {"use_sliding_window": True, "max_window_layers": 1}
MODELS = SHAPES | {f"windowed-heads-of-{n}": WINDOWED | {"head_dim": n} for n in (64, 128, 192)}


def only(launches, *prefixes):
    return [launch for launch in launches if launch.name.startswith(prefixes)]


def test_a_radeons_settings_are_for_kernels_that_exist():
    assert RDNA_SETTINGS.keys() <= set(KERNELS)


def test_a_tile_that_is_too_large_is_caught():
    (launch, *_) = only(record("gfx1100", SHAPES["llama-3.1-8b"], "bfloat16"), "_attend")
    launch.constants.update(BLOCK_N=64)
    with pytest.raises(AssertionError, match="vgpr_spill_count, over 0"):
        assert_fit("gfx1100", [launch])


@pytest.mark.parametrize("num_blocks", [256, 2**20])
def test_the_cache_write_on_both_sides_of_2_gib(num_blocks):
    """AMD's compiler fails on a `tl.where` between pointers of the two kinds."""
    launches = record("gfx942", SHAPES["llama-3.1-8b"], "bfloat16", num_blocks=num_blocks)
    assert_fit("gfx942", only(launches, "_rotate_and_store"))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("arch", WAVES)
def test_every_model_in_every_dtype(arch, model, dtype):
    for deterministic in (False, True):
        launches = record(arch, MODELS[model], dtype, deterministic=deterministic)
        assert_fit(arch, only(launches, "_attend", "_multiply"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["llama-3.2-1b", "pythia-2.8b", "windowed-heads-of-128", "windowed-heads-of-192"]
)
@pytest.mark.parametrize("arch", WAVES)
def test_every_block_size_in_caches_on_both_sides_of_2_gib(arch, model):
    """Triton reads a tensor below that size with other instructions."""
    for size, num_blocks in itertools.product(Backend.block_sizes, (256, 2**20)):
        launches = record(arch, MODELS[model], "bfloat16", block_size=size, num_blocks=num_blocks)
        assert_fit(arch, only(launches, "_attend", "_rotate_and_store"))
