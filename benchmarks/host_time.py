"""What a step of `LLM.generate` costs the host, beside a simulated device with a fixed step time.

    python -m benchmarks.host_time [--tokenizer FOLDER] [--streams 32 512] [--step-ms 4]

The device draws any token that a row's mask allows, as random weights would. The times are of the
processor, in ms a step, and leave out the simulation's own. The speed is a share of the device's.
"""

import argparse
import gc
import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
from tokenizers import Tokenizer

from benchmarks.fake_engine import FakeDevice
from benchmarks.made_up import SCHEMA, write_tokenizer
from ferrule import LLM, SamplingParams
from ferrule.backend import SamplingStages, StepLimits
from ferrule.cli.table import format_table
from ferrule.worker.protocol import LogprobArrays, StepResult
from ferrule.worker.sampling_rows import SamplingRows

PROMPT_LEN, MAX_TOKENS, MAX_LOGPROBS, MADE_UP_SIZE = 128, 256, 20, 248_320
CASES = {
    "plain": {},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.1},
    "top_k": {"top_k": 50},
    "stop": {"stop": ["\n\nUser:"]},
    "logprobs": {"logprobs": 5},
    "prompt_logprobs": {"prompt_logprobs": 5},
    "schema": {"structured_outputs": {"json": SCHEMA}},
}


class Device:
    """A worker, and its sampler, of which only the host's side is real."""

    def __init__(self, vocab_size, num_streams, step_seconds):
        limits = StepLimits(max_num_tokens=16_384, max_num_seqs=num_streams, max_seq_blocks=64)
        self.info = replace(
            FakeDevice.info,
            vocab_size=vocab_size,
            max_model_len=1024,
            max_num_seqs=num_streams,
            max_logprobs=MAX_LOGPROBS,
            limits=limits,
            defers_sampling=True,
        )
        self.setup = SimpleNamespace(limits=limits, vocab_size=vocab_size)
        self.num_steps, self.own_seconds = 0, 0.0
        self._step_seconds, self._free_at = step_seconds, 0.0
        self._rows, self._random = SamplingRows(self), np.random.default_rng(0)
        self._masks = np.zeros((num_streams, -(-vocab_size // 8)), np.uint8)
        self._top_ids = self._random.integers(1000, 20_000, (4096, MAX_LOGPROBS), np.int32)

    def set_masks(self, rows, masks):
        self._masks[rows] = masks

    def set_history(self, row, prompt_ids, output_ids):
        pass

    def execute(self, step):
        return self.defer(step)(step.biases)

    def defer(self, step):
        self.num_steps += 1
        self._free_at = max(self._free_at, self.now()) + self._step_seconds
        for admission in step.admissions:
            self._rows.admit(admission)
        return lambda biases: self._sample(step, biases)

    def num_late_compilations(self):
        return 0

    def close(self):
        pass

    def now(self):
        """A clock that stands still while the simulation works."""
        return time.perf_counter() - self.own_seconds

    def _sample(self, step, biases):
        self._rows.set_biases(biases)
        _, stages = self._rows.gather(step)
        began = time.thread_time()
        result = self._draw(step, stages)
        self.own_seconds += time.thread_time() - began
        done_at = self._free_at = max(self._free_at, self.now())

        def wait():
            time.sleep(max(done_at - self.now(), 0))
            return result

        return wait

    def _draw(self, step, stages):
        count, random = len(step.logit_indices), self._random
        top_ids = self._top_ids[random.integers(len(self._top_ids), size=count)]
        token_ids = top_ids[:, 0].copy()
        for index, row in enumerate(step.sample_rows if SamplingStages.BIAS in stages else ()):
            byte = random.choice(np.flatnonzero(self._masks[row] > 0))
            bits = np.unpackbits(self._masks[row, byte], bitorder="little")
            token_ids[index] = 8 * byte + random.choice(np.flatnonzero(bits))
        if SamplingStages.LOGPROBS not in stages:
            return StepResult(token_ids, None)
        top = -random.random(top_ids.shape, np.float32)
        return StepResult(token_ids, LogprobArrays(top[:, 0], np.ones(count, int), top_ids, top))


def measure(llm, device, settings):
    """After a run that starts llguidance, and fills the caches of tokens' texts."""
    params = SamplingParams(max_tokens=MAX_TOKENS, **settings)
    shape = device.info.max_num_seqs, PROMPT_LEN
    prompt_ids = np.random.default_rng(0).integers(1000, 20_000, shape).tolist()
    prompts = [{"prompt_token_ids": each} for each in prompt_ids]

    def run():
        llm.reset_prefix_cache()
        llm.generate(prompts, params, use_tqdm=False)

    def clocks():
        ours, now = time.process_time() - device.own_seconds, device.now()
        others = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
        return np.array([device.num_steps, ours, others, now])

    run()
    gc.collect()
    before = clocks()
    run()
    num_steps, *seconds = clocks() - before
    return [1000 * each / num_steps for each in seconds]


def table_rows(args, folder, num_streams):
    tokenizer = args.tokenizer or folder
    vocab_size = Tokenizer.from_file(f"{tokenizer}/tokenizer.json").get_vocab_size()
    device = Device(vocab_size, num_streams, args.step_ms / 1000)
    with (
        mock.patch("ferrule.cluster.startup.load_worker", return_value=device),
        LLM(folder, tokenizer=tokenizer, load_format="dummy") as llm,
    ):
        for name in args.cases:
            *spent, step_ms = measure(llm, device, CASES[name])
            yield [name, str(num_streams), *(f"{x:.2f}" for x in (*spent, args.step_ms / step_ms))]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokenizer", help="by default a made-up one, whose masks cost less")
    parser.add_argument("--streams", type=int, nargs="+", default=[32, 512])
    parser.add_argument("--step-ms", type=float, default=4)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({"model_type": "llama"}))
        if not args.tokenizer:
            write_tokenizer(Path(folder), MADE_UP_SIZE)
        rows = [row for count in args.streams for row in table_rows(args, folder, count)]
    print(format_table(["Case", "Streams", "Engine", "llguidance", "Speed"], rows, str.rjust))


if __name__ == "__main__":
    main()
