"""Prints the CPU backend's answers on a tiny model: dense and quantised, greedy and sampled."""

import json
import sys

from ferrule import LLM, SamplingParams
from ferrule_cpu import host

SMALL = {"max_model_len": 32, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 8}

prompts = [{"prompt_token_ids": list(range(length))} for length in (3, 20)]
params = [
    SamplingParams(temperature=0, max_tokens=4, logprobs=0),
    SamplingParams(top_p=0.9, seed=0, max_tokens=4, logprobs=0),
]
samples = []
for options in ({"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantization": "q4_0"}):
    with LLM(sys.argv[1], device="cpu", skip_tokenizer_init=True, **SMALL, **options) as llm:
        samples += [output.outputs[0] for output in llm.generate(prompts, params, use_tqdm=False)]
answers = {
    "isa": host.instruction_set(),
    "token_ids": [list(sample.token_ids) for sample in samples],
    "logprobs": [sample.cumulative_logprob for sample in samples],
}
print(json.dumps(answers))
