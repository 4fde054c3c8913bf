"""Launch settings for AMD GPUs.

The tiles fit 64 KiB of LDS and spill no register, which tests/rocm checks by compiling them. None
has been timed.
"""

from typing import Any

from ferrule.backend import CacheSpec, Setup

from ._gpu.attention import PagedAttention
from ._gpu.chip import Chip, Launcher, power_of_two
from ._gpu.kernels.attention import AttentionTile

# By head size: for decodes, for prompts, and for either in float32, as (rows, keys, warps, stages).
_CDNA_TILES = {
    64: ((16, 64, 4, 2), (128, 64, 4, 2), (16, 32, 4, 1)),
    128: ((16, 64, 4, 2), (128, 32, 4, 2), (16, 16, 4, 1)),
    256: ((16, 32, 4, 1), (64, 32, 4, 1), (16, 16, 4, 1)),
    512: ((16, 16, 8, 1), (32, 16, 8, 1), (16, 16, 8, 1)),
}
_RDNA_TILES = {
    64: ((16, 32, 4, 1), (64, 32, 4, 1), (16, 16, 8, 1)),
    128: ((16, 16, 4, 1), (64, 16, 8, 1), (16, 16, 16, 1)),
    256: ((16, 32, 8, 1), (32, 32, 8, 1), (16, 16, 8, 1)),
    512: ((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 16, 1)),
}
_RDNA_QUERY_CHANNELS = 128  # a Radeon's registers hold no longer query beside a tile of keys
_CDNA_QUERY_BYTES = 1024
_RDNA_MATMUL = {"num_warps": 8, "num_stages": 1}  # spreads the shared tile over more registers
RDNA_SETTINGS = {
    "_multiply": _RDNA_MATMUL,
    "_multiply_blocks": _RDNA_MATMUL,
    "_multiply_grouped": _RDNA_MATMUL,
    "_multiply_heads": _RDNA_MATMUL,
    "_prepare_chunks": _RDNA_MATMUL,
    "_scan_chunks": _RDNA_MATMUL,
    "_attend_ragged": _RDNA_MATMUL | {"BLOCK_N": 16},
}


def is_cdna(arch: str) -> bool:
    """Instinct cards have waves of 64 lanes and 512 registers a lane; Radeons have 32 and 256."""
    return arch.startswith("gfx9")


def compiler_options(arch: str) -> dict[str, Any]:
    """A decode has 16 rows, which only the 16 x 16 matrix instructions take."""
    return {"matrix_instr_nonkdim": 16} if is_cdna(arch) else {}


def attention_tiles(
    arch: str, setup: Setup, spec: CacheSpec
) -> tuple[AttentionTile, AttentionTile]:
    table = _CDNA_TILES if is_cdna(arch) else _RDNA_TILES
    size = max(power_of_two(spec.latent_dim or spec.head_dim), 64)
    narrow, wide, float32 = table[size]
    if setup.dtype.itemsize > 2:
        narrow = wide = float32
    elif setup.options.deterministic:  # a token must meet the same code as a decode and in a prompt
        wide = narrow
    is_long = size * setup.dtype.itemsize > _CDNA_QUERY_BYTES
    in_runs = is_long if is_cdna(arch) else size > _RDNA_QUERY_CHANNELS
    return AttentionTile(*narrow, in_runs=in_runs), AttentionTile(*wide, in_runs=in_runs)


class AmdLauncher(Launcher):
    def __init__(self, chip: Chip, arch: str) -> None:
        super().__init__(chip)
        self._options |= compiler_options(arch)
        self._settings = {} if is_cdna(arch) else RDNA_SETTINGS

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        constants.pop("maxnreg", None)  # NVIDIA's
        if constants.get("num_stages", 0) > 2:
            constants["num_stages"] = 2  # LDS holds no more
        constants |= self._settings.get(kernel.__name__, {})
        super().__call__(kernel, grid, *args, **constants)


class AmdAttention(PagedAttention):
    def __init__(self, setup: Setup, launch: Launcher, arch: str) -> None:
        super().__init__(setup, launch)
        self._tiles = [attention_tiles(arch, setup, spec) for spec in setup.cache_groups]
