"""`StepFunction.export` and its signature."""

import pytest
import torch

from ferrule.backend import StepFunction, make_handle

PACKED = torch.tensor([2, 0], dtype=torch.int32)


def step_of(function, weights=None, state=None):
    return StepFunction(
        function=function, upload_size=2, weights=weights or {}, state=state or {}, describe=str
    )


@torch.library.custom_op("ferrule_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double.register_fake(torch.empty_like)


def test_an_export_is_a_pure_function_of_the_buffers_that_the_step_touches():
    gain, own, unused, cache, rows = (torch.rand(3, 4) for _ in range(5))

    def function(packed):
        cache.index_put_((packed,), double(gain.index_select(0, packed)))
        rows[:2].copy_(own[:2])
        return {"logits": (cache + rows).mul_(2).float()}

    weights = {"layers.0.q+k.weight": gain, "unused": unused}
    step, before = step_of(function, weights, {"cache.0": cache, "0": rows}), cache.clone()
    with torch.inference_mode():
        signature = step.signature
    program = step.export()
    assert torch.equal(cache, before)

    names = ["layers_0_q_k_weight", "cache_0", "_0", "buffer"]
    assert list(map(id, signature.inputs.values())) == list(map(id, (gain, cache, rows, own)))
    assert (
        list(program.graph_signature.user_inputs)
        == ["packed", *names]
        == ["packed", *signature.inputs]
    )
    assert signature.updates == {"new_cache_0": "cache_0", "new__0": "_0"}
    assert (signature.outputs["logits"].shape, signature.outputs["logits"].is_meta) == (
        (3, 4),
        True,
    )
    assert not program.constants
    assert not program.state_dict
    operators = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert not any(each._schema.is_mutable for each in operators)
    assert not any("clone" in str(each) or "assert" in str(each) for each in operators)
    assert torch.ops.ferrule_tests.double.default in operators

    results = program.module()(PACKED, **signature.inputs)
    assert torch.equal(cache, before)
    expected = step(PACKED) | {"new_cache_0": cache, "new__0": rows}
    assert list(results) == list(expected)
    assert all(torch.equal(results[name], expected[name]) for name in expected)


def test_what_vmap_wraps_is_not_taken_for_a_buffer():
    gain = torch.rand(3)
    step = step_of(
        lambda packed: {"logits": torch.vmap(lambda x: x * gain)(packed)}, {"gain": gain}
    )
    assert list(step.signature.inputs) == ["gain"]
    assert torch.equal(step.export().module()(PACKED, gain=gain)["logits"], step(PACKED)["logits"])


@pytest.mark.parametrize("names", [("a.b", "a_b"), ("A", "a"), ("packed", "logits")])
def test_names_never_collide(names):
    weights = {name: torch.ones(2) for name in names}
    signature = step_of(lambda _: {"logits": sum(weights.values())}, weights).signature
    assert len({"packed", *signature.inputs, *signature.outputs}) == 4


def test_buffers_of_any_size_are_exported_in_no_memory():
    table = make_handle(None, (2**30, 2**16), torch.bfloat16)
    step = step_of(lambda packed: {"logits": table.index_select(0, packed).float()}, {"t": table})
    (*_, result, _) = step.export().graph.nodes
    assert (result.meta["val"].shape, result.meta["val"].device.type) == ((2, 2**16), "cpu")
