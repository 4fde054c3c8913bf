"""The `Attention` part against dense attention."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ferrule.backend import AttentionSpec, Backend, CacheSpec, LatentAttentionSpec

from .attention_rig import AttentionRig, HeadsContext
from .check import DTYPES, Check, make_check, require
from .programs import Programs
from .target import Target, Unsupported, open_backend, part_setup


def _spec(num_heads: int, num_kv_heads: int, head_dim: int) -> AttentionSpec:
    """The scale is twice the usual one, so a single key read in error changes the output."""
    cache = CacheSpec(num_kv_heads=num_kv_heads, head_dim=head_dim)
    return AttentionSpec(num_heads=num_heads, scale=2 * head_dim**-0.5, cache=cache)


_PLAIN = _spec(4, 2, 64)
_WINDOWED = replace(_PLAIN, cache=replace(_PLAIN.cache, window=21))
_CAPPED = replace(_PLAIN, cache=replace(_PLAIN.cache, soft_cap=2.5))
_CHUNKED = replace(_PLAIN, cache=replace(_PLAIN.cache, window=24, is_chunked=True))
_AHEAD, _WINDOWED_AHEAD = (
    replace(spec, cache=replace(spec.cache, sees_ahead=True)) for spec in (_PLAIN, _WINDOWED)
)
_WITH_SINKS = replace(_PLAIN, has_sinks=True)
_LATENT = LatentAttentionSpec(
    num_heads=5,
    scale=0.25,
    cache=CacheSpec(num_kv_heads=1, head_dim=80, latent_dim=64),
    key_dim=48,
    value_dim=40,
)


def _rig(target: Target, dtype: str, num_blocks: int = 256) -> AttentionRig:
    backend = open_backend(target, dtype=dtype)
    return AttentionRig(backend, [_PLAIN], rotary_dim=64, dtype=dtype, num_blocks=num_blocks)


def _decode(rig: AttentionRig, contexts: list[HeadsContext], num_steps: int) -> None:
    for _ in range(num_steps):
        rig.step([(context, 1) for context in contexts])


def _prefill_then_decode(rig: AttentionRig, prompt_lens: list[int]) -> None:
    contexts = [rig.context(length + 3) for length in prompt_lens]
    rig.step(list(zip(contexts, prompt_lens, strict=True)))
    _decode(rig, contexts, 3)


def _mix_steps(rig: AttentionRig) -> None:
    """Decodes, first chunks and later chunks together, in small steps and in large ones."""
    for plan in (
        [(5, 1, 1, 1), (0, 9, 1, 12), (18, 2, 7, 1), (0, 0, 3, 1), (1, 1, 1, 1)],
        [(67, 1, 1, 1), (0, 130, 1, 1), (33, 47, 70, 1), (1, 1, 2, 1)],
    ):
        contexts = [rig.context(sum(counts)) for counts in plan]
        for counts in zip(*plan, strict=True):
            rig.step(list(zip(contexts, counts, strict=True)))
        _decode(rig, [rig.context(2)], 2)


def _ragged(target: Target, dtype: str) -> None:
    """Each query sees its own sequence up to itself, however long the others in the step are."""
    _prefill_then_decode(_rig(target, dtype), [1, 2, 7, 3, 45, 130, 1, 64, 29])


def _block_edges(target: Target, dtype: str) -> None:
    """A context may end just before, on or just after the edge of a block."""
    rig = _rig(target, dtype)
    edges = (rig.block_size, 2 * rig.block_size)
    _prefill_then_decode(rig, [edge + past for edge in edges for past in (-2, -1, 0, 1)])


def _mixed_steps(target: Target, dtype: str) -> None:
    """Decodes and prompt chunks share a step, and a chunk may begin anywhere in a block."""
    _mix_steps(_rig(target, dtype))


def _long_context(target: Target, dtype: str) -> None:
    """The longest context is read whole, alone and in a full batch of short ones."""
    rig = _rig(target, dtype)
    long = rig.context(rig.max_len)
    rig.step([(long, rig.max_len - 44)], verify=False)
    rig.step([(long, 40)])
    _decode(rig, [long], 2)
    others = [rig.context(2) for _ in range(rig.setup.limits.max_num_seqs - 1)]
    _decode(rig, [*others[:9], long, *others[9:]], 2)


def _shared_blocks(target: Target, dtype: str) -> None:
    """Sequences may share blocks, even ones that are filled in the same step: store, then read."""
    rig = _rig(target, dtype)
    size = rig.block_size
    for depth in (1, 4):
        first = rig.context(depth * size + 6)
        forks = [
            rig.context(shared * size + tail + 3, prefix=first, num_shared_blocks=shared)
            for shared, tail in ((depth, 1), (depth, 5), (1, 2), (depth, 1))
        ]
        contexts = [first, *forks, rig.context(5)]
        rig.step([(context, len(context) - context.num_computed - 3) for context in contexts])
        _decode(rig, contexts, 2)
        _decode(rig, forks[:2], 1)


def _unread_slots(target: Target, dtype: str) -> None:
    """Slots past the end of a context may hold NaN: mask their values as well as their scores."""
    rig = _rig(target, dtype, num_blocks=96)
    _fill_with_nan(rig, num_contexts=24)
    _mix_steps(rig)


def _fill_with_nan(rig: AttentionRig, num_contexts: int) -> None:
    """Four blocks for each context, which are then free again."""
    junk = [rig.context(4 * rig.block_size) for _ in range(num_contexts)]
    for context in junk:
        context.qkv[0].fill_(math.nan)
    rig.step([(context, len(context)) for context in junk], verify=False)
    rig.free_all()


def _padding(target: Target, dtype: str) -> None:
    """Padding rows, NaN here, write only to the spare block and touch no other row's output."""
    rig = _rig(target, dtype, num_blocks=24)
    rig.padding = math.nan
    contexts = [rig.context(2 * rig.block_size) for _ in range(12)]  # they own every block
    rig.step([(context, rig.block_size + 1) for context in contexts])
    for count in (3, 5, 11):
        _decode(rig, contexts[:count], 1)
    rig.step([(contexts[-1], 3), (contexts[-2], 1)])
    rig.step([(context, len(context) - context.num_computed) for context in contexts])
    if not rig.num_padded_steps:
        raise Unsupported(f"{target.device} pads no step")


def _layers(target: Target, specs: list[AttentionSpec], rotary_dim: int) -> None:
    """Every field of a layer's spec is honoured, and each layer reads its own group's blocks."""
    features = [feature for spec in specs for feature in spec.features]
    _mix_steps(AttentionRig(open_backend(target, *features), specs, rotary_dim=rotary_dim))


def _long_and_unfused(target: Target, spec: AttentionSpec) -> None:
    """The `Attention` part has the option by itself too, also where it cuts a context in parts."""
    rig = AttentionRig(open_backend(target, *spec.features), [spec], is_lowered=False)
    long, short = rig.context(564), rig.context(5)
    rig.step([(long, 540)], verify=False)
    rig.step([(long, 22), (short, 4)])
    _decode(rig, [long, short], 1)
    _decode(rig, [long], 1)


def _horizons_past_a_tile(target: Target) -> None:
    """A query's horizon may lie in a later tile of keys than any query of its own tile."""
    rig = AttentionRig(open_backend(target, *_AHEAD.features), [_AHEAD], is_lowered=False)
    context = rig.context(300)
    rig.step([(context, 248)], verify=False)
    rig.step([(context, 52)])


def _latent_cache(target: Target) -> None:
    """A latent cache holds each token once, and NaN past a context's end is masked in it too."""
    backend = open_backend(target, "latent_attention")
    rig = AttentionRig(backend, [_LATENT], rotary_dim=_LATENT.rotary_dim, num_blocks=12)
    least = rig.block_size * _LATENT.head_dim * rig.setup.dtype.itemsize
    size = rig.attention.bytes_per_block(_LATENT.cache)
    require(size < 1.75 * least, f"a block takes {size} bytes, and its latents need only {least}")
    _check_bytes(backend, _LATENT.cache, None)
    _fill_with_nan(rig, num_contexts=3)
    _prefill_then_decode(rig, [1, 19, 7])


def _mixed_heads(target: Target) -> None:
    """Layers' heads may differ in shape. With `Attention.overlays_caches` their caches are views of
    one storage, whose blocks lie a page apart and go from one shape to another."""
    wide = _spec(2, 1, 96)
    specs = [_PLAIN, wide, wide]
    rig = AttentionRig(
        open_backend(target), specs, rotary_dim=32, num_blocks=24, shares_blocks=True
    )
    if rig.attention.overlays_caches:
        storages = {cache.untyped_storage().data_ptr() for cache in rig.caches}
        require(len(storages) == 1, f"allocate_in_pages made {len(storages)} storages, not one")
    _fill_with_nan(rig, num_contexts=3)
    _prefill_then_decode(rig, [1, 2 * rig.block_size + 3, 7])


def _unfused(target: Target) -> None:
    """`Attention.attend` is right by itself. It runs wherever `lower` leaves an `Attend` alone."""
    rig = AttentionRig(open_backend(target), [_PLAIN, _PLAIN], is_lowered=False)
    _prefill_then_decode(rig, [1, 19, 7])


def _block_sizes(target: Target) -> None:
    """Every size in `Backend.block_sizes` works."""
    backend = open_backend(target)
    for size in backend.block_sizes:
        rig = AttentionRig(backend, [_PLAIN], rotary_dim=64, block_size=size, num_blocks=16)
        _prefill_then_decode(rig, [size - 1, 2 * size + 1])


def _bytes_per_block(target: Target, dtype: str) -> None:
    """The core sizes the cache by `bytes_per_block`, and expects `allocate` to zero it."""
    backend = open_backend(target, dtype=dtype)
    for spec in (_PLAIN.cache, CacheSpec(num_kv_heads=3, head_dim=80)):
        _check_bytes(backend, spec, dtype)


def _check_bytes(backend: Backend, spec: CacheSpec, dtype: str | None) -> None:
    setup = part_setup(backend, dtype=dtype, cache_groups=(spec,))
    attention = backend.attention(setup)
    small, large = attention.allocate(spec, 8), attention.allocate(spec, 24)
    taken, reported = (large.nbytes - small.nbytes) // 16, attention.bytes_per_block(spec)
    require(taken == reported, f"bytes_per_block says {reported}, but a block takes {taken}")
    (contents,) = Programs(backend, setup).reader(cache=large)()
    require(not contents.any(), "allocate returned a cache that is not zero-filled")


_IN_EACH_DTYPE = {
    "ragged": _ragged,
    "block-edges": _block_edges,
    "mixed-steps": _mixed_steps,
    "long-context": _long_context,
    "shared-blocks": _shared_blocks,
    "unread-slots": _unread_slots,
    "padding": _padding,
    "bytes-per-block": _bytes_per_block,
}
_LAYERS = {
    "head-size-80-partial-rotary": ([_spec(2, 2, 80)], 20),
    "seven-heads-to-one-of-128": ([_spec(7, 1, 128)], 128),
    "nine-heads-to-three-no-rotary": ([_spec(9, 3, 32)], 0),
    "window": ([_WINDOWED], 64),
    "soft-cap": ([_CAPPED], 64),
    "two-groups": ([_PLAIN, _WINDOWED, _PLAIN], 64),
    "chunks": ([_CHUNKED], 64),
    "sinks": ([_WITH_SINKS, replace(_WINDOWED, has_sinks=True)], 64),
    "latent": ([_LATENT], _LATENT.rotary_dim),
    "horizons": ([_AHEAD, _WINDOWED_AHEAD, _PLAIN], 64),
}
_FURTHER: dict[str, list[tuple[Any, ...]]] = {
    "chunks": [("unfused", _long_and_unfused, _CHUNKED)],
    "sinks": [("unfused", _long_and_unfused, _WITH_SINKS)],
    "latent": [("unfused", _long_and_unfused, _LATENT), ("cache", _latent_cache)],
    "horizons": [("unfused", _horizons_past_a_tile)],
}


def checks() -> Iterator[Check]:
    for dtype in DTYPES:
        for name, body in _IN_EACH_DTYPE.items():
            yield make_check(f"attention/{name}/{dtype}", f"attention-{dtype}", body, dtype)
    for name, layers in _LAYERS.items():
        group = f"attention-{name}"
        yield make_check(f"attention/{name}", group, _layers, *layers)
        for suffix, *call in _FURTHER.get(name, ()):
            yield make_check(f"attention/{name}-{suffix}", group, *call)
    yield make_check("attention/mixed-heads", "attention-mixed-heads", _mixed_heads)
    yield make_check("attention/unfused", "attention-unfused", _unfused)
    yield make_check("attention/block-sizes", "attention-block-sizes", _block_sizes)
