"""Sending prefixes to host memory and back, on any device."""

import numpy as np

from ferrule import SamplingParams

OPTIONS = {
    "skip_tokenizer_init": True,
    "block_size": 16,
    "num_gpu_blocks_override": 8,
    "max_model_len": 96,
    "kv_offloading_size": 0.03,
}


def check_round_trip(llm, adapters=(None,), num_hit=80):
    """The cache holds one prompt. Each is asked twice in a row, and again after all the others."""
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=3)

    def ask(token_ids, salt, adapter):
        prompt = {"prompt_token_ids": token_ids, "cache_salt": salt}
        (output,) = llm.generate(prompt, params, lora_request=adapter, use_tqdm=False)
        return output.num_cached_tokens, output.outputs[0].logprobs

    prompts = np.random.default_rng(0).integers(3, 200, (3, 83)).tolist()
    cases = [(ids, salt, adapter) for ids in prompts for salt in "ab" for adapter in adapters]
    expected = []
    for case in cases:
        assert ask(*case)[0] == 0
        expected.append(ask(*case))
    assert {num_cached for num_cached, _ in expected} == {num_hit}
    assert [ask(*case) for case in cases] == expected
    counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    assert counts["vllm:external_prefix_cache_hits"] >= 16 * len(cases)
    assert counts["ferrule:late_compilations"] == 0
