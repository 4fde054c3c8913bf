"""What speculative decoding gains on editing a source file, on free prose, and in chat.

Each task runs in turn without drafts and with them, and must give the same text both ways on the
CPU. With --acceptance it counts instead how many guesses are right when every step has a whole
draft. With --verify it times the making and checking of a draft, in plain steps: by default of four
tokens from n-grams, or else as --speculative-config says.
Usage: python benchmarks/speculation.py [--tasks NAME ...] [--acceptance | --verify] [engine flags]
"""

import importlib
import inspect
import statistics
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from ferrule import LLM, EngineArgs, SamplingParams
from ferrule.api.engine_args import DEFAULT_MODEL, worker_config
from ferrule.api.flags import given_options
from ferrule.api.metrics import Counter
from ferrule.api.speculation import NO_DRAFTS
from ferrule.cli.bench.shapes import SHAPES, write_shape
from ferrule.cli.flags import Parser, add_engine_flags
from ferrule.cli.table import format_table
from ferrule.cluster.loading import load_worker
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.request import Request
from ferrule.scheduling.speculation import speculator
from ferrule.scheduling.speculation.acceptance import Acceptance
from ferrule.scheduling.speculation.costs import StepCosts
from ferrule.scheduling.speculation.drafter import Drafter
from ferrule.scheduling.speculation.ngram import NgramLookup
from ferrule.scheduling.speculation.speculator import Speculation
from ferrule.worker.protocol import Executor, Step, StepResult

NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 4,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 5,
}
METHODS = {"ngram": NGRAM, "suffix": {"method": "suffix"}}
# A module of Python's library, a class in it of 60 to 200 lines, and a name to change.
SOURCES = [
    ("sched", "scheduler", "_queue"),
    ("string", "Formatter", "format_spec"),
    ("netrc", "netrc", "lexer"),
]
# None begins as a chat of examples/train_eagle3.py does.
CHAT_PROMPTS = Path(__file__).with_name("chat_prompts.txt").read_text().splitlines()
OPTIONS = {
    "model": DEFAULT_MODEL,
    "max_model_len": 4096,
    "max_num_seqs": 8,
    "num_gpu_blocks_override": 512,  # the engines share the device
}


class Task(NamedTuple):
    messages: list[dict[str, str]]
    params: SamplingParams


def edit(repeat: int) -> Task:
    """The reply is begun for the model, or a small one would describe the code instead."""
    module, name, old = SOURCES[repeat % len(SOURCES)]
    code = inspect.getsource(getattr(importlib.import_module(module), name))
    asked = f"```python\n{code}```\nWrite this code out again, with `{old}` renamed to `renamed`."
    begun = f"```python\n{code.splitlines()[0]}"
    messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": begun}]
    return Task(messages, SamplingParams(temperature=0, max_tokens=len(code) // 3, stop="```"))


def prose(repeat: int) -> Task:
    asked = "Write a long story about a lighthouse keeper who finds a letter in a bottle."
    params = SamplingParams(temperature=0.8, seed=repeat, max_tokens=200, ignore_eos=True)
    return Task([{"role": "user", "content": asked}], params)


def chat(repeat: int, temperature: float) -> Task:
    asked = CHAT_PROMPTS[repeat % len(CHAT_PROMPTS)]
    params = SamplingParams(temperature=temperature, seed=repeat, max_tokens=128)
    return Task([{"role": "user", "content": asked}], params)


# Each with its usual number of repeats.
TASKS: dict[str, tuple[Callable[[int], Task], int]] = {
    "edit": (edit, len(SOURCES)),
    "prose": (prose, 3),
    "chat": (partial(chat, temperature=0), len(CHAT_PROMPTS)),
    "sampled-chat": (partial(chat, temperature=0.7), len(CHAT_PROMPTS)),
}


def repeats_of(name: str, args: Namespace) -> list[Task]:
    make, count = TASKS[name]
    return [make(repeat) for repeat in range(args.repeats or count)]


COUNTERS = (
    "ferrule:steps",
    "vllm:spec_decode_num_draft_tokens",
    "vllm:spec_decode_num_accepted_tokens",
)
NUM_DRAFTS = "vllm:spec_decode_num_drafts"
NUM_ACCEPTED_BY_PLACE = "vllm:spec_decode_num_accepted_tokens_per_pos"


class Run(NamedTuple):
    token_ids: list[int]
    text: str
    seconds: float
    num_steps: int
    num_drafted: int
    num_accepted: int


def run(llm: LLM, messages: list[dict[str, str]], params: SamplingParams) -> Run:
    """The time includes the prompt's."""

    def counts() -> Any:
        values = {each.name: each.value for each in llm.get_metrics() if isinstance(each, Counter)}
        return np.array([values[name] for name in COUNTERS])

    llm.reset_prefix_cache()
    before, began = counts(), time.perf_counter()
    is_begun = messages[-1]["role"] == "assistant"
    how = {"continue_final_message": is_begun, "add_generation_prompt": not is_begun}
    (output,) = llm.chat(messages, params, use_tqdm=False, **how)
    seconds, (sample,) = time.perf_counter() - began, output.outputs
    return Run(list(sample.token_ids), sample.text, seconds, *(counts() - before).tolist())


def methods(options: dict[str, Any]) -> dict[str, Any]:
    given = options.get("speculative_config")
    return {given["method"]: given} if given else METHODS


def start(options: dict[str, Any], config: dict[str, Any] | None) -> LLM:
    return LLM(**OPTIONS | options | {"speculative_config": config})


def compare(options: dict[str, Any], args: Namespace) -> None:
    configs, rows = {"plain": NO_DRAFTS, "default": None} | methods(options), []
    with ExitStack() as stack:
        llms = [stack.enter_context(start(options, config)) for config in configs.values()]
        for llm in llms:
            run(llm, prose(0).messages, SamplingParams(max_tokens=4))
        for task in args.tasks:
            turns = [[run(llm, *each) for llm in llms] for each in repeats_of(task, args)]
            if args.show:
                print(*(f"--- {task}\n{runs[0].text}" for runs in turns), sep="\n")
            plain, *_ = all_runs = list(zip(*turns, strict=True))
            for method, runs in zip(configs, all_runs, strict=True):
                counts = [sum(getattr(each, name) for each in runs) for name in Run._fields[3:]]
                is_same = [each.token_ids for each in runs] == [each.token_ids for each in plain]
                a_step = sum(len(each.token_ids) for each in runs) / counts[0]
                figures = [f"{each:.2f}" for each in (rate(runs), rate(runs) / rate(plain), a_step)]
                rows.append([task, method, *figures, *map(str, counts), "yes" if is_same else "NO"])
    header = ["Task", "Method", "Tokens/s", "Ratio", "Tokens a step", "Steps", "Drafted"]
    print(format_table([*header, "Accepted", "Same text"], rows, str.rjust))


def rate(runs: Sequence[Run]) -> float:
    return sum(len(each.token_ids) for each in runs) / sum(each.seconds for each in runs)


@contextmanager
def whole_drafts() -> Iterator[None]:
    """Drafts seem free and sure to be accepted, so no clock has a say in their lengths."""
    with (
        mock.patch.object(Acceptance, "chances", lambda _, rows: np.ones(len(rows))),
        mock.patch.object(StepCosts, "relative", lambda _, __, sizes: np.ones(len(sizes))),
        mock.patch.object(speculator, "_RESTS", (0,)),
    ):
        yield


def acceptance(options: dict[str, Any], args: Namespace) -> None:
    """A guess counts only if those before it in its draft were accepted too."""
    rows = []
    for task, (method, config) in product(args.tasks, methods(options).items()):
        with whole_drafts(), start(options, config) as llm:
            for each in repeats_of(task, args):
                run(llm, *each)
            drafts, accepted = (
                [each.value for each in llm.get_metrics() if each.name == name]
                for name in (NUM_DRAFTS, NUM_ACCEPTED_BY_PLACE)
            )
        shares = np.array(accepted) / sum(drafts)
        by_place = " ".join(f"{share:.1%}" for share in shares[:8])
        rows.append([task, method, str(sum(drafts)), f"{1 + shares.sum():.2f}", by_place])
    header = ["Task", "Method", "Drafts", "Tokens a step", "Accepted, by place"]
    print(format_table(header, rows, str.rjust))


class Recorder:
    """Keeps the last step of each number of tokens, with the guesses and replays before it."""

    def __init__(self, worker: Executor) -> None:
        self.info, self.close = worker.info, worker.close
        self.num_late_compilations = worker.num_late_compilations
        self.cycles: dict[int, list[Step]] = {}
        self._worker, self._steps = worker, list[Step]()

    def execute(self, step: Step) -> Callable[[], StepResult]:
        self._steps.append(replace(step, admissions=[], biases=[]))
        if step.graph == "model":
            self.cycles[len(step.token_ids)], self._steps = self._steps, []
        return self._worker.execute(step)


def verify(options: dict[str, Any], args: Namespace) -> None:
    """Each cycle is waited for, so the host's time to launch it counts too."""
    engine_args = EngineArgs(**{"speculative_config": NGRAM} | options)
    assert engine_args.speculative_config
    size = engine_args.speculative_config["num_speculative_tokens"] + 1
    with closing(worker := load_worker(worker_config(engine_args))):
        engine, info = Engine(recorder := Recorder(worker)), worker.info
        proposer = Drafter(recorder) if info.has_drafter else NgramLookup(info, 1, 1)
        engine.speculate(Speculation(proposer, size - 1))
        prompt_ids = np.zeros(args.context, np.int32)
        only_zero = frozenset([0])  # so that every n-gram's guess is right
        engine.add(Request(request_id="", prompt_ids=prompt_ids, allowed_token_ids=only_zero))
        with whole_drafts():
            while engine.has_unfinished:
                engine.step()
        if size not in recorder.cycles:
            sys.exit(f"this backend has no bucket for {size} tokens that each need logits")
        plain = [replace(recorder.cycles[1][-1], next_token_ids=None)]
        cycles = {
            "plain": plain,
            "resting": recorder.cycles[1][-1:],
            "drafting": recorder.cycles[size],
        }
        times: dict[str, list[float]] = {name: [] for name in cycles}
        for _ in range(20 * (args.repeats or 3)):
            for name, steps in cycles.items():
                began = time.perf_counter()
                [worker.execute(step) for step in steps][-1]()
                worker.execute(*plain)()  # which waits for the drafter's last pass too
                times[name].append(time.perf_counter() - began)
    twice, *others = (1e3 * statistics.median(seconds) for seconds in times.values())
    one, resting, drafting = twice / 2, *(each - twice / 2 for each in others)
    print(
        f"{info.device}, {info.dtype}, a context of {args.context}: a plain step takes {one:.2f} "
        f"ms. With no draft a step takes {resting / one:.2f} of those, and with a draft of "
        f"{size - 1} {drafting / one:.2f}"
    )


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["edit", "prose"])
    parser.add_argument("--repeats", type=int, help="by default 3, or one for each chat prompt")
    parser.add_argument("--show", action="store_true", help="print the outputs")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--acceptance", action="store_true", help="count guesses, and time nothing")
    modes.add_argument("--verify", action="store_true", help="time a draft against a plain step")
    parser.add_argument("--shape", choices=SHAPES, help="for --verify: random weights of this size")
    parser.add_argument("--context", type=int, default=512, help="for --verify: the prompt's size")
    add_engine_flags(parser)
    args = parser.parse_args(sys.argv[1:])
    if args.shape and not args.verify:
        parser.error("--shape needs --verify, as random weights write no text")
    with tempfile.TemporaryDirectory() as folder:
        shape = write_shape(args.shape, Path(folder)) if args.shape else {}
        measure = verify if args.verify else acceptance if args.acceptance else compare
        measure(shape | given_options(args, EngineArgs), args)


if __name__ == "__main__":
    main()
