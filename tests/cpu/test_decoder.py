import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, make_dataclass, replace

import pytest
import torch
from torch.testing import assert_close

from ferrule import backend as fb
from ferrule.backend.graph.lowering import lower_graph
from tests.cpu import parts
from tests.cpu.decoders import GROUPS, VARIANTS, decoder, quantized_decoder

STEPS = [(5, 40, 1), (1, 1, 17)]


@dataclass
class Model:
    graph: fb.Graph
    attention: fb.Attention

    @classmethod
    def portable(cls, graph):
        return cls(graph, fb.Attention(parts.make_setup(groups=GROUPS)))

    @classmethod
    def native(cls, backend, graph, dtype=torch.float32):
        setup = parts.make_setup(dtype, groups=GROUPS)
        lowered = lower_graph(graph, lambda module: backend.lower(module, setup))
        return cls(lowered, backend.attention(setup))

    @property
    def left_to_pytorch(self):
        return [node.op for node in self.graph.nodes if not node.kernel]

    def logits(self, steps):
        contexts = parts.Contexts(self.attention, len(steps[0]))
        outputs = (self.graph(contexts.advance(step)).values() for step in steps)
        return torch.cat([output.clone() for (output,) in outputs])


def ops_of(graph, kind):
    return [node.op for node in graph.nodes if node.is_a(kind)]


@pytest.mark.parametrize(
    "names",
    [
        "",
        *VARIANTS,
        " ".join(VARIANTS),
        "around experts projected learned embedded sharded adapted",
    ],
)
def test_each_variant_is_native_and_matches_the_references(backend, names):
    model = Model.native(backend, decoder(names))
    assert model.left_to_pytorch == []
    assert_close(model.logits(STEPS), Model.portable(decoder(names)).logits(STEPS))


def test_a_failed_sum_over_ranks_leaves_the_program_usable(make_backend, monkeypatch):
    graph = decoder("sharded")
    collectives = ops_of(graph, fb.AllReduce)[0].collectives
    model = Model.native(make_backend(), graph)
    expected = model.logits(STEPS)
    with monkeypatch.context() as patch:
        patch.setattr(collectives, "all_reduce", lambda x: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.logits(STEPS)
        patch.setattr(collectives, "all_reduce", lambda x: x[1:])
        with pytest.raises(ValueError, match=r"must be \[45, \d+\], not \[46, "):
            model.logits(STEPS)
    assert torch.equal(model.logits(STEPS), expected)


def test_a_quantized_decoder_matches_the_reference(isa, make_backend):
    expected = Model.portable(quantized_decoder()).logits(STEPS)
    exact = Model.native(make_backend(quantize_activations=False), quantized_decoder())
    assert exact.left_to_pytorch == []
    assert_close(exact.logits(STEPS), expected)
    # Rounding to 8 bits moves a matmul by about 0.5%, and a token meets nine of them.
    rounded = Model.native(make_backend(), quantized_decoder()).logits(STEPS)
    assert 0 < (rounded - expected).norm() < 0.015 * expected.norm()


@pytest.mark.parametrize("is_quantized", [False, True])
def test_logits_ignore_batching_chunking_and_threads(isa, make_backend, dtype, is_quantized):
    def last_logits(num_threads, steps):
        graph = quantized_decoder() if is_quantized else decoder(dtype=dtype)
        return Model.native(make_backend(num_threads), graph, dtype).logits(steps)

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
    "names",
    [
        "head_norm long_rotary around experts sharded padded scaled",
        "projected learned embedded capped adapted",
    ],
)
def test_any_op_with_an_unknown_field_is_left_to_pytorch_alone(make_backend, names):
    backend, expected = make_backend(), Model.portable(decoder(names)).logits(STEPS)
    for index in range(len(decoder(names).nodes)):
        graph = decoder(names)
        op = graph.nodes[index].op
        op.spec = with_new_field(op.spec)
        model = Model.native(backend, graph)
        left = {each for each in model.left_to_pytorch if not isinstance(each, fb.SelectRows)}
        assert left <= {op}, graph.nodes[index]
        assert isinstance(op, fb.SelectRows) or left == {op}
        assert_close(model.logits(STEPS), expected)


def test_deterministic_is_refused_unless_all_is_native(make_backend):
    backend, graph = make_backend(), decoder()
    backend.options = replace(backend.options, deterministic=True)
    assert Model.native(backend, decoder()).left_to_pytorch == []
    head = ops_of(graph, fb.Linear)[-1]
    head.spec = with_new_field(head.spec)
    with pytest.raises(ValueError, match=r"Linear .*novelty=1.*pass deterministic=False"):
        Model.native(backend, graph)


def test_a_peak_is_measured_without_the_native_sums(make_backend):
    backend, x = make_backend(), torch.randn(100, 8)
    mlp = parts.Function.of(
        8, parts.linear(8, 5000), parts.activation("relu"), parts.linear(5000, 8)
    )
    expected, outputs = mlp(x), []
    native = mlp.on(backend)
    peak = backend.memory(parts.make_setup()).peak_bytes(lambda: outputs.append(native(x)))
    assert peak > 100 * 5000 * 4  # the inner rows, which PyTorch never sees
    assert not outputs[0].any()
    assert_close(native(x), expected)


def test_the_original_weights_are_dropped(make_backend):
    graph = decoder()
    originals = [weakref.ref(op.weight.data) for op in ops_of(graph, fb.Linear)]
    Model.native(make_backend(), graph)
    assert not any(original() is not None for original in originals)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may keep the pages")
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_large_embedding_is_freed_while_it_is_packed(make_backend, monkeypatch, is_shared):
    monkeypatch.setattr("ferrule_cpu.packer._LARGE_BYTES", 0)
    graph = decoder()
    table = ops_of(graph, fb.Embedding)[0].weight.data
    if is_shared:
        ops_of(graph, fb.Linear)[-1].weight = fb.Weight(table)
    model = Model.native(make_backend(), graph)
    assert_close(model.logits(STEPS), Model.portable(decoder()).logits(STEPS))
    assert bool(table.all()) == is_shared


def test_two_engines_run_side_by_side(make_backend):
    models = [Model.native(make_backend(4), decoder()) for _ in range(2)]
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
    model = Model.native(make_backend(), decoder())
    batch = parts.Contexts(model.attention, 3).advance(STEPS[0])
    (vars(batch) | batch.plan)[name].view(-1)[-1] = value
    with pytest.raises(ValueError, match=message):
        model.graph(batch)
    assert all(cache.isnan().all() for cache in batch.caches)


@pytest.mark.parametrize(
    ("names", "field", "message"),
    [
        ("long_rotary", "rotary_rows", "rotary_rows holds 640"),
        ("learned", "positions", "holds 640"),
    ],
)
def test_a_row_past_its_table_is_refused(make_backend, names, field, message):
    model = Model.native(make_backend(), decoder(names))
    batch = parts.Contexts(model.attention, 3).advance(STEPS[0])
    getattr(batch, field)[-1] = parts.MAX_LEN
    with pytest.raises(ValueError, match=message):
        model.graph(batch)


def test_wrong_shapes_and_dtypes_are_refused(make_backend):
    backend = make_backend()
    model = Model.native(backend, decoder())
    batch = parts.Contexts(model.attention, 3).advance(STEPS[0])
    with pytest.raises(TypeError):
        model.graph(replace(batch, token_ids=batch.token_ids.long()))
    with pytest.raises(ValueError, match="qkv must be"):
        model.graph(replace(batch, token_ids=batch.token_ids[1:]))
    with pytest.raises(ValueError, match="no cache for layer 1"):
        model.graph(replace(batch, caches=batch.caches[:1]))
    with pytest.raises(ValueError, match="number of heads must be 2"):
        model.graph(replace(batch, caches=batch.caches[::-1]))
    with pytest.raises(ValueError, match=r"input must be \[2, 8\], not \[2, 9\]"):
        parts.Function.of(8, parts.linear(8, 4)).on(backend)(torch.ones(2, 9))
    with pytest.raises(TypeError, match="float32, float16 or bfloat16"):
        backend.lower(parts.linear(8, 4, torch.float64), parts.make_setup())
