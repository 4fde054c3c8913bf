"""What speculative decoding gains on editing a source file, on free prose, and in chat.

Each task runs in turn without drafts and with them, and must give the same text both ways on the
CPU. With --acceptance it counts instead how many guesses are right when every step has a whole
draft.

With --verify no guess is meant to be right. It times a step with a whole draft, in plain steps, and
the engine's speed when it is left to choose, against plain speed. Without --speculative-config
those are the default drafts.
Usage: python benchmarks/speculation.py [--tasks NAME ...] [--acceptance | --verify] [engine flags]
"""

import importlib
import inspect
import json
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from ferrule import LLM, EngineArgs, SamplingParams
from ferrule.api.engine_args import DEFAULT_MODEL
from ferrule.api.flags import given_options
from ferrule.api.metrics import Counter
from ferrule.api.speculation import NO_DRAFTS
from ferrule.cli.bench.shapes import ALL_SHAPES, write_shape
from ferrule.cli.flags import Parser, add_engine_flags
from ferrule.cli.table import format_table
from ferrule.cluster import startup
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.request import Request
from ferrule.scheduling.speculation import speculator, thrifty
from ferrule.scheduling.speculation.acceptance import Acceptance
from ferrule.scheduling.speculation.costs import StepCosts
from ferrule.scheduling.speculation.ngram import NgramLookup
from ferrule.worker.protocol import SamplerSettings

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
        mock.patch.multiple(speculator, _RESTS=(0,), _DRAFTER_RESTS=(0,)),
        mock.patch.object(thrifty, "_ALLOWANCE", 1e9),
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


class Pace(NamedTuple):
    step_seconds: float
    tokens_per_second: float
    guesses_per_step: float
    num_accepted: int


def pace(engine: Engine, num_streams: int, args: Namespace) -> Pace:
    """Of greedy streams with random prompts, from when all have begun: the median of some runs."""
    rng, runs = np.random.default_rng(0), []
    for _ in range(args.repeats or 1):
        for index in range(num_streams):
            prompt_ids = rng.integers(engine.info.vocab_size, size=args.context, dtype=np.int32)
            fields = {"settings": SamplerSettings(temperature=0), "max_tokens": args.tokens}
            engine.add(Request(request_id=str(index), prompt_ids=prompt_ids, **fields))
        begun = set()
        while len(begun) < num_streams:
            begun |= {update.request_id for update in engine.step()}
        before, times = engine.stats(), [time.perf_counter()]
        while engine.has_unfinished:
            engine.step()
            times.append(time.perf_counter())
        num_tokens, num_guesses, num_accepted = (
            getattr(engine.stats(), name) - getattr(before, name)
            for name in ("num_generated_tokens", "num_draft_tokens", "num_accepted_tokens")
        )
        steps = np.diff(times)
        guesses = num_guesses / len(steps) / num_streams
        runs.append((np.median(steps), num_tokens / steps.sum(), guesses, num_accepted))
    return Pace(*np.median(runs, axis=0))


@contextmanager
def wrong_copies() -> Iterator[None]:
    """Each lookup does its work, and then claims a long match that leads to a wrong guess."""
    search, copies = thrifty.longest_match, NgramLookup._copies

    def misled_search(token_ids: Any) -> tuple[int, int]:
        search(token_ids)
        return len(token_ids), 64

    def misled_copies(*args: Any) -> Any:
        guesses, sizes = copies(*args)
        return 0 * guesses, 0 * sizes + 64

    with (
        mock.patch.object(thrifty, "longest_match", misled_search),
        mock.patch.object(NgramLookup, "_copies", misled_copies),
        mock.patch.object(startup, "wants_default_drafts", lambda x: not x.speculative_config),
    ):
        yield


def verify(options: dict[str, Any], args: Namespace) -> None:
    """The engines run one after the other, as each may need most of the device."""
    sizes = {"max_num_seqs": max(32, 4 * max(args.streams)), "max_num_batched_tokens": 512}
    options = sizes | options | {"max_model_len": args.context + args.tokens}

    def started(**more: Any) -> Any:
        return closing(startup.start_engine(EngineArgs(**options | more)))

    with started(speculative_config=NO_DRAFTS) as engine:
        plain = [pace(engine, count, args) for count in (1, *args.streams)][1:]
    with wrong_copies(), started() as engine:
        with whole_drafts():
            engine.clear()  # so that it takes those settings
            forced = [pace(engine, count, args) for count in (1, *args.streams)][1:]
        engine.clear()  # which forgets the costs that it has measured
        free = [pace(engine, count, args) for count in args.streams]
    rows = [
        [
            str(count),
            f"{1e3 * base.step_seconds:.2f}",
            f"{drafting.guesses_per_step:.1f}",
            f"{drafting.step_seconds / base.step_seconds:.2f}",
            f"{resting.tokens_per_second / base.tokens_per_second:.3f}",
            f"{resting.num_accepted:.0f}",
        ]
        for count, base, drafting, resting in zip(args.streams, plain, forced, free, strict=True)
    ]
    header = ["Streams", "Plain step, ms", "Guesses", "A step with them", "Left alone", "Accepted"]
    print(format_table(header, rows, str.rjust))


def write_random_head(shape: str, folder: Path) -> dict[str, Any]:
    """An EAGLE-3 head of the published kind: one of the model's layers, and 32,000 tokens."""
    folder.mkdir()
    fields = ALL_SHAPES[shape] | {"num_hidden_layers": 1, "draft_vocab_size": 32_000}
    (folder / "config.json").write_text(json.dumps(fields))
    return {"speculative_config": {"method": "eagle3", "model": str(folder)}}


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["edit", "prose"])
    parser.add_argument("--repeats", type=int, help="by default 3, or one for each chat prompt")
    parser.add_argument("--show", action="store_true", help="print the outputs")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--acceptance", action="store_true", help="count guesses, and time nothing")
    modes.add_argument("--verify", action="store_true", help="time a draft against a plain step")
    add = parser.add_argument_group("for --verify").add_argument
    add("--shape", choices=ALL_SHAPES, help="random weights of this size")
    add("--random-head", action="store_true", help="draft with an EAGLE-3 head for the shape")
    add("--streams", type=int, nargs="+", default=[1, 8])
    add("--context", type=int, default=512, help="each prompt's size")
    add("--tokens", type=int, default=256, help="each reply's size")
    add_engine_flags(parser)
    args = parser.parse_args(sys.argv[1:])
    if args.shape and not args.verify:
        parser.error("--shape needs --verify, as random weights write no text")
    if args.random_head and not args.shape:
        parser.error("--random-head needs --shape")
    with tempfile.TemporaryDirectory() as folder:
        shape = write_shape(args.shape, Path(folder)) if args.shape else {}
        if args.random_head:
            shape |= write_random_head(args.shape, Path(folder, "head"))
        measure = verify if args.verify else acceptance if args.acceptance else compare
        measure(shape | given_options(args, EngineArgs), args)


if __name__ == "__main__":
    main()
