"""What each pass makes of a graph. That the result is right is shown in test_any_model.py."""

import pytest

from ferrule.backend import Options, Placement
from ferrule.worker.abridge import without_repeated_layers
from tests.graph import blocks
from tests.graph.blocks import KV_SIZE, Q_SIZE, WIDTH, Stack
from tests.graph.ranks import Portable, load


def graph_of(block, num_layers=3, *, early=False, slots=0, **placement):
    backend = Portable(Options(placement=Placement(**placement), num_adapter_slots=slots))
    backend.selects_rows_early = early
    return load(Stack(block, num_layers), backend)[0].graph


def kinds(graph, *layers):
    nodes = [node for node in graph.nodes if node.layer in layers]
    return " ".join(type(node.op).__name__ for node in nodes)


def matmuls(graph):
    """The first layer's, as outputs by inputs."""
    return {
        node.name.removeprefix("layers.0."): tuple(node.op.weight.data.shape)
        for node in graph.nodes
        if node.layer == 0 and node.work[0].kind == "Linear"
    }


class TestJoin:
    def test_a_usual_layer_has_four_matmuls(self):
        graph = graph_of(blocks.pre_norm)
        assert list(matmuls(graph)) == ["q+k+v", "out", "gate+up", "down"]
        assert kinds(graph, 0) == (
            "Norm Linear Split Rotary Rotary Attend Linear Add Norm Linear Activation Linear Add"
        )

    def test_it_sees_through_norms_and_clamps(self):
        assert "q+k+v" in matmuls(graph_of(blocks.norms_across_heads))

    def test_it_leaves_what_is_read_twice_and_drops_what_is_not_read(self):
        assert list(matmuls(graph_of(blocks.values_read_twice))) == ["q", "k", "up", "out", "down"]

    def test_it_leaves_matrices_of_which_only_some_have_a_bias(self):
        def block(layer, x, _):
            k, v = (layer.linear(x, name, KV_SIZE, bias=name == "v") for name in "kv")
            return blocks.out(layer, blocks.attend(layer, layer.linear(x, "q", Q_SIZE), k, v))

        assert list(matmuls(graph_of(block))) == ["k", "v", "q", "out"]


class TestSelectRows:
    def test_by_default_it_comes_after_the_layers_which_stay_alike(self):
        graph = graph_of(blocks.pre_norm)
        assert kinds(graph, None) == "Embedding SelectRows Norm Linear Elementwise"
        assert len({r.key for r in graph.regions() if r.nodes[0].layer is not None}) == 1

    def test_early_it_follows_the_last_attention(self):
        graph = graph_of(blocks.pre_norm, early=True)
        assert "Attend SelectRows SelectRows Linear Add" in kinds(graph, 2)
        rows = [node.outputs[0].rows for node in graph.nodes]
        assert rows == sorted(rows, key=["tokens", "logits"].index)

    def test_a_branch_beside_the_last_attention_gets_only_those_rows(self):
        nodes = graph_of(blocks.parallel, early=True).nodes
        assert [node.output.rows for node in nodes if "gate+up" in node.name][1:] == [
            "tokens",
            "logits",
        ]

    def test_it_comes_last_if_the_last_op_needs_positions(self):
        class Rotated(Stack):
            def forward(self, load, token_ids):
                return load.rotate(super().forward(load, token_ids).split(96, 5)[0], blocks.ROTARY)

        graph = load(Rotated(blocks.pre_norm), Portable(Options()))[0].graph
        assert kinds(graph, None).endswith("Rotary SelectRows")
        assert graph.outputs["logits"].rows == "logits"


class TestShard:
    def test_a_usual_layer_has_a_share_of_each_matrix_and_two_sums(self):
        graph = graph_of(blocks.pre_norm, tensor_size=2)
        assert matmuls(graph) == {
            "q+k+v": (Q_SIZE // 2 + KV_SIZE, WIDTH),
            "out": (WIDTH, Q_SIZE // 2),
            "gate+up": (70, WIDTH),
            "down": (WIDTH, 35),
        }
        assert kinds(graph, 0).count("All") == kinds(graph, 0).count("Linear AllReduce Add") == 2
        assert kinds(graph, None) == "Embedding AllReduce SelectRows Norm Linear Elementwise"
        assert graph.outputs["logits"].width == 51

    def test_a_gate_on_the_heads_is_cut_with_them(self):
        graph = graph_of(blocks.a_sigmoid_gate, tensor_size=2)
        assert matmuls(graph)["gate"] == (Q_SIZE // 2, WIDTH)
        assert kinds(graph, 0).count("All") == 1

    def test_a_norm_across_heads_gets_them_gathered(self):
        graph = graph_of(blocks.norms_across_heads, tensor_size=2)
        shapes = [matmuls(graph)[name] for name in "qkv"]  # k is too narrow to be worth cutting
        assert shapes == [(Q_SIZE // 2, WIDTH), (KV_SIZE, WIDTH), (KV_SIZE // 2, WIDTH)]
        assert [kinds(graph, 0).count(kind) for kind in ("AllGather", "AllReduce")] == [1, 2]

    def test_heads_are_gathered_for_an_op_that_needs_them_all(self):
        graph = graph_of(blocks.norms_after_the_rotation, tensor_size=2)
        assert kinds(graph, 0).endswith("Attend AllGather Norm Linear AllGather Add")
        assert matmuls(graph)["q+k+v"] == (Q_SIZE // 2 + KV_SIZE, WIDTH)

    def test_a_router_stays_whole_and_only_one_rank_has_a_bias(self):
        graphs = [
            graph_of(blocks.an_mlp_beside_experts, tensor_size=2, tensor_rank=r) for r in (0, 1)
        ]
        assert [matmuls(graph)["router"] for graph in graphs] == [(4, WIDTH)] * 2
        assert ["layers.0.out.bias" in graph.weights for graph in graphs] == [True, False]


class TestStage:
    @pytest.mark.parametrize(
        ("block", "width"), [(blocks.pre_norm, WIDTH), (blocks.values_read_twice, 2 * WIDTH)]
    )
    def test_what_later_layers_read_is_handed_over(self, block, width):
        first, middle, last = (graph_of(block, stage=s, num_stages=3) for s in range(3))
        assert middle.outputs["hidden"].width == last.inputs["embeddings"].width == width
        assert first.outputs["hidden"].width == middle.inputs["embeddings"].width == width
        assert list(last.outputs) == ["logits"]

    def test_a_stage_holds_only_its_own_weights_and_caches(self):
        graph = graph_of(blocks.pre_norm, 5, stage=1, num_stages=3)
        owners = {".".join(name.split(".")[:2]) for name in graph.weights}
        assert owners == {"layers.2", "layers.3", "rotary.cos_sin"}
        assert len(graph.state) == 2


def test_adapters_follow_every_matrix_but_the_exact_ones_and_the_experts():
    nodes = graph_of(blocks.an_mlp_beside_experts, 1, slots=2).nodes
    names = {node.outputs[0]: node.name.removeprefix("layers.0.") for node in nodes}
    adapted = [names[node.inputs[0]] for node in nodes if node.work[0].kind == "Adapt"]
    assert adapted == ["embed", "q+k+v", "out", "gate+up", "down", "head"]


@pytest.mark.parametrize(
    ("block", "kept"), [(blocks.pre_norm, {0, 5}), (blocks.parallel, {0, 1, 5})]
)
def test_an_abridged_graph_has_each_kind_of_layer_and_the_last(block, kept):
    graph = without_repeated_layers(graph_of(block, 6))
    assert {node.layer for node in graph.nodes} == {None, *kept}
