"""Several cards, each a process with a stand-in of its own, whose hccl is gloo."""

import os
from unittest.mock import Mock

import pytest

from ferrule.backend import Options, Placement, Shape
from ferrule_hpu.backend import HpuBackend
from ferrule_hpu.graphs import Recipes
from ferrule_hpu.settings import read_settings
from tests.support.ranks import assert_same, job, run_alone, run_split
from tests.support.tiny_models import save_tiny
from tests.support.unusual_types import TYPES, assert_runs_the_type
from tests.weights.loading import EXACT
from tests.weights.writers import FORMATS, save_quantized

# Two buckets: decodes of 4, and prompts of 32.
FEW = {"decode_bs_bucket_min": 4, "decode_bs_bucket_max": 4, "prompt_query_bucket_max": 32}


@pytest.mark.parametrize(
    ("gaudi", "num_stages"),
    [
        ("lazy", 1),
        pytest.param("lazy", 2, marks=pytest.mark.slow),
        pytest.param("eager", 1, marks=pytest.mark.slow),
    ],
    indirect=["gaudi"],
)
def test_two_cards_answer_as_the_processor_does(gaudi, llama, num_stages):
    config = job(llama, device="hpu", options={"backend_options": FEW}, num_blocks=8)
    env = {"FAKE_GAUDI_CARDS": "4"}
    outcomes = run_split({"llama": config}, tensor_size=2, num_stages=num_stages, env=env)
    assert_same(outcomes["llama"], run_alone(job(llama)))


@pytest.mark.slow
def test_two_cards_share_packed_weights(gaudi, tmp_path):
    """A card's heads are half of a group."""
    sizes = {"hidden_size": 128, "moe_intermediate_size": 256, "intermediate_size": 128}
    dense = save_tiny(tmp_path / "dense", "qwen3_moe", **sizes, head_dim=32)
    names, options = ("awq", "gptq-desc-act", "fp8-by-block"), {"backend_options": FEW}
    jobs = {
        name: job(stored, device="hpu", options=options, num_blocks=8)
        for name in names
        for stored, _ in [save_quantized(dense, tmp_path / name, FORMATS[name])]
    }
    for name, outcomes in run_split(jobs, tensor_size=2, env={"FAKE_GAUDI_CARDS": "2"}).items():
        assert_same(outcomes, run_alone(job(jobs[name].source.name, options=EXACT)))


@pytest.mark.parametrize("name", ["gemma3", "phimoe", "opt-350m"])
def test_the_unusual_layers_keep_to_the_cards_rules(gaudi, tmp_path, name):
    folder = save_tiny(tmp_path / name, name)
    expected = run_alone(job(folder))
    config = job(folder, device="hpu", options={"backend_options": FEW}, num_blocks=8)
    assert_same([run_alone(config)], expected)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", TYPES)
@pytest.mark.parametrize("gaudi", ["lazy", "eager"], indirect=True)
def test_transformers_own_models_keep_to_the_cards_rules(gaudi, tmp_path, model_type):
    options = {"backend_options": FEW}
    assert_runs_the_type(tmp_path, model_type, device="hpu", options=options, num_blocks=8)


def test_a_card_with_no_room_for_a_graph_runs_as_many_sums_as_one_with_room():
    setup = Mock(options=Options(placement=Placement(tensor_size=2)))
    bridge = Mock(host_fallbacks=set, graphed=lambda step: step, memory=lambda: (0, 0))

    def num_runs(room):
        recipes = Recipes(setup, read_settings({}, {}), bridge, room)
        recipes.compile(step := Mock(), Shape(1, 1, 1, 1, 1), None)
        return step.call_count

    assert num_runs(0) == num_runs(2**20)


def test_a_worker_takes_its_own_card_of_the_visible_ones(gaudi):
    os.environ["HABANA_VISIBLE_MODULES"] = "6,4"
    HpuBackend(Options(placement=Placement(device_index=1)))
    assert os.environ["HLS_MODULE_ID"] == "4"
    with pytest.raises(ValueError, match="card number 3 and 2 are visible"):
        HpuBackend(Options(placement=Placement(device_index=2)))


def test_with_no_list_a_worker_takes_a_module_that_the_driver_has(gaudi):
    os.environ["FAKE_GAUDI_CARDS"] = "3"
    for index, module in enumerate("267"):
        HpuBackend(Options(placement=Placement(device_index=index)))
        assert os.environ["HLS_MODULE_ID"] == module
    os.environ["PATH"] = ""
    with pytest.raises(RuntimeError, match=r"hl-smi did not list .* HABANA_VISIBLE_MODULES"):
        HpuBackend(Options(placement=Placement(device_index=0)))
