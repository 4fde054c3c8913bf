"""What FP8 costs a real model: perplexity, and agreement on the likeliest token, against 16 bits.

    python benchmarks/gpu/fp8_loss.py HuggingFaceTB/SmolLM2-135M-Instruct [DTYPE]

The text is the first 8,192 tokens of Python's language reference, in pieces of 512.
"""

import sys
from pydoc_data.topics import topics

import numpy as np

from ferrule import LLM, SamplingParams

SETTINGS = {
    "16 bits": {},
    "FP8 weights": {"quantization": "fp8"},
    "FP8 cache": {"kv_cache_dtype": "fp8"},
    "both": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}


def score(model, **options):
    """The logprob of each token of the text, and the token that the model liked best there."""
    with LLM(
        model, max_model_len=528, max_num_seqs=16, num_gpu_blocks_override=600, **options
    ) as llm:
        token_ids = llm.get_tokenizer().encode("\n".join(topics.values())[:60_000])[:8192]
        prompts = [{"prompt_token_ids": token_ids[at : at + 512]} for at in range(0, 8192, 512)]
        outputs = llm.generate(
            prompts, SamplingParams(max_tokens=1, prompt_logprobs=1), use_tqdm=False
        )
    pairs = [
        (entries[token].logprob, min(entries, key=lambda each: (entries[each].rank, each)))
        for output in outputs
        for token, entries in zip(
            output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True
        )
    ]
    return np.array(pairs).T


def describe(name, scores, baseline):
    agreement = (scores[1] == baseline[1]).mean()
    return f"{name:12} perplexity {perplexity(scores):8.2f}   same likeliest token {agreement:.1%}"


def perplexity(scores):
    return np.exp(-scores[0].mean())


def main(model, dtype="auto"):
    baseline = score(model, dtype=dtype)
    for name, options in SETTINGS.items():
        try:
            scores = score(model, dtype=dtype, **options) if options else baseline
        except ValueError as error:  # start-up refuses an FP8 cache that loses too much
            print(f"{name:12} {error}")
        else:
            print(describe(name, scores, baseline))


if __name__ == "__main__":
    main(*sys.argv[1:])
