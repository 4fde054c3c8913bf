"""Time the candidate tiles of the kernels: the data behind tiles.py.

    python benchmarks/gpu/tune.py build [SWEEP ...]      # compile the candidates, on every core
    python benchmarks/gpu/tune.py matmuls > matmuls.csv
    python benchmarks/gpu/tune.py attention > attention.csv
    python benchmarks/gpu/tune.py blocks > blocks.csv
    python benchmarks/gpu/tune.py experts > experts.csv

Each figure is microseconds a call, in a replayed graph whose operands are too large for L2.
"""

import contextlib
import itertools
import math
import multiprocessing
import os
import sys
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
import triton

from ferrule import backend as core
from ferrule_cuda._gpu.attention import PagedAttention
from ferrule_cuda._gpu.chip import Chip, Launcher, cdiv
from ferrule_cuda._gpu.kernels.activation import activate
from ferrule_cuda._gpu.kernels.attention import AttentionTile
from ferrule_cuda._gpu.kernels.blocks import dequantize, multiply_blocks
from ferrule_cuda._gpu.kernels.fp8 import ScaledTensor
from ferrule_cuda._gpu.kernels.grouped import multiply_grouped
from ferrule_cuda._gpu.kernels.matmul import MatmulTile, multiply
from ferrule_cuda._gpu.kernels.norm import add_and_normalise
from ferrule_cuda._gpu.kernels.rotary import RotaryArgs
from ferrule_cuda._gpu.kernels.routing import route
from ferrule_cuda._gpu.packing import SPAN, repack
from ferrule_cuda._gpu.plan import Planner

CHIP = Chip(num_cores=132, is_hopper=True, has_gluon=True)
SHARED_BYTES = 226 * 1024
GATED = core.MLPSpec(activation="silu", gated=True)
MATRICES = [
    ("split", 6144, 4096),
    ("split", 4096, 4096),
    ("split", 4096, 14336),
    ("gated", 28672, 4096),
    ("head", 128256, 4096),
    ("split", 3072, 2048),
    ("split", 2048, 2048),
    ("split", 2048, 8192),
    ("gated", 16384, 2048),
    ("head", 128256, 2048),
]
EXPERTS = core.ExpertMLPSpec(
    num_experts=128, num_active=8, hidden_size=2048, inner_size=768, activation="silu"
)
ROUTE = core.Route(core.RouteSpec(num_active=EXPERTS.num_active, routing="normalised"))
HEADS = [(32, 8, 128), (32, 8, 64), (32, 32, 80)]
GLUON_TILES = [AttentionTile(128, keys, 4, stages) for keys in (64, 128) for stages in (2, 3)]
RAGGED = np.random.default_rng(0).integers(200, 1500, 256).tolist()
# For each step: its contexts' lengths, each one's queries, and the length of a shared prefix.
NARROW_STEPS = {
    "1x300": ([300], 1, 0),
    "1x8000": ([8000], 1, 0),
    "32x640": ([640] * 32, 1, 0),
    "96xragged": (RAGGED[:96], 1, 0),
    "256xragged": (RAGGED, 1, 0),
    "1024x83": ([83] * 1024, 1, 0),
}
WIDE_STEPS = {
    "4x4096": ([4096] * 4, 4096, 0),
    "32x512": ([512] * 32, 512, 0),
    "512xshared": ([2050] * 512, 1, 2048),
}


def matmul_tiles(num_rows):
    if num_rows == 1:
        yield from (MatmulTile(1, n, 256 * w, 1, 1, w) for n in (2, 4, 8) for w in (2, 4, 8, 16))
        return
    for rows, columns, depth, stages in itertools.product(
        [num_rows] if num_rows <= 64 else [64, 128] if num_rows == 128 else [128, 256],
        [32, 64, 128] if num_rows <= 32 else [64, 128] if num_rows <= 128 else [64, 128, 256],
        [64, 128, 256],
        [3, 4, 6],
    ):
        size = (rows + columns) * depth * 2 * stages + min(rows * columns * 2, 32768)
        if 44_000 < size <= SHARED_BYTES and rows * columns <= 2**15:
            warps, fit = 8 if rows * columns > 2**13 else 4, SHARED_BYTES // (size + 2048) or 1
            yield MatmulTile(rows, columns, depth, stages, 1, warps, fit)


def matmul_cases(device):
    for kind, num_columns, depth in MATRICES:
        count = max(2, 300 * 2**20 // (2 * num_columns * depth))
        weights = random(device, count, num_columns, depth) * depth**-0.5
        spec = core.NormSpec(kind="rms", size=num_columns, eps=1e-5)
        norm = core.Norm(spec, random(device, num_columns))
        for num_rows in (1, 16, 32, 64, 128, 256, 512, 8192):
            if kind == "head" and num_rows > 512:
                continue
            x, stream = random(device, num_rows, depth), random(device, num_rows, num_columns)
            splits = (1, 2, 4, 8) if kind == "split" and 1 < num_rows <= 256 else (1,)
            tiles = [t._replace(num_partials=n) for t in matmul_tiles(num_rows) for n in splits]
            for tile in (None, *tiles):
                calls = [
                    partial(matmul, kind, tile, x, weight, stream, norm)
                    for weight in weights[: 2 if num_rows > 512 or device == "meta" else 12]
                ]
                yield (kind, num_columns, depth, num_rows, *(tile or ["vendor"])), calls


def matmul(kind, tile, x, weight, stream, norm, launch):
    """With the small kernel that follows it in a layer."""
    if tile:
        activation = GATED if kind == "gated" else None
        partials = multiply(
            launch, tile, ScaledTensor(x), ScaledTensor(weight), x.dtype, None, activation
        )
    else:
        partials = F.linear(x, weight)[None]
    if kind == "split":
        add_and_normalise(launch, stream, partials, norm)
    elif kind == "gated" and not tile:
        activate(launch, partials[0], GATED)


def block_cases(device):
    for format, (kind, num_columns, depth) in itertools.product(
        ("int4_g128", "q4_k", "q6_k", "q8_0"), MATRICES[:5]
    ):
        block = core.WEIGHT_FORMATS[format]
        shape = num_columns, depth // block.num_values * block.num_bytes
        count = 1 if device == "meta" else min(max(2, 200 * 2**20 // math.prod(shape)), 16)
        data = torch.randint(32, shape, dtype=torch.uint8, device=device)  # as float16, finite
        weights = [repack(core.Weight(data, format)) for _ in range(count)]
        spec = core.NormSpec(kind="rms", size=num_columns, eps=1e-5)
        norm = core.Norm(spec, random(device, num_columns))
        for num_rows in (1, 16, 32, 64, 128, 256, 512):
            x, stream = random(device, num_rows, depth), random(device, num_rows, num_columns)
            splits = (1, 2, 4, 8) if kind == "split" and num_rows <= 256 else (1,)
            tiles = [
                MatmulTile(rows, columns, SPAN, stages, partials, warps, in_gluon=True)
                for rows in ([num_rows] if num_rows <= 64 else [64, 128])
                for columns, warps in ((64, 4), (128, 4), (128, 8))
                for stages in {64: (2, 3), 128: (2,)}.get(rows, (2, 3, 4))
                for partials in splits
            ]
            if num_rows == 1:
                tiles = [
                    MatmulTile(1, 16, SPAN, n, 1, w, in_gluon=True)
                    for n in (1, 2)
                    for w in (2, 4, 8)
                ]
            for tile in (None, *tiles):
                calls = [partial(block_matmul, kind, tile, x, w, stream, norm) for w in weights]
                yield (format, kind, num_columns, depth, num_rows, *(tile or ["vendor"])), calls


def block_matmul(kind, tile, x, weights, stream, norm, launch):
    if not tile:
        matmul(kind, None, x, dequantize(launch, weights, x.dtype), stream, norm, launch)
        return
    shape = tile.num_partials, len(x), weights.num_rows // (2 if kind == "gated" else 1)
    partials = x.new_empty(shape, dtype=x.dtype if tile.num_partials == 1 else torch.float32)
    multiply_blocks(launch, tile, x, weights, partials, None, GATED if kind == "gated" else None)
    if kind == "split":
        add_and_normalise(launch, stream, partials, norm)


def expert_cases(device):
    """Picks are uniform. Each call has picks of its own, so it finds few weights in L2."""
    count, hidden, inner = EXPERTS.num_experts, EXPERTS.hidden_size, EXPERTS.inner_size
    launch = Launcher(CHIP) if device == "cuda" else lambda *args, **constants: None
    for kind, num_columns, depth in (("up", 2 * inner, hidden), ("down", hidden, inner)):
        weights = ScaledTensor(random(device, count * num_columns, depth) * depth**-0.5)
        for num_tokens, heights in {
            1: [1],
            32: [16],
            256: [16, 32, 64],
            1024: [64, 128],
            16384: [128],
        }.items():
            x = random(device, *[EXPERTS.num_active] * (kind == "down"), num_tokens, depth)
            scores = random(device, 8 if num_tokens == 1 else 2, 1, num_tokens, count)
            picks = [
                route(launch, each, ROUTE, EXPERTS.num_active, x.dtype, None) for each in scores
            ]
            for tile in dict.fromkeys(
                t
                for rows in heights
                for t in matmul_tiles(2 * rows if rows == 128 else rows)
                if t.rows == rows
            ):
                calls = [partial(grouped, tile, x, weights, routes) for routes in picks]
                yield (kind, num_tokens, *tile), calls


def grouped(tile, x, weights, routes, launch):
    multiply_grouped(launch, tile, x, weights, None, routes, EXPERTS)


def attention_cases(device):
    narrow = [AttentionTile(16, *t) for t in itertools.product((32, 64), (1, 2, 4), (2, 3, 4))]
    narrow += [AttentionTile(*t, 4, n) for t in ((16, 128), (64, 64)) for n in (2, 3)]
    wide = [
        AttentionTile(rows, keys, warps, stages, peel)
        for (rows, warps), keys, stages, peel in itertools.product(
            ((64, 4), (128, 4), (128, 8)), (64, 128), (2, 3), (True, False)
        )
        if (rows, warps, keys) != (128, 4, 128) and (peel or stages == 3)
    ]
    usual_narrow, usual_wide = AttentionTile(16, 64, 4, 3), AttentionTile(128, 64, 8, 3, True)
    for heads, steps in itertools.product(HEADS, (NARROW_STEPS, WIDE_STEPS)):
        for name, step in steps.items():
            if heads[1] > 8 and name not in ("1024x83", "32x640", "32x512"):
                continue
            if steps is WIDE_STEPS:
                choices = [(usual_narrow, tile, 66) for tile in (*wide, *GLUON_TILES)]
            else:
                choices = [(t, usual_wide, n) for t in narrow for n in (16, 33, 66, 132, 264)]
            prepare = attention_step(device, heads, *step)
            for *tiles, spare in choices:
                yield (*heads, name, *tiles[steps is WIDE_STEPS], spare), prepare(tiles, spare)


def attention_step(device, heads, seq_lens, query_len, shared_len):
    (num_heads, num_kv_heads, head_dim), size = heads, 16
    cache = core.CacheSpec(num_kv_heads=num_kv_heads, head_dim=head_dim)
    spec = core.AttentionSpec(num_heads=num_heads, scale=head_dim**-0.5, cache=cache)
    num_seqs, width = len(seq_lens), cdiv(max(seq_lens), size)
    tables = 1 + np.random.default_rng(0).permutation(num_seqs * width).reshape(num_seqs, width)
    tables[:, : shared_len // size] = tables[0, : shared_len // size]
    positions = np.concatenate([np.arange(n - query_len, n, dtype=np.int32) for n in seq_lens])
    blocks = tables[np.arange(num_seqs).repeat(query_len), positions // size]
    layout = core.Layout(
        bucket=core.Shape(len(positions), num_seqs, query_len, width, tables.size),
        block_size=size,
        query_starts=np.arange(num_seqs + 1, dtype=np.int32) * query_len,
        seq_lens=np.array(seq_lens, np.int32),
        positions=positions,
        slots=(blocks * size + positions % size)[None],
        block_tables=tables[None].astype(np.int32),
    )
    setup = core.Setup(
        options=core.Options(),
        buffers=core.Buffers(torch.device(device)),
        dtype=torch.bfloat16,
        block_size=size,
        limits=core.StepLimits(max_num_tokens=16384, max_num_seqs=1024, max_seq_blocks=width),
        vocab_size=1,
        max_logprobs=0,
        cache_groups=(cache,),
    )
    caches = random(device, 4, tables.size + 1, num_kv_heads, 2, size, head_dim)
    qkv = random(device, len(positions), (num_heads + 2 * num_kv_heads) * head_dim)
    cos_sin = random(device, width * size, head_dim).float() / 2

    def prepare(tiles, spare_tasks):
        attention = PagedAttention(setup, Launcher(CHIP))
        attention._tiles, attention._planner = [tiles], Planner(spare_tasks=spare_tasks)
        attention._crowd_tiles = [None]
        attention._gluon_tiles = [tiles[1] if tiles[1] in GLUON_TILES else None]
        arrays = attention.plan(layout) | {"positions": positions}
        plan = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
        ids = dict.fromkeys(("token_ids", "positions", "logit_indices"), plan["positions"])
        batch = core.Batch(bucket=layout.bucket, plan=plan, caches=caches, attention=None, **ids)

        def call(cache, launch):
            attention._launch = launch
            attention.attend_fused(
                qkv[None], RotaryArgs(cos_sin, batch.positions), cache, spec, batch
            )

        return [partial(call, cache) for cache in caches]

    return prepare


def random(device, *shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def microseconds(calls):
    launch, graph = Launcher(CHIP), torch.cuda.CUDAGraph()
    calls[0](launch)
    graph.capture_begin(POOL)
    for call in calls:
        call(launch)
    graph.capture_end()
    KEPT[:] = [graph]  # a pool lasts only while some graph uses it
    events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * min(a.elapsed_time(b) for a, b in itertools.pairwise(events)) / len(calls)


def build(names):
    """Records each variant with no GPU, and compiles them into Triton's cache in parallel."""
    sys.path.insert(0, os.getcwd())
    from tests.triton.stand_ins import Driver, Recorder

    triton.runtime.driver.set_active(Driver(90))
    recorder = Recorder(CHIP)
    for _, calls in itertools.chain.from_iterable(SWEEPS[name]("meta") for name in names):
        calls[0](recorder)
    KEPT.extend(recorder.launches.items())
    print(len(KEPT), "variants", flush=True)
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(build_one, range(len(KEPT)), chunksize=1)


def build_one(index):
    (kernel, *_), (args, constants) = KEPT[index]
    with contextlib.suppress(triton.TritonError, RuntimeError):  # the timing run will name it
        kernel.run(*args, grid=None, warmup=True, **constants)


KEPT = []
SWEEPS = {
    "matmuls": matmul_cases,
    "attention": attention_cases,
    "blocks": block_cases,
    "experts": expert_cases,
}

if __name__ == "__main__":
    if sys.argv[1] == "build":
        sys.exit(build(sys.argv[2:] or SWEEPS))
    POOL = torch.cuda.graph_pool_handle()
    torch.cuda.set_stream(torch.cuda.Stream())
    for label, calls in SWEEPS[sys.argv[1]]("cuda"):
        try:
            print(*label, f"{microseconds(calls):.2f}", sep=",", flush=True)
        except triton.TritonError as error:
            print(label, type(error).__name__, file=sys.stderr)
