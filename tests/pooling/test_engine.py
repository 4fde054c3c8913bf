"""The step loop of pooling models, on a device that gives each text's sum of token ids."""

import random

import numpy as np
import pytest

from ferrule.backend import Buckets, StepLimits
from ferrule.models.pooling.recipe import Recipe
from ferrule.scheduling.pooling import PoolingEngine
from ferrule.worker.protocol import WorkerInfo
from ferrule.worker.texts import Texts, starts_of


class Device:
    def __init__(self, task, overlap):
        limits = StepLimits(max_num_tokens=20, max_num_seqs=5, max_seq_blocks=2)
        self.info = WorkerInfo(
            device="fake",
            dtype="float32",
            vocab_size=99,
            max_model_len=30,
            max_num_seqs=5,
            max_logprobs=0,
            block_size=16,
            num_blocks=1,
            windows=(),
            limits=limits,
            buckets=Buckets(),
            overlap=overlap,
            pooling=Recipe(task=task, width=1),
        )

    def pool(self, texts):
        assert 1 <= len(texts) <= 5
        assert len(texts.token_ids) <= 20 or len(texts) == 1
        return lambda: self.answer(texts)

    def answer(self, texts):
        if self.info.pooling.is_by_token:
            return texts.token_ids[:, None]
        return (np.add.reduceat(texts.token_ids, texts.starts[:-1]) + texts.num_skipped)[:, None]

    def num_late_compilations(self):
        return 0


@pytest.mark.parametrize("overlap", [0, 1])
@pytest.mark.parametrize("task", ["embed", "token_embed"])
def test_every_job_that_is_not_aborted_gets_its_own_rows(task, overlap):
    draw, device = random.Random(0), Device(task, overlap)
    engine, expected, num_finished = PoolingEngine(device), {}, 0
    for serial in range(600):
        if serial < 300 and draw.random() < 0.4:
            starts = starts_of(np.array(draw.choices([1, 1, 3, 9, 20, 30], k=draw.randint(1, 8))))
            ids = np.array(draw.choices(range(99), k=starts[-1]), np.int32)
            engine.add_texts(str(serial), texts := Texts(ids, 0 * ids, starts, starts[1:] % 3))
            expected[str(serial)] = device.answer(texts)
        if expected and draw.random() < 0.1:
            engine.abort(job_id := draw.choice(list(expected)))
            del expected[job_id]
        for job_id, rows in engine.pool():
            assert np.array_equal(rows, expected.pop(job_id))
            num_finished += 1
    stats = engine.stats()
    assert (expected, engine.has_unfinished, stats.num_running, stats.num_waiting) == (
        {},
        False,
        0,
        0,
    )
    assert num_finished > 50
