"""The cases to time. Some are drawn afresh, so that no kernel can have been tuned to them."""

import math
import random
from dataclasses import dataclass, replace

from benchmarks.made_up import SCHEMA
from ferrule.cli.bench.shapes import ALL_SHAPES
from ferrule.cli.bench.workloads import OFFLINE_WORKLOADS, WORKLOADS, Workload

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SAMPLING = {
    "penalties": {"presence_penalty": 0.5, "frequency_penalty": 0.2, "repetition_penalty": 1.1},
    "top-k": {"top_k": 40},
    "logprobs": {"logprobs": 5},
    "prompt logprobs": {"prompt_logprobs": 1},
    "grammar": {"structured_outputs": {"json": SCHEMA}},
}
"""The features that are a request's settings, in vLLM's names."""
NUM_DRAWN = 3


@dataclass(frozen=True)
class Setup:
    """What one start of an engine serves."""

    model: str
    """A shape, a GGUF file, or `VISION_MODEL`."""
    is_served: bool = False
    has_adapters: bool = False


@dataclass(frozen=True)
class Cell:
    setup: Setup
    workload: Workload
    feature: str = ""
    load: float = math.inf
    """Requests reach a server at this share of the rate that the hardware's limit allows."""

    @property
    def name(self):
        arrivals = f"served at {self.load:.0%}" if math.isfinite(self.load) else "served"
        model = self.setup.model.rpartition("/")[2].removesuffix(".gguf")
        words = model, self.workload.name, self.feature, arrivals * self.setup.is_served
        return ", ".join(filter(None, words))

    @property
    def context_len(self):
        """The longest that a sequence can get."""
        workload = self.workload
        sizes = workload.prompt_len, workload.max_tokens
        turn = sum(size if isinstance(size, int) else size[1] for size in sizes)
        return workload.prefix_len + workload.num_turns * turn


def streams(count, prompt_len, max_tokens):
    return Workload(f"{count} x ({prompt_len} + {max_tokens})", count, prompt_len, max_tokens)


def drawn(seed, model, most_streams, longest_prompt, longest_reply):
    """Sizes are even in their logarithm, and the longer a prompt, the fewer of it."""
    draw = random.Random(f"{seed}/{model}")

    def size(least, most):
        return round(math.exp(draw.uniform(math.log(least), math.log(most))))

    for _ in range(NUM_DRAWN):
        prompt_len = size(16, longest_prompt)
        count = size(1, min(most_streams, 8 * longest_prompt // prompt_len))
        yield streams(count, prompt_len, size(16, longest_reply))


def for_gpu(shapes, seed):
    """The first shape also gets adapters. They need the same kernels on every shape."""
    batch, arriving = WORKLOADS["batch32"], replace(WORKLOADS["mixed"], num_prompts=128)
    for shape in shapes:
        offline, served = Setup(shape), Setup(shape, is_served=True)
        usual = "single", "batch32", "mixed", "prefill", "best_of", "sessions", "rollouts"
        workloads = [OFFLINE_WORKLOADS[name] for name in usual]
        workloads += [streams(count, 128, 128) for count in (2, 5, 17, 65, 129, 300, 512)]
        workloads += [streams(8, 16_000, 128), streams(1, 100_000, 128)]
        workloads += drawn(seed, shape, 512, 16_000, 512)
        cells = (Cell(offline, workload) for workload in workloads)
        most = ALL_SHAPES[shape]["max_position_embeddings"]
        yield from (cell for cell in cells if cell.context_len <= most)
        yield from (Cell(offline, batch, feature) for feature in SAMPLING)
        yield from (Cell(served, arriving, load=load) for load in (0.3, math.inf))
    for shape in shapes[:1]:
        for workload in (WORKLOADS["single"], batch):
            yield Cell(Setup(shape, has_adapters=True), workload, "LoRA")
    for count in (1, 16):
        yield Cell(Setup(VISION_MODEL), streams(count, 32, 64), "an image each")


def for_cpu(files, seed):
    """llama.cpp's own benchmark samples nothing, so features are timed through its server."""
    batch, arriving = streams(8, 64, 32), Workload("arriving", 16, (32, 256), (16, 64))
    sessions = Workload("cpu_sessions", 4, (50, 250), 24, prefix_len=600, num_turns=3)
    rollouts = Workload("cpu_rollouts", 16, 1, 48, prefix_len=200)  # with `n`, it counts one sample
    for file in files:
        offline, served = Setup(file), Setup(file, is_served=True)
        workloads = [WORKLOADS[f"cpu_{name}"] for name in ("single", "prefill", "batch32")]
        workloads += [streams(count, 32, 32) for count in (2, 3, 7, 19, 129)]
        workloads += [streams(1, 8000, 32), *drawn(seed, file.rpartition("/")[2], 64, 1000, 64)]
        yield from (Cell(offline, workload) for workload in workloads)
        yield from (Cell(served, batch, each) for each in SAMPLING if each != "prompt logprobs")
        yield from (Cell(served, workload) for workload in (sessions, rollouts))
        yield Cell(served, arriving, load=0.1)
