"""Loading a family for any rank, and running all its ranks as threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import reduce

import torch

from ferrule.backend import Backend, Options, Placement
from ferrule.models.model import load_model
from ferrule.weights.source import ModelSource
from ferrule.worker.protocol import WorkerConfig
from ferrule.worker.resolve import resolve
from tests.cpu.parts import Contexts
from tests.graph.eager import Seeded


class Portable(Backend):
    device = torch.device("cpu")
    features = Backend.features | {"parallel", "lora"}


def load(family, backend, collectives=None):
    """The model, not lowered yet, and its setup."""
    config = WorkerConfig(source=ModelSource("none"), options=backend.options, dtype="float32")
    setup = resolve(replace(config, max_num_seqs=4), family, "test", backend).setup
    return load_model(family, Seeded(), backend, setup, collectives or object()), setup


class Collectives:
    def __init__(self, rank, offers, barrier):
        self._rank, self._offers, self._barrier = rank, offers, barrier

    def all_gather(self, x):
        self._offers[self._rank] = x
        self._barrier.wait()
        gathered = torch.stack(self._offers)
        self._barrier.wait()
        return gathered

    def all_reduce(self, x):
        return reduce(torch.add, self.all_gather(x))


def run_ranks(family, make_backend, steps, prepare, tensor_size=1, num_stages=1, **options):
    """Each step's logits. `prepare` gets each rank's lowered model, before it runs."""
    handed_over = [[None] * len(steps)] * tensor_size
    offers, barrier = [None] * tensor_size, threading.Barrier(tensor_size, timeout=60)

    @torch.no_grad()
    def run(place):
        with closing(make_backend(Options(placement=place, **options))) as backend:
            model, setup = load(family, backend, Collectives(place.tensor_rank, offers, barrier))
            prepare(model := model.lowered(backend, setup))
            contexts = Contexts(backend.attention(setup), len(steps[0]), model.caches)
            batches = (
                replace(contexts.advance(step), embeddings=rows)
                for step, rows in zip(steps, handed_over[place.tensor_rank], strict=True)
            )
            return [output.clone() for batch in batches for output in model.graph(batch).values()]

    with ThreadPoolExecutor(tensor_size) as pool:
        for stage in range(num_stages):
            place = Placement(tensor_size=tensor_size, stage=stage, num_stages=num_stages)
            places = [replace(place, tensor_rank=rank) for rank in range(tensor_size)]
            handed_over = list(pool.map(run, places))
    return [torch.cat(shares, dim=1) for shares in zip(*handed_over, strict=True)]
