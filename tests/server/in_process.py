"""The whole server in this process, where a test can weigh it, on a device that does no work."""

import socket
import threading
from contextlib import contextmanager, suppress
from unittest.mock import patch

import numpy as np

from ferrule import AsyncEngineArgs, AsyncLLMEngine
from ferrule.backend import Buckets, StepLimits
from ferrule.cluster.engine_messages import Command, Event
from ferrule.cluster.engine_service import serve
from ferrule.ipc.channel import Channel
from ferrule.scheduling.engine import Engine
from ferrule.worker.protocol import LogprobArrays, StepResult, WorkerInfo
from tests.support.hub import SMOL, model_folder

CONTEXT = 2**18
FIRST_PLAIN_ID = 17  # "!", after the special tokens
TEMPLATE = (
    "{{ tools | tojson(indent=4) }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content }}{{ m.tool_calls | default('') | tojson }}<|im_end|>\n{% endfor %}"
)


class Device:
    """It draws the first plain token that is allowed. While `runs` is clear, steps wait."""

    info = WorkerInfo(
        device="fake",
        dtype="float32",
        vocab_size=49_152,
        max_model_len=CONTEXT,
        max_num_seqs=8,
        max_logprobs=20,
        block_size=16,
        num_blocks=CONTEXT // 8,
        windows=(None,),
        limits=StepLimits(max_num_tokens=8192, max_num_seqs=8, max_seq_blocks=CONTEXT // 16),
        buckets=Buckets(eager=True),
        overlap=0,
    )

    def __init__(self):
        self.runs = threading.Event()
        self.runs.set()
        self.after_step = lambda: None
        self._draws = np.zeros(self.info.max_num_seqs, np.int32)

    def execute(self, step):
        self.runs.wait()
        self._draws[[admission.row for admission in step.admissions]] = FIRST_PLAIN_ID
        for row, mask, *_ in step.biases:
            is_allowed = np.unpackbits(mask, bitorder="little")[FIRST_PLAIN_ID:]
            self._draws[row] = FIRST_PLAIN_ID + is_allowed.argmax() if is_allowed.any() else 2
        token_ids = np.concatenate((self._draws[step.sample_rows], step.targets))
        top_ids = np.tile(np.arange(300, 320, dtype=np.int32), (len(token_ids), 1))
        logprobs = -top_ids.astype(np.float32)
        arrays = LogprobArrays(logprobs[:, 0], token_ids, top_ids, logprobs)
        self.after_step()
        return lambda: StepResult(token_ids, arrays)

    def num_late_compilations(self):
        return 0

    def close(self):
        pass


class EngineThread:
    """In the place of an `EngineProcess`, with the same messages over the same socket."""

    has_ended = False

    def __init__(self, device):
        ours, theirs = socket.socketpair()
        self.channel, self._engine = Channel(ours, Event), Engine(device)
        self._thread = threading.Thread(target=self._serve, args=[Channel(theirs, Command)])
        self._thread.start()

    def wait_until_ready(self):
        return self._engine.info

    def describe_end(self):
        return "the engine's thread ended"

    def stop(self):
        self.channel.hang_up()
        self._thread.join()

    def _serve(self, channel):
        try:
            with suppress(EOFError):
                serve(self._engine, channel)
        finally:
            self._engine.close()
            channel.close()


@contextmanager
def engine_in_process():
    device = Device()
    with patch("ferrule.api.async_llm.EngineProcess", lambda _: EngineThread(device)):
        engine = AsyncLLMEngine(AsyncEngineArgs(model_folder(SMOL), chat_template=TEMPLATE))
    with engine:
        try:
            yield engine, device
        finally:
            device.runs.set()
