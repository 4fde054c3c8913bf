"""The time to replace all weights from tensors on the engine's device, to sleep, and to wake.

On a GPU: `python benchmarks/weight_update.py --shape llama-3.1-8b`.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch

from ferrule import LLM, SamplingParams
from ferrule.api.engine_args import DEFAULT_MODEL
from ferrule.cli.bench.shapes import SHAPES, write_shape
from ferrule.cli.table import format_table
from ferrule.weights.checkpoint import map_files
from ferrule.weights.source import ModelSource


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--shape", choices=SHAPES, help="random weights of this size")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--gpu-memory-utilization", type=float, default=0.5)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"model": args.model, "max_model_len": 1024}
        options |= write_shape(args.shape, Path(folder)) if args.shape else {}
        options |= {"device": args.device, "gpu_memory_utilization": args.gpu_memory_utilization}
        with LLM(skip_tokenizer_init=True, **options) as llm:
            (device,) = llm.collective_rpc(lambda worker: worker.device)
            make = random_tensors if args.shape else stored_tensors
            times = measure(llm, make(options["model"], device), device, args.repeats)
    cells = [
        [name, *(f"{x:.3f}" for x in (first[0], *map(median, zip(*later, strict=True))))]
        for name, (first, *later) in times.items()
    ]
    print(format_table(["seconds", "first", "later", "processor, later"], cells))


def measure(
    llm: LLM, tensors: dict[str, torch.Tensor], device: torch.device, repeats: int
) -> dict[str, list[tuple[float, float]]]:
    """Each call's time on the clock and on the processor, until the device is idle."""
    times = defaultdict(list)

    def timed(name: str, call: Callable[..., object], *args: object) -> None:
        torch.get_device_module(device).synchronize()
        wall, processor = time.perf_counter(), time.process_time()
        call(*args)
        torch.get_device_module(device).synchronize()
        times[name].append((time.perf_counter() - wall, time.process_time() - processor))

    def answer() -> list[int]:
        params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
        return llm.generate([11, 12, 13], params, use_tqdm=False)[0].outputs[0].token_ids

    answer()
    for _ in range(1 + repeats):
        timed("update", llm.update_weights, tensors)
        expected = answer()
        timed("sleep, level 1", llm.sleep, 1)
        timed("wake from it", llm.wake_up)
        assert answer() == expected
        timed("sleep, level 2", llm.sleep, 2)
        timed("update while asleep", llm.update_weights, tensors)
        timed("wake after that", llm.wake_up)
        assert answer() == expected
    return times


def stored_tensors(model: str, device: torch.device) -> dict[str, torch.Tensor]:
    stored = map_files(ModelSource(model).weight_files("auto"))
    return {name: stored.pop(name).to(device, copy=True) for name in list(stored)}


def random_tensors(folder: str, device: torch.device) -> dict[str, torch.Tensor]:
    """Named and shaped as a trainer has them."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    forms = model.state_dict()
    if model.config.tie_word_embeddings:
        del forms["lm_head.weight"]
    return {
        name: torch.empty_like(form, device=device).normal_(std=0.02)
        for name, form in forms.items()
    }


if __name__ == "__main__":
    main()
