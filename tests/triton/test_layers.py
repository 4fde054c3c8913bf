"""The fused decoder against the portable layers, for everything that a spec can ask for."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from ferrule import backend as core
from ferrule.conformance.target import part_setup
from ferrule.worker.worker import lower
from ferrule_cuda._gpu.decoder import FusedDecoder
from tests.triton.matrices import copied, random_weight

CACHE = core.CacheSpec(num_kv_heads=1, head_dim=24)
ROTARY = core.RotarySpec(dim=16)
RMS, LAYER = (core.NormSpec(kind=kind, size=24, eps=0.01) for kind in ("rms", "layer"))
VOCAB, NUM_TOKENS = 50, 3

CASES = {
    "gemma": {
        "block": {"norms": "around"},
        "attention": {"rotary": ROTARY, "head_norm": RMS},
        "decoder": {"soft_cap": 1.5, "takes_embeddings": True},
        "table": {"scale": 3.0},
        "num_layers": 2,
    },
    "opt": {
        "block": {"norms": "after"},
        "decoder": {"embedding_size": 16, "learned_positions": True, "has_final_norm": False},
        "norm": "layer",
        "num_layers": 2,
    },
    "experts": {"attention": {"long_rotary": ROTARY, "head_norm": LAYER}, "experts": True},
    "no final norm": {
        "block": {"norms": "around", "parallel_residual": True},
        "decoder": {"has_final_norm": False},
        "norm": "layer",
    },
    "shard": {
        "block": {"is_sharded": True},
        "decoder": {"is_sharded": True},
        "table": {"first_id": 8},
        "padding": (5, 11),
        "format": "q8_0",
    },
    "middle stage": {
        "block": {"is_sharded": True, "norms": "after"},
        "decoder": {"starts_midway": True, "ends_midway": True},
        "padding": (8, 8),
        "experts": True,
    },
    "adapters": {"rank": 24, "padding": (8, 8), "format": "q8_0", "num_layers": 2},
    "adapters beside experts": {"rank": 8, "experts": True, "norm": "layer"},
    "first stage": {"decoder": {"ends_midway": True}},
}


class Halving:
    """It stands for a sum over ranks. Adding anything before it or twice would show."""

    def all_reduce(self, x):
        return x.div_(2)


def build(case, device, dtype, stored_as):
    """The same model for any `dtype`, with values that `stored_as` holds exactly."""
    generator, hidden, format = torch.Generator().manual_seed(0), 32, case.get("format", "dense")
    spec = core.DecoderSpec(vocab_size=VOCAB, hidden_size=hidden, **case.get("decoder", {}))
    block_spec, width = core.BlockSpec(**case.get("block", {})), spec.embedding_size or hidden
    block_spec = replace(block_spec, has_adapted_mlp="rank" in case and "experts" not in case)
    reduce = core.AllReduce(core.AllReduceSpec(num_ranks=2), Halving())

    def vector(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(stored_as).to(device, dtype)

    def weight(num_rows, width, format=format):
        made = random_weight(format, num_rows, width, stored_as, generator)
        return copied(core.Weight(made.data.to(dtype)) if format == "dense" else made, device)

    def linear(num_rows, width, padding=(0, 0), shared=None):
        sizes = core.LinearSpec(in_features=width, out_features=num_rows, input_padding=padding)
        bias = vector(num_rows) if case.get("norm") == "layer" else None
        return core.Linear(sizes, shared or weight(num_rows, width + sum(padding)), bias)

    def adapted(base, *widths):
        if not (rank := case.get("rank")):
            return base
        sizes = {"in_features": base.spec.in_features, "out_features": sum(widths)}
        kind = core.AdaptedLinearSpec(widths=widths, num_slots=3, rank=rank, **sizes)
        down, up = vector(3, len(widths), rank, kind.in_features), vector(3, sum(widths), rank)
        return core.AdaptedLinear(kind, base, down / 8, up / 8)

    def norm(spec=None):
        spec = spec or core.NormSpec(kind=case.get("norm", "rms"), size=hidden, eps=1e-3)
        gain = 1 + vector(spec.size, dtype=torch.float32) / 4
        return core.Norm(spec, gain, vector(spec.size) if spec.kind == "layer" else None)

    def table(num_rows, width, **fields):
        sizes = core.EmbeddingSpec(vocab_size=num_rows, hidden_size=width, **fields)
        return core.Embedding(sizes, weight(num_rows, width), dtype)

    def mlp():
        if not case.get("experts"):
            kind = core.MLPSpec(activation="silu", gated=True)
            up, down = adapted(linear(64, hidden), 32, 32), adapted(linear(hidden, 32), hidden)
            return (core.AdaptedMLP if "rank" in case else core.MLP)(kind, up, down)
        sizes = {"num_experts": 3, "num_active": 2, "hidden_size": hidden, "inner_size": 16}
        kind = core.ExpertsSpec(activation="silu", routing="softmax", **sizes)
        return core.Experts(kind, linear(3, hidden), weight(96, hidden), weight(3 * hidden, 16))

    def block(index):
        heads = core.AttentionSpec(num_heads=2, scale=0.2, cache=CACHE, **case.get("attention", {}))
        angles = vector(8, ROTARY.dim // 2, dtype=torch.float32)
        cos_sin = torch.cat((angles.cos(), angles.sin()), dim=1)
        attention = core.SelfAttention(
            heads,
            adapted(linear(96, hidden), 48, 24, 24),
            adapted(linear(hidden, 48, case.get("padding", (0, 0))), hidden),
            cos_sin=heads.rotary and cos_sin,
            long_cos_sin=heads.long_rotary and cos_sin,
            query_norm=heads.head_norm and norm(heads.head_norm),
            key_norm=heads.head_norm and norm(heads.head_norm),
            index=index,
            group=0,
        )
        names = ["attention_norm", "mlp_norm"]
        names += ["attention_out_norm", "mlp_out_norm"] * (block_spec.norms == "around")
        parts = {name: norm() for name in names} | {
            "reduce": reduce if block_spec.is_sharded else None
        }
        return core.Block(block_spec, attention=attention, mlp=mlp(), **parts)

    embedding, nothing = table(VOCAB, width, **case.get("table", {})), nn.Identity()
    return core.Decoder(
        spec,
        embedding=nothing if spec.starts_midway else embedding,
        blocks=[block(index) for index in range(case.get("num_layers", 1))],
        norm=norm() if spec.has_final_norm and not spec.ends_midway else nothing,
        head=nothing if spec.ends_midway else linear(VOCAB, width, shared=embedding.weight),
        positions=table(8, hidden) if spec.learned_positions else None,
        project_in=spec.embedding_size and linear(hidden, width),
        project_out=spec.embedding_size and linear(width, hidden),
        reduce=reduce if spec.is_sharded else None,
    )


def run(decoder, attention, case):
    """One prompt, with the logits of two of its tokens."""
    setup, positions = attention.setup, np.arange(NUM_TOKENS, dtype=np.int32)
    layout = core.Layout(
        bucket=core.Shape(NUM_TOKENS, 2, NUM_TOKENS, 1, 2),
        block_size=setup.block_size,
        query_starts=np.array([0, NUM_TOKENS], np.int32),
        seq_lens=np.array([NUM_TOKENS], np.int32),
        positions=positions,
        slots=positions[None] + setup.block_size,
        block_tables=np.ones((1, 1, 1), np.int32),
    )

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=setup.device)

    embeddings = torch.arange(NUM_TOKENS * 32.0).sin().bfloat16().view(NUM_TOKENS, -1)
    batch = core.Batch(
        bucket=layout.bucket,
        token_ids=ints([9, 3, 49]),
        positions=ints(positions),
        logit_indices=ints([2, 1]),
        rotary_rows=ints([7, 4, 5]),
        embeddings=embeddings.to(setup.device, setup.dtype),
        is_embedded=ints([0, 1, 0]),
        adapter_slots=ints([0, -1, 2]) if "rank" in case else None,
        plan={name: ints(array) for name, array in attention.plan(layout).items()},
        caches=[attention.allocate(CACHE, 2) for _ in range(2)],
        attention=attention,
    )
    output = decoder(batch).float()
    assert torch.equal(batch.embeddings.cpu(), embeddings.to(setup.dtype))
    return output


def errors(backend, setup, case, change=lambda decoder: None):
    """The lowered model, its greatest error, and that of the portable layers in its dtype."""
    exact, same, ours = (
        build(case, setup.device, dtype, setup.dtype)
        for dtype in (torch.float32, *[setup.dtype] * 2)
    )
    change(ours)
    ours = lower(ours, backend, setup)
    truth = run(exact, core.Attention(replace(setup, dtype=torch.float32)), case)
    results = run(ours, backend.attention(setup), case), run(same, core.Attention(setup), case)
    return ours, *((result - truth).abs().max() for result in results)


@pytest.mark.parametrize("name", CASES)
def test_the_fused_decoder_is_as_close_as_the_portable_one(target, backend, dtype, name):
    if target.device != "cuda" and dtype != (
        "float16" if name in ("gemma", "shard") else "float32"
    ):
        pytest.skip("the interpreter has time for one dtype; pass --device cuda")
    setup = part_setup(backend, dtype=dtype, cache_groups=(CACHE,))
    fused, ours, theirs = errors(backend, setup, CASES[name])
    assert isinstance(fused, FusedDecoder)
    assert ours <= 2 * theirs + 2e-5


def with_a_strange_norm(decoder):
    decoder.norm = nn.Sequential(decoder.norm)


def test_an_unknown_layer_leaves_experts_and_blocks_on_the_kernels(backend):
    setup = part_setup(backend, dtype="float32", cache_groups=(CACHE,))
    for name, expected in (("experts", "GroupedExperts"), ("shard", "BlockEmbedding KernelLinear")):
        model, ours, _ = errors(backend, setup, CASES[name], with_a_strange_norm)
        assert {type(part).__name__ for part in model.modules()} >= {"Decoder", *expected.split()}
        assert ours <= 2e-5


def test_an_unknown_layer_is_refused_in_deterministic_mode(backend):
    setup = replace(part_setup(backend), options=core.Options(deterministic=True))
    with pytest.raises(ValueError, match="deterministic=True needs the fused decoder"):
        errors(backend, setup, {}, with_a_strange_norm)
