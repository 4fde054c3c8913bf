"""Ranks that run many models in turn, since starting one costs more than a tiny model does.

Each has an engine of its own and the same requests, so all make the same steps.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ferrule.backend import Options, Placement
from ferrule.conformance.driver import complete, new_engine
from ferrule.conformance.scenarios import Traffic
from ferrule.weights.source import ModelSource
from ferrule.worker.protocol import SamplerSettings, WorkerConfig
from ferrule.worker.worker import Worker


class Outcome(NamedTuple):
    logprobs: np.ndarray
    token_ids: list[list[int]]
    num_late_compilations: int


def job(model, *, device="cpu", options=None, **fields):
    sizes = {"max_model_len": 64, "max_num_batched_tokens": 32, "max_num_seqs": 4, "num_blocks": 32}
    return WorkerConfig(
        source=ModelSource(str(model)),
        device=device,
        options=Options(**options or {}),
        max_logprobs=-1,
        show_progress=False,
        **{"dtype": "float32"} | sizes | fields,
    )


def exercise(worker):
    """Whole rows of logprobs, then draws that need no gather, then draws that need every stage."""
    traffic, greedy = Traffic(worker, "ranks"), SamplerSettings(temperature=0)
    scored = traffic.request(44, 8, settings=greedy, prompt_logprobs=worker.info.vocab_size)
    plain = [greedy, SamplerSettings(temperature=2), SamplerSettings(temperature=2, min_p=0.3)]
    busy = SamplerSettings(top_k=40, top_p=0.9, frequency_penalty=0.5)
    waves = [
        [scored],
        [traffic.request(9, 6, settings=settings, logprobs=None) for settings in plain],
        [traffic.request(20, 6, settings=busy, n=2, logit_bias={7: 2.0}, logprobs=None)],
    ]
    done = [each for wave in waves for each in complete(new_engine(worker), wave)]
    outputs = [each.output_ids for each in done]
    return Outcome(np.stack(done[0].rows), outputs, worker.num_late_compilations())


def run_alone(config):
    with closing(Worker(config)) as worker:
        return exercise(worker)


def run_split(configs, *, tensor_size=1, num_stages=1, env=None):
    """For each of a dict of configs, its outcome on every rank."""
    size = tensor_size * num_stages
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "jobs").write_bytes(pickle.dumps((configs, tensor_size, num_stages)))
        settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "FERRULE_CPU_THREADS": "1"}
        ranks = [
            subprocess.Popen(
                [sys.executable, "-m", __name__, folder, str(rank)],
                cwd=Path(__file__).parents[2],
                env=os.environ | settings | (env or {}),
            )
            for rank in range(size)
        ]
        try:
            assert [rank.wait(600) for rank in ranks] == [0] * size
        finally:
            for rank in ranks:
                rank.kill()
        results = [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]
    return {name: [Outcome(*each[name]) for each in results] for name in configs}


def assert_same(outcomes, expected, tolerance=1e-4):
    for outcome in outcomes:
        assert np.abs(outcome.logprobs - expected.logprobs).max() < tolerance
        assert outcome.token_ids == expected.token_ids
        assert outcome.num_late_compilations == 0


class _Informed:
    """In a pipeline only the last stage has results, so it tells the others."""

    def __init__(self, worker):
        self._worker, self.info = worker, worker.info
        self.num_late_compilations = worker.num_late_compilations

    def execute(self, step):
        wait = self._worker.execute(step)

        def result():
            box = [wait()]
            with torch._C._DisableTorchDispatch():
                dist.broadcast_object_list(box, dist.get_world_size() - 1)
            return box[0]

        return result


def _main(folder, rank):
    configs, tensor_size, num_stages = pickle.loads((folder / "jobs").read_bytes())
    stage, tensor_rank = divmod(rank, tensor_size)
    placement = Placement(
        tensor_rank=tensor_rank,
        tensor_size=tensor_size,
        stage=stage,
        num_stages=num_stages,
        device_index=rank,
    )
    outcomes = {}
    for index, (name, config) in enumerate(configs.items()):
        options = replace(config.options, placement=placement)
        config = replace(config, options=options, rendezvous=f"file://{folder}/store-{index}")
        with closing(Worker(config)) as worker:
            outcomes[name] = tuple(exercise(_Informed(worker) if num_stages > 1 else worker))
        dist.destroy_process_group()
    (folder / str(rank)).write_bytes(pickle.dumps(outcomes))


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
