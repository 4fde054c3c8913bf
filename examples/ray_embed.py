"""Embed a folder of Parquet files on a Ray cluster, with one `LLM` in each of several actors.

    python examples/ray_embed.py texts/ vectors/ --actors 8 --gpus 1

Each row needs a column `text`, and is written out with one more, `embedding`. A text that is too
long is cut, and a null stays null. Rows come in any order. Every node must see both folders.
"""

import argparse
import os

import pyarrow as pa
import ray

from ferrule import LLM


class Embedder:
    """Ray makes one in each actor, and calls it with one batch after another."""

    def __init__(self, model: str, cpus: int) -> None:
        os.environ.setdefault("FERRULE_CPU_THREADS", str(cpus))  # or each takes every core
        self.llm = LLM(model, use_tqdm_on_load=False)

    def __call__(self, batch: pa.Table) -> pa.Table:
        texts, cut = batch["text"].to_pylist(), {"truncate_prompt_tokens": -1}
        present = [text for text in texts if text is not None]
        outputs = iter(self.llm.embed(present, use_tqdm=False, tokenization_kwargs=cut))
        vectors = [None if text is None else next(outputs).outputs.array for text in texts]
        return batch.append_column("embedding", pa.array(vectors, pa.list_(pa.float32())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", help="a folder of Parquet files")
    parser.add_argument("target", help="the folder to write to")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--actors", type=int, default=1, help="copies of the model")
    parser.add_argument("--gpus", type=float, default=0, help="for each copy: 1, or a share of 1")
    parser.add_argument("--cpus", type=int, default=1, help="for each copy")
    parser.add_argument("--batch-size", type=int, default=8192)
    args = parser.parse_args()

    ray.init(address="auto")
    vectors = ray.data.read_parquet(args.source).map_batches(
        Embedder,
        fn_constructor_args=(args.model, args.cpus),
        compute=ray.data.ActorPoolStrategy(size=args.actors),
        batch_format="pyarrow",
        batch_size=args.batch_size,
        num_cpus=args.cpus,
        num_gpus=args.gpus,
    )
    vectors.write_parquet(args.target)


if __name__ == "__main__":
    main()
