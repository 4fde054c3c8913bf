import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, make_dataclass, replace

import pytest
import torch
from torch.testing import assert_close

from ferrule.backend import Attention, Linear, Norm, Weight
from ferrule.worker.worker import lower
from ferrule_cpu.modules import NativeDecoder, NativeLayer
from tests.cpu import parts
from tests.cpu.variants import VARIANTS, adapted, variant

STEPS = [(5, 40, 1), (1, 1, 17)]


@dataclass
class Model:
    decoder: torch.nn.Module
    attention: Attention

    @classmethod
    def portable(cls, decoder):
        return cls(decoder, Attention(parts.make_setup(groups=parts.GROUPS)))

    @classmethod
    def native(cls, backend, decoder, dtype=torch.float32):
        setup = parts.make_setup(dtype, groups=parts.GROUPS)
        return cls(lower(decoder, backend, setup), backend.attention(setup))

    def logits(self, steps):
        contexts = parts.Contexts(self.attention, len(steps[0]))
        return torch.cat([self.decoder(contexts.advance(step)).clone() for step in steps])


def test_the_decoder_matches_the_reference(backend):
    model = Model.native(backend, parts.decoder())
    assert isinstance(model.decoder, NativeDecoder)
    assert_close(model.logits(STEPS), Model.portable(parts.decoder()).logits(STEPS))


@pytest.mark.parametrize(
    "names", [*VARIANTS, " ".join(VARIANTS), "around experts projected learned embedded sharded"]
)
def test_each_field_of_a_spec_matches_the_reference(backend, names):
    model = Model.native(backend, variant(names))
    assert isinstance(model.decoder, NativeDecoder)
    assert_close(model.logits(STEPS), Model.portable(variant(names)).logits(STEPS))


def test_blocks_may_share_an_mlp(make_backend):
    def shared():
        decoder = parts.decoder()
        decoder.blocks[1].mlp = decoder.blocks[0].mlp
        return decoder

    model = Model.native(make_backend(), shared())
    assert_close(model.logits(STEPS), Model.portable(shared()).logits(STEPS))


def test_an_adapted_decoder_matches_the_reference(backend):
    def logits(model):
        batch = parts.Contexts(model.attention, 3).advance(STEPS[0])
        return model.decoder(replace(batch, adapter_slots=(batch.positions + 2) % 4 - 1))

    model = Model.native(backend, adapted())
    assert isinstance(model.decoder, NativeDecoder)
    assert_close(logits(model), logits(Model.portable(adapted())))


@pytest.mark.parametrize("name", ["", "blocks.0", "blocks.1.mlp"])
def test_the_same_fields_hold_in_the_parts_of_an_unknown_decoder(make_backend, name):
    names = "head_norm long_rotary around experts sharded padded scaled"
    decoder = variant(names)
    part = decoder.get_submodule(name)
    part.spec = with_new_field(part.spec)
    model = Model.native(make_backend(), decoder)
    assert model.decoder.get_submodule(name) is part
    assert_close(model.logits(STEPS), Model.portable(variant(names)).logits(STEPS))


def test_a_failed_sum_over_ranks_leaves_the_program_usable(make_backend, monkeypatch):
    decoder = variant("sharded")
    collectives = decoder.reduce.collectives
    model = Model.native(make_backend(), decoder)
    expected = model.logits(STEPS)
    with monkeypatch.context() as patch:
        patch.setattr(collectives, "all_reduce", lambda x: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.logits(STEPS)
        patch.setattr(collectives, "all_reduce", lambda x: x[1:])
        with pytest.raises(ValueError, match="size of a call's result"):
            model.logits(STEPS)
    assert torch.equal(model.logits(STEPS), expected)


def test_a_quantized_decoder_matches_the_reference(isa, make_backend):
    expected = Model.portable(parts.quantized_decoder()).logits(STEPS)
    exact = Model.native(make_backend(quantize_activations=False), parts.quantized_decoder())
    assert isinstance(exact.decoder, NativeDecoder)
    assert_close(exact.logits(STEPS), expected)
    # Rounding to 8 bits moves a product by about 0.5%, and a token meets nine of them.
    rounded = Model.native(make_backend(), parts.quantized_decoder()).logits(STEPS)
    assert 0 < (rounded - expected).norm() < 0.015 * expected.norm()


@pytest.mark.parametrize("is_quantized", [False, True])
def test_logits_ignore_batching_chunking_and_threads(isa, make_backend, dtype, is_quantized):
    def last_logits(num_threads, steps):
        decoder = parts.quantized_decoder() if is_quantized else parts.decoder(dtype)
        return Model.native(make_backend(num_threads), decoder, dtype).logits(steps)

    alone = last_logits(1, [(0, 300)])[-1]
    assert torch.equal(last_logits(2, [(150, 300)])[-1], alone)
    assert torch.equal(last_logits(3, [(3, 7), (1, 250), (9, 43)])[-1], alone)
    assert torch.equal(last_logits(64, [(0, 254), *[(0, 1)] * 4, (0, 41), (1, 1)])[-1], alone)


def with_new_field(spec):
    """The spec as a later release of the core might have it."""
    novelty = [("novelty", int, field(default=0))]
    later = make_dataclass("Later", novelty, bases=(type(spec),), frozen=True, kw_only=True)
    return later(**vars(spec), novelty=1)


@pytest.mark.parametrize(
    "name",
    [
        "",
        "embedding",
        "head",
        "blocks.0",
        "blocks.0.mlp",
        "blocks.1.mlp.up",
        "blocks.1.mlp_norm",
        "blocks.1.attention",
    ],
)
def test_a_part_with_an_unknown_field_is_left_alone(make_backend, name):
    decoder = parts.decoder()
    part = decoder.get_submodule(name)
    part.spec = with_new_field(part.spec)
    model = Model.native(make_backend(), decoder)

    assert model.decoder.get_submodule(name) is part
    assert isinstance(model.decoder.norm, NativeLayer)
    assert {m for m in model.decoder.modules() if isinstance(m, Linear | Norm)} <= {part}
    assert_close(model.logits(STEPS), Model.portable(parts.decoder()).logits(STEPS))


@pytest.mark.parametrize("name", ["cache", "rotary"])
def test_an_unknown_field_inside_attention_gets_the_portable_kernel(make_backend, name):
    decoder = parts.decoder()
    layer = decoder.blocks[0].attention
    layer.spec = replace(layer.spec, **{name: with_new_field(getattr(layer.spec, name))})
    assert type(Model.native(make_backend(), decoder).attention) is Attention


def test_deterministic_is_refused_unless_all_is_native(make_backend):
    backend, decoder = make_backend(), parts.decoder()
    backend.options = replace(backend.options, deterministic=True)
    assert isinstance(Model.native(backend, parts.decoder()).decoder, NativeDecoder)
    decoder.head.spec = with_new_field(decoder.head.spec)
    for module in (decoder, decoder.blocks):
        with pytest.raises(ValueError, match="pass deterministic=False"):
            Model.native(backend, module)


def test_a_peak_is_measured_without_the_native_sums(make_backend):
    backend, setup = make_backend(), parts.make_setup()
    mlp, x = parts.mlp(8, 5000, "relu", gated=False), torch.randn(100, 8)
    expected, outputs = mlp(x), []
    native = backend.lower(mlp, setup)
    peak = backend.memory(setup).peak_bytes(lambda: outputs.append(native(x)))
    assert peak > 100 * 5000 * 4  # the inner rows, which PyTorch never sees
    assert not outputs[0].any()
    assert_close(native(x), expected)


def test_the_original_weights_are_dropped(make_backend):
    decoder = parts.decoder()
    originals = [weakref.ref(m.weight.data) for m in decoder.modules() if isinstance(m, Linear)]
    Model.native(make_backend(), decoder)
    assert not any(original() is not None for original in originals)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may keep the pages")
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_large_embedding_is_freed_while_it_is_packed(make_backend, monkeypatch, is_shared):
    monkeypatch.setattr("ferrule_cpu.packer._LARGE_BYTES", 0)
    decoder, reference = parts.decoder(), parts.decoder()
    table = torch.randn(parts.VOCAB_SIZE, parts.HIDDEN_SIZE)
    reference.head.weight = reference.embedding.weight = Weight(table.clone())
    decoder.embedding.weight = Weight(table)
    decoder.head.weight = Weight(table) if is_shared else decoder.embedding.weight
    model = Model.native(make_backend(), decoder)
    assert_close(model.logits(STEPS), Model.portable(reference).logits(STEPS))
    assert bool(table.all()) == is_shared


def test_two_engines_run_side_by_side(make_backend):
    models = [Model.native(make_backend(4), parts.decoder()) for _ in range(2)]
    steps = [(9, 2), *[(1, 1)] * 50]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda model: model.logits(steps), models)
    assert torch.equal(first, second)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("token_ids", parts.VOCAB_SIZE, "token_ids holds 101"),
        ("token_ids", -1, "token_ids holds -1"),
        ("logit_indices", 46, "logit_indices holds 46"),
        ("positions", parts.MAX_LEN, "past the rotary table"),
        ("positions", -1, "positions holds -1"),
        ("slots", 10**6, "past the cache"),
        ("slots", -1, "slots holds -1"),
        ("block_tables", 10**6, "past the cache"),
        ("seq_lens", 49, "past its table"),
        ("seq_lens", 0, "queries in a context of 0"),
        ("query_starts", 47, "query_starts holds 47"),
    ],
)
def test_a_bad_index_is_refused_before_anything_runs(make_backend, name, value, message):
    model = Model.native(make_backend(), parts.decoder())
    batch = parts.Contexts(model.attention, 3).advance(STEPS[0])
    (vars(batch) | batch.plan)[name].view(-1)[-1] = value
    with pytest.raises(ValueError, match=message):
        model.decoder(batch)
    assert all(cache.isnan().all() for cache in batch.caches)


@pytest.mark.parametrize(
    ("names", "field", "message"),
    [
        ("long_rotary", "rotary_rows", "rotary_rows holds 640"),
        ("learned", "positions", "holds 640"),
    ],
)
def test_a_row_past_its_table_is_refused(make_backend, names, field, message):
    model = Model.native(make_backend(), variant(names))
    batch = parts.Contexts(model.attention, 3).advance(STEPS[0])
    getattr(batch, field)[-1] = parts.MAX_LEN
    with pytest.raises(ValueError, match=message):
        model.decoder(batch)


def test_wrong_shapes_and_dtypes_are_refused(make_backend):
    backend = make_backend()
    model = Model.native(backend, parts.decoder())
    batch = parts.Contexts(model.attention, 3).advance(STEPS[0])
    with pytest.raises(TypeError):
        model.decoder(replace(batch, token_ids=batch.token_ids.long()))
    with pytest.raises(ValueError, match="qkv must be"):
        model.decoder(replace(batch, token_ids=batch.token_ids[1:]))
    with pytest.raises(ValueError, match="no cache for layer 1"):
        model.decoder(replace(batch, caches=batch.caches[:1]))
    with pytest.raises(ValueError, match="number of heads must be 2"):
        model.decoder(replace(batch, caches=batch.caches[::-1]))
    with pytest.raises(ValueError, match=r"input must be \[2, 8\], not \[2, 9\]"):
        backend.lower(parts.linear(8, 4), parts.make_setup())(torch.ones(2, 9))
    with pytest.raises(TypeError, match="float32, float16 or bfloat16"):
        backend.lower(parts.linear(8, 4, torch.float64), parts.make_setup())
