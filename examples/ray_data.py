"""Answer a folder of Parquet files on a Ray cluster, with one `LLM` in each of several actors.

    python examples/ray_data.py prompts/ answers/ --actors 8 --gpus 1

Each row needs a column `prompt`. It is written out with two more, `text` and `finish_reason`, or
with `error` if the prompt was refused. Rows come in any order. Every node must see both folders.
"""

import argparse
import os
from typing import Any

import pyarrow as pa
import ray

from ferrule import LLM, SamplingParams


class Answerer:
    """Ray makes one in each actor, and calls it with one batch after another."""

    def __init__(self, engine_args: dict[str, Any], params: dict[str, Any], cpus: int) -> None:
        os.environ.setdefault("FERRULE_CPU_THREADS", str(cpus))  # or each takes every core
        self.llm = LLM(**engine_args, use_tqdm_on_load=False)
        self.params = SamplingParams(**params)

    def __call__(self, batch: pa.Table) -> pa.Table:
        rows = self.answer(batch["prompt"].to_pylist())
        for name in ("text", "finish_reason", "error"):
            batch = batch.append_column(name, pa.array([r.get(name) for r in rows], pa.string()))
        return batch

    def answer(self, prompts: list[str]) -> list[dict[str, str | None]]:
        """`generate` refuses a whole batch before it runs any, so halving finds the bad rows."""
        try:
            outputs = self.llm.generate(prompts, self.params, use_tqdm=False)
        except ValueError as error:
            if len(prompts) == 1:
                return [{"error": str(error)}]
            half = len(prompts) // 2
            return self.answer(prompts[:half]) + self.answer(prompts[half:])
        samples = (output.outputs[0] for output in outputs)
        return [{"text": each.text, "finish_reason": each.finish_reason} for each in samples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", help="a folder of Parquet files")
    parser.add_argument("target", help="the folder to write to")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--actors", type=int, default=1, help="copies of the model")
    parser.add_argument("--gpus", type=int, default=0, help="for each copy, which spans them")
    parser.add_argument("--cpus", type=int, default=1, help="for each copy")
    parser.add_argument(
        "--batch-size", type=int, default=1024, help="several times what runs at once"
    )
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.0)
    args = parser.parse_args()

    engine_args = {"model": args.model, "tensor_parallel_size": max(args.gpus, 1)}
    params = {"max_tokens": args.max_tokens, "temperature": args.temperature}
    ray.init(address="auto")
    answers = ray.data.read_parquet(args.source).map_batches(
        Answerer,
        fn_constructor_args=(engine_args, params, args.cpus),
        compute=ray.data.ActorPoolStrategy(size=args.actors),
        batch_format="pyarrow",
        batch_size=args.batch_size,
        num_cpus=args.cpus,
        num_gpus=args.gpus,
    )
    answers.write_parquet(args.target)


if __name__ == "__main__":
    main()
