"""The engine's process for benchmarks: the real scheduler, and a device that only takes time."""

import os
import sys
import time
from collections.abc import Callable

import numpy as np

from ferrule.backend import Buckets, StepLimits
from ferrule.cluster import engine_main
from ferrule.scheduling.engine import Engine
from ferrule.worker.protocol import Step, StepResult, WorkerInfo


class FakeDevice:
    info = WorkerInfo(
        device="fake",
        dtype="float32",
        vocab_size=49_152,
        max_model_len=2**17,
        max_num_seqs=256,
        max_logprobs=0,
        block_size=16,
        num_blocks=65_536,
        windows=(None,),
        limits=StepLimits(max_num_tokens=16_384, max_num_seqs=256, max_seq_blocks=2**13),
        buckets=Buckets(eager=True),
        overlap=1,
    )

    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self._free_at = 0.0
        self._random = np.random.default_rng(0)

    def execute(self, step: Step) -> Callable[[], StepResult]:
        done_at = self._free_at = max(self._free_at, time.monotonic()) + self._step_seconds
        token_ids = self._random.integers(self.info.vocab_size, size=256, dtype=np.int32)

        def wait() -> StepResult:
            time.sleep(max(done_at - time.monotonic(), 0))
            return StepResult(token_ids, None)

        return wait

    def num_late_compilations(self) -> int:
        return 0

    def close(self) -> None:
        pass


if __name__ == "__main__":
    sys.exit(engine_main.main(lambda _: Engine(FakeDevice(float(os.environ["STEP_MS"]) / 1000))))
