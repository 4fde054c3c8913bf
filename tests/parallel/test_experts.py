"""Expert parallelism: each rank holds whole experts."""

from contextlib import closing
from dataclasses import replace

import pytest

from ferrule import LLM, SamplingParams
from ferrule.backend import AllReduce, ExpertMLP, Placement
from ferrule.models.config import ModelConfig
from ferrule.models.zoo import find_family
from ferrule.worker.planning import Planner
from tests.models.test_hybrids import family_of
from tests.support.ranks import assert_same, job, run_alone, run_split
from tests.support.tiny_models import TINY, TINY_HYBRIDS, TINY_MODELS, save_tiny

WHOLE = {"expert_parallel": True}


def sizes_held(rank, num_ranks):
    """The count, the active ones and the inner size, of 4 experts of 64 with 2 active."""
    placement = Placement(tensor_rank=rank, tensor_size=num_ranks)
    config = job("tiny", options=WHOLE | {"placement": placement})
    family = family_of("qwen3_5_moe", num_attention_heads=8)
    with closing(Planner(config, family, 2**30)) as planner:
        spec = next(node.op.spec for node in planner.load().graph.nodes if node.is_a(ExpertMLP))
    return spec.num_experts, spec.num_active, spec.inner_size


def test_ranks_share_out_the_experts_unless_there_are_too_few():
    assert [sizes_held(rank, 3) for rank in range(3)] == [(2, 2, 64), (1, 1, 64), (1, 1, 64)]
    assert sizes_held(0, 8) == (4, 2, 8)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "glm4_moe"])
def test_shared_and_routed_experts_cross_the_ranks_together(name):
    """Qwen gates its shared expert, and GLM scales its routed ones."""
    model_type, fields = (TINY_MODELS | TINY_HYBRIDS)[name]
    family = find_family(
        ModelConfig("tiny", {"model_type": model_type, **TINY, "num_key_value_heads": 2, **fields})
    )
    config = job("tiny", options={"placement": Placement(tensor_size=2)})
    with closing(Planner(config, family, 2**30)) as planner:
        nodes = planner.load().graph.nodes
    assert sum(node.is_a(AllReduce) and node.layer == 1 for node in nodes) == 2


def test_experts_whose_padding_would_count_are_not_cut_inside_a_block():
    family = family_of("nemotron_h")
    family.experts = replace(family.experts, activation="sigmoid")
    config = job("tiny", options={"placement": Placement(tensor_size=2), "quantization": "q8_0"})
    with (
        closing(Planner(config, family, 2**30)) as planner,
        pytest.raises(ValueError, match=r"channels 0 to 16.*enable_expert_parallel"),
    ):
        planner.load()


def test_a_backend_that_would_waste_work_keeps_to_slices(monkeypatch, caplog):
    from ferrule_cpu.backend import CpuBackend

    monkeypatch.setattr(CpuBackend, "features", CpuBackend.features - {"expert_parallel"})
    assert sizes_held(0, 2) == (4, 2, 32)
    assert "enable_expert_parallel has no effect on cpu" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("tensor_size", [2, 3])
def test_ranks_answer_as_one_does(tmp_path, tensor_size):
    names = "qwen3_moe", "phimoe", "qwen3_5_moe", "nemotron_h", "gpt_oss", "glm4_moe", "llama4"
    jobs = {name: job(save_tiny(tmp_path / name, name), options=WHOLE) for name in names}
    outcomes = run_split(jobs, tensor_size=tensor_size)
    for name, config in jobs.items():
        assert_same(outcomes[name], run_alone(config))


@pytest.mark.slow
def test_the_engines_argument(tmp_path):
    folder, params = save_tiny(tmp_path, "mixtral"), SamplingParams(temperature=0, ignore_eos=True)
    usual = {"dtype": "float32", "skip_tokenizer_init": True, "num_gpu_blocks_override": 16}

    def answer(**options):
        with LLM(folder, device="cpu", max_num_batched_tokens=32, **usual, **options) as llm:
            return llm.generate([5, 6, 7], params, use_tqdm=False)[0].outputs[0].token_ids

    assert answer(tensor_parallel_size=2, enable_expert_parallel=True) == answer()
