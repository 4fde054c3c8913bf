"""What the conformance suite is too small to reach: cut contexts, shared prefixes, large heads."""

import math
from dataclasses import replace

import pytest

from ferrule.backend import SPARE_BLOCK, AttentionSpec, CacheSpec, LatentAttentionSpec, StepLimits
from ferrule.conformance.attention_rig import AttentionRig
from ferrule.conformance.target import part_setup
from ferrule_cuda._gpu import tiles


def spec(num_heads, num_kv_heads, head_dim, has_sinks=False, **cache):
    return AttentionSpec(
        num_heads=num_heads,
        scale=2 * head_dim**-0.5,
        cache=CacheSpec(num_kv_heads=num_kv_heads, head_dim=head_dim, **cache),
        has_sinks=has_sinks,
    )


def recording(rig):
    """The plans of the steps, without the idle ones that a graph is captured with."""
    plans, make_plan = [], rig.attention.plan

    def recorded(layout):
        plan = make_plan(layout)
        if layout.slots.any():
            plans.append(plan)
        return plan

    rig.attention.plan = recorded
    return plans


def fill_with_nan(rig):
    for cache in rig.caches:
        cache.fill_(math.nan)


@pytest.mark.parametrize(
    "layer",
    [spec(2, 2, 32), spec(1, 1, 80), spec(7, 1, 128), spec(2, 1, 256), spec(18, 1, 96)],
    ids=lambda s: f"{s.num_heads}-to-{s.cache.num_kv_heads}-of-{s.cache.head_dim}",
)
def test_any_head_size_and_grouping(backend, layer, dtype):
    rig = AttentionRig(backend, [layer], dtype=dtype, rotary_dim=layer.cache.head_dim // 4)
    fill_with_nan(rig)
    first, second = rig.context(20), rig.context(4)
    rig.step([(first, 18), (second, 1)])
    rig.step([(first, 1), (second, 2)])


@pytest.mark.parametrize("window", [None, 21])
def test_an_images_tokens_see_each_other_across_tiles(backend, window):
    rig = AttentionRig(backend, [spec(2, 1, 32, window=window, sees_ahead=True)], dtype="float16")
    fill_with_nan(rig)
    first, second = rig.context(104), rig.context(16)
    rig.step([(first, 103), (second, 1)])
    rig.step([(first, 1), (second, 15)])


@pytest.mark.parametrize("window", [pytest.param(None, marks=pytest.mark.slow), 150])
def test_a_long_context_is_cut_into_parts(backend, window):
    rig = AttentionRig(backend, [spec(2, 1, 32, window=window, soft_cap=4.0)])
    fill_with_nan(rig)
    plans, long, short = recording(rig), rig.context(391), rig.context(2)
    rig.step([(long, 131)])
    rig.step([(long, 258)])
    rig.step([(short, 1), (long, 1)])
    rig.step([(long, 1)])
    assert plans[-1]["lanes"][1, 2] > 1


@pytest.mark.parametrize("is_chunked", [False, True])
def test_sinks_count_once_among_the_parts(backend, is_chunked):
    """The first part has them, though it holds no key that the query sees."""
    rig = AttentionRig(backend, [spec(2, 1, 32, True, window=70, is_chunked=is_chunked)])
    fill_with_nan(rig)
    plans, context = recording(rig), rig.context(282)
    rig.step([(context, 256)], verify=False)
    rig.step([(context, 25)])
    rig.step([(context, 1)])
    assert plans[-1]["lanes"][1, 2] > 1


@pytest.mark.parametrize("window", [None, pytest.param(40, marks=pytest.mark.slow)])
def test_a_shared_prefix_is_read_once(backend, window):
    rig = AttentionRig(backend, [spec(3, 1, 32, has_sinks=True, window=window)])
    fill_with_nan(rig)
    plans, first, loner = recording(rig), rig.context(17 * rig.block_size), rig.context(8)
    rig.step([(first, len(first))])
    forks = [rig.context(len(first) + 3, prefix=first, num_shared_blocks=17) for _ in range(18)]
    rig.step([*((fork, 1) for fork in forks[:9]), (loner, 3), *((fork, 1) for fork in forks[9:])])
    rig.step([(forks[0], 2), (loner, 1), *((fork, 1) for fork in forks[1:])])
    for plan in plans[-2:]:
        _, num_lanes, _, start, stop, _ = plan["narrow"].T
        assert (stop - start)[num_lanes > 0].max() < rig.block_size
        assert plan["wide"][:, 1].max() >= 17


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        (spec(3, 1, 32, has_sinks=True), "float32"),
        pytest.param(spec(6, 1, 32, window=40), "float32", marks=pytest.mark.slow),
        pytest.param(spec(32, 8, 128), "bfloat16", marks=pytest.mark.gpu),
        pytest.param(spec(14, 2, 64, window=150), "float16", marks=pytest.mark.gpu),
    ],
)
def test_a_few_samples_read_their_prompt_together(backend, monkeypatch, layer, dtype):
    for module in ("plan", "attention"):
        monkeypatch.setattr(f"ferrule_cuda._gpu.{module}.CROWD", 4)
    rig = AttentionRig(backend, [layer], dtype=dtype)
    fill_with_nan(rig)
    plans, first, loner = recording(rig), rig.context(17 * rig.block_size), rig.context(8)
    rig.step([(first, len(first))], verify=False)
    forks = [rig.context(len(first) + 3, prefix=first, num_shared_blocks=17) for _ in range(7)]
    rig.step([(loner, 1), *((fork, 1) for fork in forks)])
    assert set(plans[-1]["pods"][:, 1]) - {0} == {4, 3}


def test_blocks_that_a_window_has_left_are_never_read(backend):
    rig = AttentionRig(backend, [spec(2, 1, 32, window=19)])
    fill_with_nan(rig)
    context = rig.context(60)
    for count in (37, 1, 13, 1):
        context.blocks[:, : max(context.num_computed - 18, 0) // rig.block_size] = SPARE_BLOCK
        rig.step([(context, count)])
    assert (context.blocks == SPARE_BLOCK).sum() == 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("layer", "block_size"),
    [
        (spec(32, 8, 128), 16),
        (spec(7, 1, 128), 8),
        (spec(4, 4, 80), 128),
        (spec(9, 3, 64), 32),
        (spec(2, 2, 96), 64),
        (spec(16, 4, 256), 16),
        (spec(3, 3, 192), 128),
        (spec(64, 8, 64, has_sinks=True), 16),
    ],
)
def test_large_ragged_steps(target, backend, layer, block_size, dtype):
    """On Hopper these go to the Gluon kernel, whose programs take several items each."""
    if target.device != "cuda":
        pytest.skip("pass --device cuda")
    backend.launch.chip = replace(backend.launch.chip, num_cores=5)
    rig = AttentionRig(
        backend, [layer], rotary_dim=64, dtype=dtype, block_size=block_size, num_blocks=2000
    )
    fill_with_nan(rig)
    long, middle, short = rig.context(512), rig.context(391), rig.context(8)
    rig.step([(long, 129), (short, 2), (middle, 125)])
    rig.step([(middle, 1), (long, 250), (short, 3)])
    rig.step([(short, 1), (middle, 120), (long, 133)])
    forks = [rig.context(400, prefix=long, num_shared_blocks=384 // block_size) for _ in range(20)]
    rig.step([(fork, 1) for fork in forks] + [(rig.context(140), 140)])


def latent(num_heads, key_dim, value_dim, latent_dim=512):
    cache = CacheSpec(num_kv_heads=1, head_dim=latent_dim + 64, latent_dim=latent_dim)
    sizes = {"num_heads": num_heads, "key_dim": key_dim, "value_dim": value_dim}
    return LatentAttentionSpec(scale=(key_dim + 64) ** -0.5, cache=cache, **sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "layer",
    [latent(20, 192, 256), latent(128, 128, 128), spec(16, 2, 512), spec(8, 1, 512)],
    ids=["glm", "deepseek", "gemma-26b", "gemma-e2b"],
)
def test_heads_of_512(target, backend, layer, dtype):
    """Prompts, cut contexts and a shared prefix."""
    if target.device != "cuda":
        pytest.skip("pass --device cuda")
    rig = AttentionRig(backend, [layer], rotary_dim=64, dtype=dtype)
    fill_with_nan(rig)
    long, short = rig.context(400), rig.context(12)
    for counts in ((129, 2), (250, 3), (9, 1), (1, 1), (1, 0)):
        rig.step(list(zip((long, short), counts, strict=True)))
    forks = [rig.context(146, prefix=long, num_shared_blocks=9) for _ in range(17)]
    rig.step([(fork, 1) for fork in forks])


@pytest.mark.parametrize(
    ("key_dim", "value_dim", "largest_width"), [(192, 256, 8192), (128, 128, 8192), (128, 128, 128)]
)
def test_long_pieces_of_prompts_expand_their_latents(
    target, backend, monkeypatch, key_dim, value_dim, largest_width
):
    """Beside a short piece, a decode, and a long piece that finds no room. Heads that are too
    large to expand take the same tasks as they are."""
    monkeypatch.setattr("ferrule_cuda._gpu.plan._MIN_LONG_CHUNK", 10)
    monkeypatch.setattr("ferrule_cuda._gpu.plan.MAX_CAPTURED_TOKENS", 20)
    monkeypatch.setattr(tiles, "_MAX_EXPANDED_WIDTH", largest_width)
    num_heads, latent_dim = (20, 512) if target.device == "cuda" else (2, 48)
    layer = latent(num_heads, key_dim, value_dim, latent_dim)
    rig = AttentionRig(backend, [layer], rotary_dim=64, dtype="float16")
    rig.attention._planner = replace(rig.attention._planner, expanded_blocks=13)
    fill_with_nan(rig)
    plans, contexts = recording(rig), [rig.context(size) for size in (4, 44, 150, 32)]
    for counts in ((3, 20, 130, 12), (1, 24, 17, 20)):
        rig.step(list(zip(contexts, counts, strict=True)))
    assert {162, 44} <= {each["long"][:, 1].sum() for each in plans}


@pytest.mark.gpu
@pytest.mark.parametrize("chunk", [128, 256, 100])
def test_large_steps_across_chunks(target, backend, chunk):
    """On Hopper, chunks of whole tiles go to the Gluon kernel."""
    if target.device != "cuda":
        pytest.skip("pass --device cuda")
    layers = [spec(10, 2, 128, window=chunk, is_chunked=True), spec(1, 1, 64, has_sinks=True)]
    layers.append(spec(1, 1, 64, True, window=chunk, is_chunked=True))
    rig = AttentionRig(backend, layers, rotary_dim=64, dtype="bfloat16")
    fill_with_nan(rig)
    long, short = rig.context(800), rig.context(200)
    for counts in ((129, 2), (250, 3), (133, 120), (256, 0), (1, 1)):
        rig.step(list(zip((long, short), counts, strict=True)))


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 20_000])
def test_a_context_of_32k(target, backend, monkeypatch, window):
    if target.device != "cuda":
        pytest.skip("pass --device cuda")
    limits = StepLimits(max_num_tokens=4096, max_num_seqs=4, max_seq_blocks=2048)
    monkeypatch.setattr(
        "ferrule.conformance.attention_rig.part_setup",
        lambda *args, **options: replace(part_setup(*args, **options), limits=limits),
    )
    rig = AttentionRig(
        backend, [spec(4, 2, 128, window=window)], rotary_dim=128, dtype="float16", num_blocks=2048
    )
    context = rig.context(2**15)
    rig.step([(context, 2**15 - 201)], verify=False)
    rig.step([(context, 200)])
    rig.step([(context, 1)])


@pytest.mark.gpu
def test_a_cache_of_more_than_two_billion_values(target, backend):
    if target.device != "cuda":
        pytest.skip("pass --device cuda")
    layer = spec(8, 8, 128)
    num_blocks = 2**31 // (2 * 8 * 16 * 128) * 5 // 4
    rig = AttentionRig(backend, [layer], num_blocks=num_blocks)
    contexts = [rig.context(302) for _ in range(4)]
    assert max(int(each.blocks.max()) for each in contexts) * rig.caches[0][0].numel() > 2**31
    for count in (200, 100, 1):
        rig.step([(context, count) for context in contexts])


@pytest.mark.parametrize(
    "layer",
    [spec(2, 1, 32), spec(2, 1, 32, window=70), latent(20, 48, 32)],
    ids=["full", "window", "latent"],
)
def test_a_plan_follows_sequences_that_fall_short_of_it(backend, layer):
    """As after a rejected draft. Parts of the longer context then hold no key at all."""
    rig = AttentionRig(backend, [layer], dtype="float16")
    fill_with_nan(rig)
    context, make_plan = rig.context(131), rig.attention.plan
    rig.step([(context, 126)], verify=False)

    def planned_ahead(layout):
        longer = replace(layout, positions=layout.positions + 64, seq_lens=layout.seq_lens + 64)
        plan = make_plan(longer)
        for name, cells in rig.attention.position_cells(plan, longer).items():
            plan[name].flat[cells] -= 64
        return plan

    rig.attention.plan = planned_ahead
    for count in (1, 1, 3):
        rig.step([(context, count)])


@pytest.mark.parametrize(
    "layer", [spec(2, 1, 32), spec(2, 1, 32, True, window=70)], ids=["full", "window and sinks"]
)
def test_the_contexts_of_drafts_are_cut_into_parts(backend, layer):
    """The first draft begins before its last part does."""
    rig = AttentionRig(backend, [layer], dtype="float16")
    fill_with_nan(rig)
    contexts, lay_out = [rig.context(size) for size in (131, 5, 2)], rig._layout
    rig.step(list(zip(contexts, (126, 2, 1), strict=True)), verify=False)
    rig._layout = lambda chunks, size: lay_out(chunks, size._replace(num_seqs=size.num_tokens))
    plans = recording(rig)
    rig.step(list(zip(contexts, (5, 3, 1), strict=True)))
    assert plans[-1]["wide"][:, 5].max() > 0
