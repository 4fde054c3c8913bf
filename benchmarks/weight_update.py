"""The time to replace all of a model's weights, from tensors on the engine's own device."""

import argparse
import time
from statistics import median

import torch

from ferrule import LLM, SamplingParams
from ferrule.api.engine_args import DEFAULT_MODEL
from ferrule.cli.table import format_table
from ferrule.weights.checkpoint import map_files
from ferrule.weights.source import ModelSource


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    with LLM(args.model, device=args.device, gpu_memory_utilization=0.5, max_model_len=1024) as llm:
        (device,) = llm.collective_rpc(lambda worker: worker.device)
        stored = map_files(ModelSource(args.model).weight_files("auto"))
        tensors = {name: stored.pop(name).to(device, copy=True) for name in list(stored)}
        torch.get_device_module(device).synchronize()
        times = []
        for _ in range(1 + args.repeats):
            llm.generate("Once upon a time", SamplingParams(max_tokens=4), use_tqdm=False)
            wall, processor = time.perf_counter(), time.process_time()
            llm.update_weights(tensors)
            times.append((time.perf_counter() - wall, time.process_time() - processor))
    rows = {"first": times[0], "later": map(median, zip(*times[1:], strict=True))}
    cells = [[name, *(f"{each:.3f}" for each in row)] for name, row in rows.items()]
    print(format_table(["update", "seconds", "processor seconds"], cells))


if __name__ == "__main__":
    main()
