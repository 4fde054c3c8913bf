"""What it costs to send a step to worker processes, with no model behind them.

The steps are a real scheduler's decodes. For each size it prints medians, in microseconds:
encoding, decoding, the engine's whole `execute` (encoding and a write to each rank), and the round
trip to the result. With more ranks than free cores, the last two include other processes' turns.
Usage: python benchmarks/dispatch.py [RANKS ...]
"""

import socket
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np

from ferrule.backend.shapes import Buckets, StepLimits
from ferrule.cli.table import format_table
from ferrule.cluster import worker_group, worker_main
from ferrule.cluster.executor import RankExecutor
from ferrule.cluster.worker_messages import Execute, Order
from ferrule.ipc.channel import Channel, encode
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.request import Request
from ferrule.weights.source import ModelSource
from ferrule.worker.protocol import Step, StepResult, WorkerConfig, WorkerInfo

SIZES = [(1, 1024), (32, 1024), (256, 1024), (256, 4096)]  # sequences, and tokens in each
REPEATS = 1000


class NoModel:
    info = WorkerInfo(
        device="none",
        dtype="float32",
        vocab_size=1000,
        max_model_len=8192,
        max_num_seqs=256,
        max_logprobs=0,
        block_size=16,
        num_blocks=2**17,
        windows=(None,),
        limits=StepLimits(max_num_tokens=2**16, max_num_seqs=256, max_seq_blocks=512),
        buckets=Buckets(eager=True),
        overlap=0,
    )

    def execute(self, step: Step) -> Callable[[], StepResult]:
        self.last_step = step
        return lambda: StepResult(np.zeros(len(step.logit_indices), np.int32), None)

    def num_late_compilations(self) -> int:
        return 0

    def close(self) -> None:
        pass


def decode_step(num_seqs: int, length: int) -> Step:
    engine = Engine(model := NoModel(), prefix_caching=False)
    for index in range(num_seqs):
        prompt_ids = np.ones(length, np.int32)
        engine.add(Request(request_id=str(index), prompt_ids=prompt_ids, max_tokens=64))
    for _ in range(32):
        engine.step()
    assert model.last_step.layout.query_lens.tolist() == [1] * num_seqs
    return model.last_step


def median(action: Callable[[], object], after: Callable[..., object] = id) -> str:
    """`after` gets what `action` gave, and is not timed."""
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        outcome = action()
        times.append(time.perf_counter() - began)
        after(outcome)
    return f"{1e6 * statistics.median(times):.0f}"


def measure(executor: RankExecutor, step: Step) -> list[str]:
    frame = encode(Execute(1, step))
    with closing(Channel[Order](socket.socket(socket.AF_UNIX), Order)) as channel:
        body = frame[8:]
        decoding = median(lambda: channel._decoder.decode(body))
    return [
        f"{len(frame):,}",
        median(lambda: encode(Execute(1, step))),
        decoding,
        median(lambda: executor.execute(step), after=lambda wait: wait()),
        median(lambda: executor.execute(step)()),
    ]


def main() -> None:
    worker_group._MAIN_MODULE = Path(__file__).stem
    steps, rows = {size: decode_step(*size) for size in SIZES}, []
    for num_ranks in map(int, sys.argv[1:] or [1, 2]):
        config, sizes = (
            WorkerConfig(source=ModelSource("none")),
            worker_group.ParallelSizes(tensor_size=num_ranks),
        )
        with closing(
            RankExecutor(worker_group.LocalWorkerGroup(config, sizes), timeout=60)
        ) as executor:
            for size, step in steps.items():
                rows.append([*map(str, (num_ranks, *size)), *measure(executor, step)])
    names = ["Ranks", "Sequences", "Context", "Bytes", "Encode", "Decode", "Send", "Round trip"]
    print(format_table(names, rows, str.rjust))


if __name__ == "__main__":
    if __spec__:  # started with -m, as a worker
        worker_main.load_worker = lambda _: NoModel()
        worker_main.main()
    else:
        main()
