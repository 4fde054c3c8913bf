"""The most tokens a second that an H100 allows a model, worked out from its graph.

    python benchmarks/gpu/limits.py qwen3.5-9b single,batch32

A prompt costs its arithmetic. A decode step costs the longer of reading the weights and
multiplying by them, and then reads each state and context, what is shared only once. All else is
free. Of a mixture of experts, a step reads only those that its tokens pick. It needs no GPU.
"""

import argparse
import json
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from ferrule.api.engine_args import EngineArgs, worker_config
from ferrule.backend import AttentionSpec, ExpertMLPSpec
from ferrule.cli.bench.shapes import ALL_SHAPES, write_shape
from ferrule.cli.bench.workloads import OFFLINE_WORKLOADS
from ferrule.models.config import ModelConfig
from ferrule.worker.costs import StepSize, cost_of, token_bytes
from ferrule.worker.explain import explain
from ferrule.worker.resolve import model_choices

BYTES_PER_SECOND = 3.14e12  # measured reads
FLOPS = 686e12  # measured bf16 matmuls, sustained
MEMORY_BYTES = 80 * 2**30


class Limits:
    def __init__(self, **options):
        """`options` are those of `LLM`. If they name another device, its speeds are measured."""
        config = worker_config(EngineArgs(**{"device": "cuda"} | options))
        model = ModelConfig.load(config.source, config.hf_overrides, model_choices(config))
        (rank,) = explain(config, model, MEMORY_BYTES, 1, None, profiles=config.device != "cuda")
        self._bandwidth, self._flops = BYTES_PER_SECOND, FLOPS
        if rank.limits:
            self._bandwidth = rank.limits.bytes_per_second
            self._flops = max(rank.limits.operations_per_second.values())
        self._attention, alike = rank.attention, {}
        for node in rank.graph.nodes:
            for work in node.work:
                key = repr(work.spec), work.weight_bytes, node.outputs[0].rows
                alike.setdefault(key, []).append((work, node))
        self._works = [(*copies[0], len(copies)) for copies in alike.values()]

    def tokens_per_second(self, workload, experts_read=None):
        """`experts_read` is the mean for a layer in a decode step. By default, picks are even."""
        jobs, shared = workload.jobs(0), workload.prefix_len
        new = np.array([len(job.prompt_ids) for job in jobs]).reshape(workload.num_turns, -1)
        outputs = np.array([job.max_tokens for job in jobs]).reshape(new.shape)
        prompts = (new + outputs).cumsum(0) - outputs
        new[0, 1:] -= shared
        seconds = sum(map(self._prompt, new.ravel().tolist(), prompts.ravel().tolist()))
        for turn in zip(prompts, outputs, strict=True):
            seconds += self._decodes(*turn, workload.n, shared, experts_read)
        return workload.num_counted(jobs) / seconds

    def _cost(self, work, node, *size):
        return cost_of(work, node, StepSize(*size), self._attention)

    def _prompt(self, num_new, length):
        costs = (n * self._cost(*op, 1, num_new, length).num_operations for *op, n in self._works)
        return sum(costs) / self._flops

    def _decodes(self, prompts, outputs, n, shared, experts_read):
        steps = np.arange(1, outputs.max())[:, None]
        is_running = steps < outputs

        @cache
        def layers(num_rows):
            weights = states = operations = 0
            for work, node, count in self._works:
                cost, spec = self._cost(work, node, num_rows, 1, 1), work.spec
                read = cost.weight_bytes
                if experts_read and isinstance(spec, ExpertMLPSpec):
                    read = work.weight_bytes * experts_read / spec.num_experts
                weights += count * read
                states += count * cost.cache_bytes
                operations += count * cost.num_operations
            multiplying = max(weights / self._bandwidth, operations / self._flops)
            return multiplying + states / self._bandwidth

        seconds = sum(map(layers, (n * is_running.sum(1)).tolist()))
        for work, node, count in self._works:
            if len(steps) and isinstance(work.spec, AttentionSpec):
                size = token_bytes(work.spec.cache, self._attention)
                lengths, at = np.unique(prompts + steps, return_inverse=True)
                costs = np.array([self._cost(work, node, 1, 1, each) for each in lengths.tolist()])
                seen, operations = (costs[at, i] * is_running for i in (1, 2))
                own = np.minimum(seen, size * steps)
                prompt = np.minimum(seen - own, size * (prompts - shared))
                read = (n * own + prompt).sum(1) + (seen - own - prompt).max(1)
                times = np.maximum(read / self._bandwidth, n * operations.sum(1) / self._flops)
                seconds += count * times.sum()
        return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shape", choices=ALL_SHAPES)
    parser.add_argument("workloads", help=f"comma-separated, from {', '.join(OFFLINE_WORKLOADS)}")
    parser.add_argument("--options", type=json.loads, default={}, help="LLM arguments, as JSON")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        limits = Limits(**write_shape(args.shape, Path(folder), is_long=True) | args.options)
    for name in args.workloads.split(","):
        print(f"{name:10} {limits.tokens_per_second(OFFLINE_WORKLOADS[name]):10,.0f}")


if __name__ == "__main__":
    main()
