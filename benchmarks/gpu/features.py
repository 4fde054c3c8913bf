"""What LoRA and structured output cost on `batch32`, against the same engine with neither.

    python -m benchmarks.gpu.features llama-3.1-8b TOKENIZER_FOLDER

Weights are random. The vocabulary decides what a mask costs, so give the shape's own tokenizer.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.made_up import NUM_ADAPTERS, RANK, SCHEMA, write_adapters
from ferrule import LLM, SamplingParams
from ferrule.cli.bench.shapes import SHAPES, write_shape
from ferrule.cli.bench.workloads import WORKLOADS
from ferrule.lora.request import LoRARequest

WORKLOAD = WORKLOADS["batch32"]


def tokens_per_second(llm, adapters=None, **settings):
    """The median of three runs, after one that loads adapters and starts llguidance."""
    sampling = {"temperature": WORKLOAD.temperature, "top_p": WORKLOAD.top_p}
    params, rates = SamplingParams(max_tokens=WORKLOAD.max_tokens, **sampling, **settings), []
    llm.reset_prefix_cache()
    for repeat in range(4):
        jobs = WORKLOAD.jobs(repeat)
        prompts = [{"prompt_token_ids": job.prompt_ids} for job in jobs]
        began = time.perf_counter()
        outputs = llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
        rates.append(WORKLOAD.num_generated(jobs) / (time.perf_counter() - began))
        assert {len(output.outputs[0].token_ids) for output in outputs} == {WORKLOAD.max_tokens}
    return statistics.median(rates[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "shape", choices=[n for n, c in SHAPES.items() if c["model_type"] == "llama"]
    )
    parser.add_argument("tokenizer")
    args = parser.parse_args()

    def report(name, rate):
        print(f"{name:28}{rate:10,.0f} tokens/s{rate / plain:7.0%}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        options = write_shape(args.shape, Path(folder)) | {"tokenizer": args.tokenizer}
        with LLM(**options) as llm:
            report("plain", plain := tokens_per_second(llm, ignore_eos=True))
            report("JSON schema", tokens_per_second(llm, structured_outputs={"json": SCHEMA}))
        paths = write_adapters(Path(folder))
        adapters = [LoRARequest(path.name, n + 1, str(path)) for n, path in enumerate(paths)]
        with LLM(**options, enable_lora=True, max_loras=NUM_ADAPTERS, max_lora_rank=RANK) as llm:
            in_turn = [adapters[index % NUM_ADAPTERS] for index in range(WORKLOAD.num_prompts)]
            rate = tokens_per_second(llm, in_turn, ignore_eos=True)
            report(f"{NUM_ADAPTERS} adapters of rank {RANK}", rate)
            report("enable_lora, no adapter", tokens_per_second(llm, ignore_eos=True))


if __name__ == "__main__":
    main()
