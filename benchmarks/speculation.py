"""What speculative decoding gains on a copy-and-edit task, and loses on free prose.

Each task runs in turn without drafts and with them, and must give the same text both ways on the
CPU. With --verify it times instead a step that checks five tokens against a step of one.
Usage: python benchmarks/speculation.py [--model NAME] [--verify [--shape NAME]] [engine flags]
"""

import statistics
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ferrule import LLM, EngineArgs, SamplingParams
from ferrule.api.engine_args import DEFAULT_MODEL, worker_config
from ferrule.api.flags import given_options
from ferrule.api.metrics import Counter
from ferrule.cli.bench.shapes import SHAPES, write_shape
from ferrule.cli.flags import Parser, add_engine_flags
from ferrule.cli.table import format_table
from ferrule.cluster.loading import load_worker
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.request import Request
from ferrule.scheduling.speculation.ngram import NgramLookup
from ferrule.scheduling.speculation.speculator import Speculation
from ferrule.worker.protocol import Executor, Step, StepResult

NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 4,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 5,
}
CODE = """\
def summarize_orders(orders, tax_rate):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        price = order["quantity"] * order["unit_price"]
        if order["quantity"] >= 10:
            price = price * 0.9
        customer = order["customer"].strip().lower()
        totals[customer] = totals.get(customer, 0) + price
    report = []
    for customer, total in sorted(totals.items()):
        tax = round(total * tax_rate, 2)
        report.append({"customer": customer, "net": total, "tax": tax})
    return report
"""
TASKS = {
    "copy and edit": (
        f"Add type hints to this function:\n\n```python\n{CODE}```",
        SamplingParams(temperature=0, max_tokens=200),
    ),
    "free prose": (
        "Write a long story about a lighthouse keeper who finds a letter in a bottle.",
        SamplingParams(temperature=0.8, seed=0, max_tokens=200, ignore_eos=True),
    ),
}
COUNTERS = (
    "ferrule:steps",
    "vllm:spec_decode_num_draft_tokens",
    "vllm:spec_decode_num_accepted_tokens",
)


class Run(NamedTuple):
    token_ids: list[int]
    text: str
    seconds: float
    num_steps: int
    num_drafted: int
    num_accepted: int


def run(llm: LLM, prompt: str, params: SamplingParams) -> Run:
    """The time includes the prompt's."""

    def counts() -> Any:
        values = {each.name: each.value for each in llm.get_metrics() if isinstance(each, Counter)}
        return np.array([values[name] for name in COUNTERS])

    llm.reset_prefix_cache()
    before, began = counts(), time.perf_counter()
    (output,) = llm.chat([{"role": "user", "content": prompt}], params, use_tqdm=False)
    seconds, (sample,) = time.perf_counter() - began, output.outputs
    return Run(list(sample.token_ids), sample.text, seconds, *(counts() - before).tolist())


def compare(options: dict[str, Any], args: Namespace) -> None:
    config = options.pop("speculative_config", NGRAM)
    options = {"model": DEFAULT_MODEL, "max_model_len": 2048, "max_num_seqs": 8} | options
    options.setdefault("num_gpu_blocks_override", 256)  # two engines share the device
    rows = []
    with LLM(**options) as plain, LLM(**options, speculative_config=config) as drafting:
        for llm in (plain, drafting):
            run(llm, CODE, SamplingParams(max_tokens=4))
        for name, task in TASKS.items():
            pairs = [(run(plain, *task), run(drafting, *task)) for _ in range(args.repeats)]
            off, on = pairs[-1]
            if args.show:
                print(f"--- {name}\n{on.text}\n")
            rates = [
                statistics.median(len(each.token_ids) / each.seconds for each in runs)
                for runs in zip(*pairs, strict=True)
            ]
            is_same = all(first.token_ids == second.token_ids for first, second in pairs)
            rows.append(
                [
                    name,
                    *(f"{rate:.1f}" for rate in rates),
                    f"{rates[1] / rates[0]:.2f}",
                    f"{off.num_steps} to {on.num_steps}",
                    f"{on.num_accepted} of {on.num_drafted}",
                    "yes" if is_same else "NO",
                ]
            )
    header = ["Task", "Plain, tokens/s", "With drafts", "Ratio", "Steps", "Accepted", "Same text"]
    print(format_table(header, rows, str.rjust))


class Recorder:
    """Keeps the last step of each number of tokens."""

    def __init__(self, worker: Executor) -> None:
        self.info, self.close = worker.info, worker.close
        self.num_late_compilations = worker.num_late_compilations
        self.steps: dict[int, Step] = {}
        self._worker = worker

    def execute(self, step: Step) -> Callable[[], StepResult]:
        self.steps[len(step.token_ids)] = replace(step, admissions=[], biases=[])
        return self._worker.execute(step)


def verify(options: dict[str, Any], args: Namespace) -> None:
    """Each step is waited for, so the host's time to launch it counts too."""
    with closing(worker := load_worker(worker_config(EngineArgs(**options)))):
        engine = Engine(recorder := Recorder(worker))
        engine.speculate(Speculation(NgramLookup(worker.info, 1, 1), 4))
        prompt_ids = np.zeros(args.context, np.int32)
        only_zero = frozenset([0])  # so that every guess is right
        engine.add(Request(request_id="", prompt_ids=prompt_ids, allowed_token_ids=only_zero))
        while engine.has_unfinished:
            engine.step()
        if 5 not in recorder.steps:
            sys.exit("this backend has no bucket for five tokens that each need logits")
        times: dict[int, list[float]] = {1: [], 5: []}
        for _ in range(20 * args.repeats):
            for num_tokens, seconds in times.items():
                began = time.perf_counter()
                worker.execute(recorder.steps[num_tokens])()
                seconds.append(time.perf_counter() - began)
    one, five = (1e3 * statistics.median(seconds) for seconds in times.values())
    print(
        f"{worker.info.device}, {worker.info.dtype}, a context of {args.context}: one token "
        f"{one:.2f} ms, five {five:.2f} ms, which is {five / one:.2f} plain steps"
    )


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--show", action="store_true", help="print the outputs")
    parser.add_argument("--verify", action="store_true", help="time five tokens against one")
    parser.add_argument("--shape", choices=SHAPES, help="for --verify: random weights of this size")
    parser.add_argument("--context", type=int, default=512, help="for --verify: the prompt's size")
    add_engine_flags(parser)
    args = parser.parse_args(sys.argv[1:])
    if args.shape and not args.verify:
        parser.error("--shape needs --verify, as random weights write no text")
    with tempfile.TemporaryDirectory() as folder:
        shape = write_shape(args.shape, Path(folder)) if args.shape else {}
        (verify if args.verify else compare)(shape | given_options(args, EngineArgs), args)


if __name__ == "__main__":
    main()
