"""Tile sizes, as rules drawn from benchmarks/gpu/tune.py on an H100. Nothing is tuned at start-up.

Other chips get modest tiles that fit their shared memory, and their vendor's matmuls.

If `deterministic`, no sum may depend on the number of rows. A Hopper's matrix unit sums 16-bit
values alike in any tile. So there even one row takes it, and only a split of the depth is fixed.
"""

from functools import cache

import torch

from ferrule.backend import AdaptSpec, CacheSpec, ExpertMLPSpec, LatentAttentionSpec, Setup

from .chip import Chip, cdiv, power_of_two
from .kernels.adapters import AdapterTile
from .kernels.attention import AttentionTile
from .kernels.matmul import MatmulTile
from .packing import CODINGS, SPAN

ROW_TILES = (16, 32, 64, 128, 256, 512)
"""A matmul's tile changes only where the number of rows passes 1, or one of these."""

PREFETCH_BYTES = 8 * 2**20

_MIN_PARTIAL_DEPTH = 512
_MAX_DEQUANTIZED_COLUMNS = 2**16  # a larger head would take gigabytes
_MAX_DEQUANTIZED_BYTES = 2**31  # of one matmul's experts
_BUSY_EXPERT_TOKENS = 1024
_MAX_HELD_DEPTH = 2**15  # of two rows that a program keeps in its registers
_MAX_EXPANDED_KEYS, _MAX_EXPANDED_WIDTH = 3 * 2**14, 8192  # 1.5 GiB of keys and values
_SHARED_BYTES = 224 * 2**10
_DEEP_ROW = 8192
_FEW_COLUMNS = 256  # as a router has
_MAX_FUSED_DEPTH = 2560  # beyond it, a pass for the activation costs less than cuBLAS gains


@cache
def for_matmul(
    chip: Chip,
    dtype: torch.dtype,
    num_rows: int,
    num_columns: int,
    depth: int,
    *,
    may_split: bool,
    deterministic: bool,
    has_activation: bool = False,
) -> MatmulTile | None:
    """`dtype` is the weights'. None leaves the matmul to the vendor's library."""
    if not chip.is_hopper and dtype.itemsize == 1:
        is_few = num_rows <= 32 or deterministic
        return MatmulTile(32, 64, 256, 3) if is_few else MatmulTile(64, 128, 128, 3)
    if not chip.is_hopper or dtype.itemsize > 2:
        return MatmulTile(32, 64, 32, num_stages=2, programs_per_core=2) if deterministic else None
    if num_rows == 1 and dtype.itemsize == 2 and depth <= _MAX_HELD_DEPTH and not deterministic:
        return _vector_tile(depth)
    num_rows = max(power_of_two(num_rows), ROW_TILES[0])
    is_worth_fusing = has_activation and (num_rows <= 256 or depth <= _MAX_FUSED_DEPTH)
    if num_rows > 128 and not (deterministic or dtype.itemsize == 1 or is_worth_fusing):
        return None
    if deterministic:  # a prompt's partial sums are cheap only if they are narrow
        may_split = may_split and num_columns <= _FEW_COLUMNS
        num_rows = min(num_rows, 64) if may_split else num_rows

    def count(rows: int, columns: int) -> int:
        return cdiv(num_rows, rows) * cdiv(num_columns, columns)

    # The smallest tile that leaves no core a second one, or else the one that streams best.
    is_whole = deterministic and not may_split and dtype.itemsize == 2
    if is_whole and num_rows <= 32 and count(num_rows, 32) <= chip.num_cores:
        sizes = (num_rows, 32, 256, 6)
    elif num_rows <= 64:
        is_long = count(num_rows, 64) > 4 * chip.num_cores
        sizes = (num_rows, 128, 128, 3) if is_long else (num_rows, 64, 256, 3)
    elif num_rows == 128:
        sizes = (64, 64, 128, 6) if count(64, 64) <= chip.num_cores else (64, 128, 128, 4)
    elif num_rows <= 512 and has_activation and count(128, 256) > 0.75 * chip.num_cores:
        sizes = (128, 256, 64, 4)
    elif num_rows <= 512:
        sizes = (128, 64, 128, 4) if count(128, 64) <= chip.num_cores else (128, 128, 64, 6)
    else:
        sizes = (128, 256, 64, 3)
    rows, columns, step, num_stages = sizes

    num_partials = 1
    if may_split and num_rows <= ROW_TILES[-1]:
        most = min(chip.num_cores // count(rows, columns), depth // _MIN_PARTIAL_DEPTH, 4)
        num_partials = power_of_two(most + 1) // 2 or 1
    num_warps = 8 if rows * columns > 64 * 128 else 4
    return MatmulTile(
        rows, columns, step * 2 // dtype.itemsize, num_stages, num_partials, num_warps
    )


@cache
def for_blocks(
    chip: Chip,
    dtype: torch.dtype,
    num_rows: int,
    num_columns: int,
    depth: int,
    *,
    format: str,
    may_split: bool,
    deterministic: bool,
) -> MatmulTile | None:
    """For weights in a block format. None dequantises them for the vendor's library."""
    in_gluon = _unpacks_in_gluon(chip, dtype)
    if num_rows == 1 and in_gluon and not deterministic:
        tile = _row_tile(format)
        if num_columns >= 64 * chip.num_cores:
            return tile
        # Its few programs have more warps, which load further ahead if they have far to go.
        is_deep = depth > _DEEP_ROW and CODINGS[format].low_bits + CODINGS[format].high_bits <= 4
        return tile._replace(num_warps=8, num_stages=1 + is_deep)
    is_many = num_rows > (ROW_TILES[-1] if chip.is_hopper else 64)
    if is_many and num_columns <= _MAX_DEQUANTIZED_COLUMNS and not deterministic:
        return None
    num_rows = max(power_of_two(num_rows), ROW_TILES[0])
    if in_gluon:
        is_large = num_rows > 128 or num_columns >= 128 * chip.num_cores
        tile = _gluon_tile(num_rows, format, is_large=is_large)
    else:
        tile = _block_tile(chip, dtype, 32 if deterministic else num_rows)
    if deterministic and may_split and in_gluon and depth >= _DEEP_ROW:
        # Decodes need the split, so prompts pay for it too.
        sizes = chip, dtype, ROW_TILES[0], num_columns, depth
        few = for_blocks(*sizes, format=format, may_split=True, deterministic=False)
        assert few
        return tile._replace(num_partials=few.num_partials)
    if not may_split or deterministic or is_many:
        return tile
    # A program takes turns at unpacking and multiplying, so a core needs several to stay busy.
    count = cdiv(num_rows, tile.rows) * cdiv(num_columns, tile.columns)
    wanted = chip.num_cores * max(64 // tile.rows, tile.programs_per_core)
    most = min(wanted // count, depth // _MIN_PARTIAL_DEPTH, 8)
    return tile._replace(num_partials=power_of_two(most + 1) // 2 or 1)


@cache
def for_experts(
    chip: Chip,
    dtype: torch.dtype,
    spec: ExpertMLPSpec,
    num_tokens: int,
    depth: int,
    *,
    format: str,
    deterministic: bool,
) -> MatmulTile:
    """It holds twice an expert's mean number of tokens, so few are read twice."""
    is_lone = num_tokens == 1 and dtype.itemsize == 2
    in_gluon = format in CODINGS and _unpacks_in_gluon(chip, dtype)
    if is_lone and in_gluon:
        return _gluon_tile(16, format, is_large=False) if deterministic else _row_tile(format)
    num_tokens = max(power_of_two(num_tokens), ROW_TILES[0])
    rows = power_of_two(min(2 * num_tokens * spec.num_active // spec.num_experts, num_tokens))
    rows = 128 if num_tokens > ROW_TILES[-1] else min(max(rows, 16), 128)
    if in_gluon:
        return MatmulTile(rows, 128, SPAN, 2, num_warps=8 if rows == 128 else 4, in_gluon=True)
    if format in CODINGS:
        return _block_tile(chip, dtype, 32 if deterministic else rows)
    if dtype.itemsize > 2:
        return MatmulTile(16, 32, 32, num_stages=2)
    if not chip.is_hopper:
        return MatmulTile(32 if deterministic else min(rows, 64), 64, 64, num_stages=2)
    if is_lone and format == "dense" and depth <= _MAX_HELD_DEPTH:
        return MatmulTile(16, 64, 128, 4) if deterministic else _vector_tile(depth)
    if rows == 128:
        return MatmulTile(128, 128 if format == "fp8" else 256, 64, num_stages=3, num_warps=8)
    return MatmulTile(rows, 128, 128, 3) if rows < 64 else MatmulTile(64, 128, 64, 4)


def dequantizes_experts(
    chip: Chip, dtype: torch.dtype, spec: ExpertMLPSpec, num_tokens: int, *, deterministic: bool
) -> bool:
    """Whether experts have so many tokens each that it pays to unpack them once, and first."""
    size = spec.num_experts * spec.num_up_parts * spec.inner_size * spec.hidden_size
    is_busy = num_tokens * spec.num_active >= _BUSY_EXPERT_TOKENS * spec.num_experts
    fits = size * dtype.itemsize <= _MAX_DEQUANTIZED_BYTES
    return chip.is_hopper and is_busy and fits and not deterministic


def _vector_tile(depth: int) -> MatmulTile:
    """A warp loads 256 columns at a time. A thread holds eight such loads, of two rows or more."""
    num_warps = min(power_of_two(cdiv(depth, 2 * 256)), 16)
    rows = max(8 // power_of_two(cdiv(depth, 256 * num_warps)), 2)
    return MatmulTile(1, rows, 256 * num_warps, num_stages=1, num_warps=num_warps)


def _unpacks_in_gluon(chip: Chip, dtype: torch.dtype) -> bool:
    return chip.has_gluon and dtype.itemsize == 2


def _row_tile(format: str) -> MatmulTile:
    """Given no limit, the assembler spills formats with high bits to fit them in 80 registers."""
    limit = 128 if CODINGS[format].high_bits else None
    return MatmulTile(1, 16, SPAN, num_stages=1, max_registers=limit, in_gluon=True)


def _gluon_tile(num_rows: int, format: str, *, is_large: bool) -> MatmulTile:
    if is_large:
        return MatmulTile(min(num_rows, 128), 128, SPAN, num_stages=2, num_warps=8, in_gluon=True)
    # The programs that a core is meant to have fill its shared memory, or some cores get more.
    rows, per_core = min(num_rows, 64), 4 if num_rows == 16 else 2
    stage_bytes = rows * SPAN * 2 + 64 * SPAN * CODINGS[format].low_bits // 8
    num_stages = min(_SHARED_BYTES // per_core // stage_bytes, 4)
    return MatmulTile(rows, 64, SPAN, num_stages, programs_per_core=per_core, in_gluon=True)


def _block_tile(chip: Chip, dtype: torch.dtype, rows: int) -> MatmulTile:
    if dtype.itemsize > 2:
        return MatmulTile(16, 16, SPAN, num_stages=1)
    if not chip.is_hopper:
        return MatmulTile(min(rows, 32), 64, SPAN, num_stages=3)
    if rows <= 32:
        return MatmulTile(rows, 64, SPAN, num_stages=3)
    return MatmulTile(min(rows, 128), 128, SPAN, 3 if rows == 64 else 2, num_warps=8)


@cache
def for_adapters(
    chip: Chip, dtype: torch.dtype, spec: AdaptSpec, num_rows: int, *, deterministic: bool
) -> tuple[AdapterTile, AdapterTile]:
    """For `shrink`, which must fit on a core beside a matmul, and for `expand`."""
    if not chip.is_hopper or dtype.itemsize > 2:
        return AdapterTile(16, 16, 64, 2), AdapterTile(16, 64, 16, 2)
    depth = min(max(power_of_two(spec.rank), 16), 32)
    if num_rows > ROW_TILES[-1] and not deterministic:
        columns = min(max(power_of_two(spec.rank * len(spec.widths)), 16), 128)
        return AdapterTile(64, columns, 128, 3), AdapterTile(64, 64, depth, 2)
    return AdapterTile(16, 16, 512, 3), AdapterTile(32, 64, depth, 3)


def for_attention(chip: Chip, setup: Setup, spec: CacheSpec) -> tuple[AttentionTile, AttentionTile]:
    """For narrow tasks, and for wide ones."""
    size = power_of_two(spec.latent_dim or spec.head_dim)
    key_bytes = size * setup.dtype.itemsize
    if size > 256:
        narrow, wide = _for_wide_heads(chip, setup, spec)
    elif setup.dtype.itemsize > 2:  # no matrix unit does IEEE float32
        narrow = wide = AttentionTile(16, 32 if key_bytes <= 512 else 16, 4, 2)
    elif chip.is_hopper and key_bytes <= 256:
        narrow = AttentionTile(16, 64 if key_bytes > 128 else 128, 4, 2)
        wide = AttentionTile(64, 64, 4, 3, peel=True)
    else:
        keys = 64 if key_bytes <= 256 else 32
        narrow, wide = AttentionTile(16, keys, 4, 2), AttentionTile(64, keys, 4, 2, peel=True)
        if chip.is_hopper and not (setup.options.deterministic or setup.options.fp8_cache):
            wide = AttentionTile(128, 64, 8, 2, peel=True)
    if setup.options.deterministic:  # a token must meet the same code as a decode and in a prompt
        narrow = wide = wide._replace(peel=False)
    return narrow, wide


def _for_wide_heads(
    chip: Chip, setup: Setup, spec: CacheSpec
) -> tuple[AttentionTile, AttentionTile]:
    """The largest that fit shared memory and spill next to nothing."""
    if setup.dtype.itemsize > 2:
        return (AttentionTile(16, 16, 8, 1, in_runs=True),) * 2
    if not chip.is_hopper:
        return AttentionTile(16, 32, 8, 2), AttentionTile(32, 16, 8, 2)
    if spec.latent_dim:
        return AttentionTile(32, 64, 8, 3), AttentionTile(64, 64, 8, 2, peel=True)
    return AttentionTile(16, 32, 8, 3), AttentionTile(64, 32, 8, 2)


@cache
def for_heads(
    chip: Chip, dtype: torch.dtype, num_rows: int, depth: int, *, deterministic: bool
) -> MatmulTile:
    """For a small matmul of each head."""
    if dtype.itemsize > 2:
        return MatmulTile(16, 32, 32, num_stages=2)
    if not chip.is_hopper:
        return MatmulTile(32, 64, 64, num_stages=2)
    if num_rows == 1 and not deterministic:
        return _vector_tile(depth)
    if num_rows <= ROW_TILES[0]:
        return MatmulTile(16, 32, 64, num_stages=5)
    if num_rows <= ROW_TILES[-1]:
        return MatmulTile(64, 64, 64, num_stages=4)
    return MatmulTile(128, 128, 64, num_stages=3, num_warps=8)


def for_gluon(chip: Chip, setup: Setup, spec: CacheSpec) -> AttentionTile | None:
    """For wide tasks, where `attend_wide` can take them."""
    tile = AttentionTile(128, 128, 4, 3) if spec.head_dim <= 128 else AttentionTile(128, 64, 4, 2)
    options, known = setup.options, ["num_kv_heads", "head_dim"]
    # With one group, wide tasks may be shared prefixes, whose lanes lie in any chunks.
    if spec.is_chunked and not (spec.window or 0) % tile.keys and len(setup.cache_groups) > 1:
        known += ["window", "is_chunked"]
    is_plain = spec.only_uses(*known)
    has_tile = setup.dtype.itemsize == 2 and spec.head_dim in range(64, 257, 16)
    if not (chip.has_gluon and is_plain and has_tile) or options.deterministic or options.fp8_cache:
        return None
    return tile


def for_crowd(chip: Chip, setup: Setup, spec: CacheSpec) -> AttentionTile | None:
    """For the narrow tasks of more than `CROWD` sequences, where another tile is better."""
    is_measured = chip.is_hopper and setup.dtype.itemsize == 2 and spec.head_dim <= 128
    if not is_measured or setup.options.deterministic:
        return None
    return AttentionTile(16, 32, 2 if spec.head_dim > 96 else 1, 3)


def expanded_blocks(chip: Chip, setup: Setup) -> int:
    """The room for a long step's latents as keys and values."""
    fields, limits = ("num_kv_heads", "head_dim", "latent_dim"), setup.limits
    are_latent = all(spec.latent_dim and spec.only_uses(*fields) for spec in setup.cache_groups)
    has_tiles = chip.is_hopper and setup.dtype.itemsize == 2 and not setup.options.deterministic
    num_keys = min(3 * limits.max_num_tokens, _MAX_EXPANDED_KEYS)
    return num_keys // setup.block_size if are_latent and has_tiles else 0


def can_expand(spec: LatentAttentionSpec) -> bool:
    size = spec.key_dim + spec.rotary_dim
    return spec.value_dim <= size <= 256 and spec.num_heads * size <= _MAX_EXPANDED_WIDTH


def spare_attention_tasks(chip: Chip, setup: Setup) -> int:
    if setup.options.deterministic:
        return 0
    if any(spec.latent_dim for spec in setup.cache_groups):  # a task is one program, a core's fill
        return chip.num_cores
    return cdiv(2 * chip.num_cores, max(min(s.num_kv_heads for s in setup.cache_groups), 4))
