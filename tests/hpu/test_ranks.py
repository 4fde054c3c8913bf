"""Several cards, each a process with a stand-in of its own, whose hccl is gloo."""

import os

import pytest

from ferrule.backend import Options, Placement
from ferrule_hpu.backend import HpuBackend
from tests.support.ranks import assert_same, job, run_alone, run_split
from tests.support.tiny_models import save_tiny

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


@pytest.mark.parametrize("name", ["gemma3", "phimoe", "opt-350m"])
def test_the_unusual_layers_keep_to_the_cards_rules(gaudi, tmp_path, name):
    folder = save_tiny(tmp_path / name, name)
    expected = run_alone(job(folder))
    config = job(folder, device="hpu", options={"backend_options": FEW}, num_blocks=8)
    assert_same([run_alone(config)], expected)


def test_a_worker_takes_its_own_card_of_the_visible_ones(gaudi):
    os.environ["HABANA_VISIBLE_MODULES"] = "6,4"
    HpuBackend(Options(placement=Placement(device_index=1)))
    assert os.environ["HLS_MODULE_ID"] == "4"
    with pytest.raises(ValueError, match="card number 3 and 2 are visible"):
        HpuBackend(Options(placement=Placement(device_index=2)))
