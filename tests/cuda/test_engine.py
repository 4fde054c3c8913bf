"""The backend as a whole, on a real GPU."""

import subprocess
import sys

import pytest
import torch

from ferrule import LLM, SamplingParams
from tests.support.tiny_models import save_random_model

pytestmark = pytest.mark.gpu

PROMPTS = [{"prompt_token_ids": list(range(3, 3 + length))} for length in (1, 7, 40, 150)]
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_random_model(tmp_path_factory.mktemp("model"), "llama"))


def start(model, **options):
    defaults = {"gpu_memory_utilization": 0.04, "max_model_len": 256, "max_num_seqs": 160}
    return LLM(model, device="cuda", skip_tokenizer_init=True, **defaults | options)


def generate(llm, prompts=PROMPTS, params=GREEDY):
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return [list(sample.token_ids) for output in outputs for sample in output.outputs]


def test_the_probe_starts_no_context():
    program = (
        "import ctypes, torch\n"
        "from ferrule_cuda.plugin import ferrule_backends\n"
        "assert 'compute capability' in ferrule_backends()[0].probe()\n"
        "flags, is_active = ctypes.c_uint(), ctypes.c_int(1)\n"
        "state = ctypes.CDLL('libcuda.so.1').cuDevicePrimaryCtxGetState\n"
        "assert state(0, ctypes.byref(flags), ctypes.byref(is_active)) == 0\n"
        "assert not is_active.value and not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_graphs_agree_with_eager_steps_and_outlive_another_engine(model):
    with start(model, dtype="float32") as captured:
        with start(model, dtype="float32", enforce_eager=True) as eager:
            expected = generate(eager)
        assert generate(captured) == expected


def test_memory_stays_within_its_share_and_comes_back(model):
    start(model).close()  # whatever the libraries keep for the life of the process
    before = torch.cuda.memory_reserved()
    share = 0.04 * torch.cuda.get_device_properties(0).total_memory
    with start(model, hf_overrides={"max_position_embeddings": 2**16}, max_model_len=2**16) as llm:
        generate(llm, PROMPTS * 60, SamplingParams(max_tokens=20, top_p=0.9, logprobs=2))
        assert share / 2 < torch.cuda.memory_reserved() - before <= share
    assert torch.cuda.memory_reserved() <= before


def test_a_second_engine_leaves_the_first_ones_step_memory(model):
    def spare_bytes():
        return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    with start(model, max_num_batched_tokens=16384, enforce_eager=True):
        held = spare_bytes()
        assert held > 2**24
        with start(model, enforce_eager=True):
            assert spare_bytes() > held
        assert spare_bytes() >= 0.95 * held


def test_a_draft_model_counts_towards_the_share(model):
    start(model).close()
    before, share = torch.cuda.memory_reserved(), 0.04 * torch.cuda.mem_get_info()[1]
    long = {"hf_overrides": {"max_position_embeddings": 2**16}, "max_model_len": 2**16}
    with start(model, speculative_config={"model": model, "num_speculative_tokens": 2}, **long):
        assert share / 2 < torch.cuda.memory_reserved() - before <= share


def test_a_cache_that_cannot_fit_gives_the_sizes_and_its_memory_back(model):
    before = torch.cuda.memory_allocated()
    with pytest.raises(ValueError, match=r"does not fit on cuda .*GiB.* is free.*KV cache"):
        start(model, kv_cache_memory_bytes=2**40)
    assert torch.cuda.memory_allocated() <= before


def test_too_small_a_share_names_the_flag(model):
    with pytest.raises(ValueError, match="gpu_memory_utilization"):
        start(model, gpu_memory_utilization=0.0001)


def test_an_engine_starts_while_the_gpu_is_the_default_device(model):
    penalised = SamplingParams(temperature=0, repetition_penalty=1.5, logit_bias={5: 1.0})
    with start(model, dtype="float32") as llm:
        expected = generate(llm, params=penalised)
    with torch.device("cuda"), start(model, dtype="float32") as llm:
        assert generate(llm, params=penalised) == expected
