"""The experts that a sample reports are those that transformers' routers pick for its tokens."""

import base64
import io
import re
from functools import cache

import numpy as np
import pytest
import torch

from ferrule import EngineArgs, SamplingParams
from ferrule.sampling_params import RequestOutputKind
from tests.support.server import serve
from tests.support.text import sentencepiece_tokenizer
from tests.support.tiny_models import save_tiny
from tests.training.policies import Policy
from tests.training.test_on_kernels import ON_A_GPU, interpreted, replayed  # noqa: F401

slow = pytest.mark.slow
ON = {"enable_return_routed_experts": True, "device": "cpu"}
PROMPTS = [{"prompt_token_ids": list(range(first, first + 37))} for first in (5, 60, 120)]
SAMPLES = SamplingParams(n=3, seed=1, max_tokens=45, ignore_eos=True)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return Policy(save_tiny(tmp_path_factory.mktemp("mixture") / "model", "qwen3_moe"))


@cache
def reference(folder):
    from transformers import AutoModelForCausalLM

    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64, **options)


@torch.no_grad()
def picked(folder, token_ids):
    """By layer: what its experts are called with, with the largest share first."""
    model, found, hooks = reference(folder), {}, []
    for name, module in model.named_modules():
        if match := re.search(r"layers\.(\d+)\.(.*\.)?experts$", name):

            def note(_, args, kwargs, layer=int(match[1])):
                _, ids, shares = (*args, *kwargs.values())
                found[layer] = ids.gather(1, shares.abs().argsort(1, descending=True)).numpy()

            hooks.append(module.register_forward_pre_hook(note, with_kwargs=True))
    model(torch.tensor([token_ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    dense = 0 * next(iter(found.values()))
    return np.stack([found.get(i, dense) for i in range(model.config.num_hidden_layers)], axis=1)


def assert_as_transformers(policy, outputs, start=0):
    for output in outputs:
        for sample in output.outputs:
            expected = picked(policy.folder, output.prompt_token_ids + sample.token_ids[:-1])
            assert sample.routed_experts.dtype == np.uint8
            np.testing.assert_array_equal(sample.routed_experts, expected[start:])


def generate(llm, prompts=PROMPTS, params=SAMPLES):
    return llm.generate(prompts, params, use_tqdm=False)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"enable_prefix_caching": False, "deterministic": True},
        pytest.param({"logprobs_mode": "processed_logprobs", "max_num_seqs": 3}, marks=slow),
        pytest.param({"model_impl": "transformers"}, marks=slow),
        pytest.param({"tensor_parallel_size": 2}, marks=slow),
        pytest.param({"tensor_parallel_size": 2, "enable_expert_parallel": True}, marks=slow),
        pytest.param({"data_parallel_size": 2, "max_num_seqs": 3}, marks=slow),
    ],
    ids=str,
)
def test_under_chunks_samples_preemption_and_cache_hits(mixture, options):
    sizes = {"max_num_batched_tokens": 16, "num_gpu_blocks_override": 9}
    with mixture.start(**ON | sizes | options) as llm:
        assert_as_transformers(mixture, generate(llm))
        assert llm.llm_engine._core.stats().num_preemptions
        (again,) = generate(llm, PROMPTS[-1])
        assert again.num_cached_tokens or options
        assert_as_transformers(mixture, [again])


@slow
@pytest.mark.parametrize(
    "name",
    """mixtral phimoe glm4_moe deepseek_v3 gpt_oss gemma4_moe qwen3_5_moe qwen3_next lfm2_moe
    granite4 nemotron_h""".split(),  # noqa: SIM905
)
def test_each_family(tmp_path, name):
    policy = Policy(save_tiny(tmp_path / "model", name))
    options, prompt = ON, PROMPTS[0]
    if name == "mixtral":
        with pytest.raises(ValueError, match="disable_sliding_window=True"):
            policy.start(**ON)
        options, prompt = ON | {"disable_sliding_window": True, "max_model_len": 20}, [*range(17)]
    with policy.start(**options) as llm:
        for _ in range(2):
            (output,) = generate(llm, prompt, SamplingParams(max_tokens=3))
            ours = output.outputs[0].routed_experts
            theirs = picked(
                policy.folder, output.prompt_token_ids + output.outputs[0].token_ids[:-1]
            )
            np.testing.assert_array_equal(np.sort(ours), np.sort(theirs))  # shares may be equal


@slow
def test_in_compiled_programs(mixture):
    sizes = {"max_model_len": 16, "max_num_batched_tokens": 4, "max_num_seqs": 1}
    with mixture.start(**ON | sizes | {"device": "static"}) as llm:
        assert_as_transformers(mixture, generate(llm, [*range(7)], SamplingParams(max_tokens=3)))


def test_they_go_to_the_host_and_back(mixture):
    with mixture.start(**ON, num_gpu_blocks_override=4, kv_offloading_size=0.01) as llm:
        for prompt in (*PROMPTS, *PROMPTS):
            assert_as_transformers(mixture, generate(llm, prompt, SamplingParams(max_tokens=3)))
        assert llm.llm_engine._core.stats().num_restored_tokens


@pytest.mark.parametrize("name", ["qwen3_moe", pytest.param("qwen3_5_moe", marks=slow)])
def test_with_drafts_and_new_weights(tmp_path, name):
    mixture = Policy(save_tiny(tmp_path / "old", name))
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    prompt = {"prompt_token_ids": [7, 8, 9] * 9}
    params = SamplingParams(max_tokens=60, allowed_token_ids=[7, 8, 9], seed=0)
    with mixture.start(**ON, speculative_config=drafts) as llm:
        assert_as_transformers(mixture, generate(llm, prompt, params))
        llm.update_weights((new := mixture.trained(tmp_path / "new")).folder)
        assert_as_transformers(new, generate(llm, prompt, params))


def test_a_stream_with_a_stop_string_and_a_later_start(mixture, tmp_path):
    sentencepiece_tokenizer().wrapped.save_pretrained(tmp_path)
    with mixture.start(**ON, tokenizer=str(tmp_path), skip_tokenizer_init=False) as llm:
        params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
        text = generate(llm, PROMPTS[0], params)[0].outputs[0].text
        params.stop, params.output_kind = text[len(text) // 2], RequestOutputKind.CUMULATIVE
        for params.routed_experts_prompt_start in (30, 37):
            llm.llm_engine.add_request("a", PROMPTS[0], params)
            outputs = []
            while llm.llm_engine.has_unfinished_requests():
                outputs += llm.llm_engine.step()
            assert all(each.outputs[0].routed_experts is None for each in outputs[:-1])
            assert outputs[-1].outputs[0].stop_reason == params.stop
            assert_as_transformers(mixture, outputs[-1:], params.routed_experts_prompt_start)
        with pytest.raises(ValueError, match="at most the prompt's 37 tokens"):
            generate(llm, PROMPTS[0], SamplingParams(routed_experts_prompt_start=38))


def test_off_by_default_and_what_is_refused(mixture, old):
    with mixture.start(device="cpu") as llm:
        assert generate(llm, PROMPTS[0])[0].outputs[0].routed_experts is None
        assert llm.collective_rpc(lambda worker: list(worker._model.graph.outputs)) == [["logits"]]
    with pytest.raises(ValueError, match="has no router"):
        old.start(**ON)
    with pytest.raises(ValueError, match="use tensor_parallel_size"):
        EngineArgs(**ON, pipeline_parallel_size=2)


@slow
def test_over_http(mixture):
    flags = ["--skip-tokenizer-init", "--dtype=float32", "--enable-return-routed-experts"]
    with serve(mixture.folder, *flags, "--max-model-len=128", "--max-request-bytes=4M") as server:
        ids, params = PROMPTS[0]["prompt_token_ids"], {"n": 2, "max_tokens": 4}
        body = {"token_ids": ids, "sampling_params": params | {"routed_experts_prompt_start": 5}}
        chunks = server.post("/v1/completions", {"prompt": ids, "temperature": 0, "stream": True})
        parts = [chunk["choices"][0] for chunk in chunks.events()]
        streamed = parts[-1] | {"token_ids": [x for part in parts for x in part["token_ids"]]}
        choices = server.post("/inference/v1/generate", body).json()["choices"]
        for choice, start in zip([streamed, *choices], (0, 5, 5), strict=True):
            ours = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
            theirs = picked(mixture.folder, ids + choice["token_ids"][:-1])
            np.testing.assert_array_equal(ours, theirs[start:])
        many = {"prompt": ids, "n": 1000, "max_tokens": 90, "stream": True}
        assert "the routed experts of 1000 times" in server.post("/v1/completions", many).text


@slow
@pytest.mark.parametrize("stand_in", ["interpreted", "replayed"])
def test_on_the_gpus_path(request, mixture, stand_in):
    sizes = {"max_model_len": 16, "max_num_batched_tokens": 4, "max_num_seqs": 1, "max_logprobs": 4}
    options = ON | sizes | {"dtype": "float16", "logprobs_mode": "processed_logprobs"}
    with mixture.start(**options | {"device": request.getfixturevalue(stand_in)}) as llm:
        for logprobs in (None, 0):
            params = SamplingParams(temperature=0, max_tokens=2, logprobs=logprobs)
            assert_as_transformers(mixture, generate(llm, [5, 9, 11], params))


@pytest.mark.gpu
def test_under_a_gpus_graphs(mixture):
    with mixture.start(**ON | ON_A_GPU | {"dtype": "float32"}) as llm:
        assert_as_transformers(mixture, generate(llm))
