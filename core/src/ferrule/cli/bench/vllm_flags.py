"""The flags of `vllm bench serve`, in terms of our own."""

import argparse
import time
from pathlib import Path

from ferrule.api.flags import add_hidden_flags
from ferrule.api.options import not_needed, refused
from ferrule.text import checks

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000
_BACKENDS = {"vllm": None, "openai": None, "openai-chat": "/v1/chat/completions"}
_SAMPLING = {
    **dict.fromkeys(("top_k", "logprobs"), int),
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), float),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), float),
}
_OTHERS = {
    **not_needed(
        "prompts are token ids, and the server counts the tokens",
        "tokenizer tokenizer_mode trust_remote_code skip_tokenizer_init",
    ),
    **not_needed(
        "every latency is shown, as its mean, p50, p90, p95, p99 and maximum",
        "percentile_metrics metric_percentiles",
    ),
    **not_needed("the bar shows only on a terminal", "disable_tqdm"),
    **refused("a data set", "dataset_path"),
    **refused(
        "more of vLLM's benchmark",
        "goodput header profile ramp_up_strategy lora_modules use_beam_search save_detailed",
        False,
    ),
}
_SWITCHES = "trust_remote_code skip_tokenizer_init profile use_beam_search save_detailed"


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("as in vLLM").add_argument
    add("--host", help=f"in place of --base-url (default: {DEFAULT_HOST})")
    add("--port", type=int, metavar="N", help=f"in place of --base-url (default: {DEFAULT_PORT})")
    add("--backend", choices=_BACKENDS, help="openai-chat is --endpoint /v1/chat/completions")
    add("--served-model-name", metavar="NAME", help="takes the place of --model")
    add("--dataset-name", choices=["random"], help="one run of the workload `random`")
    add("--ignore-eos", action="store_true", help="it is always on")
    add("--save-result", action="store_true", help="as --json, with a name from the time")
    add("--result-dir", type=Path, default=Path(), metavar="FOLDER", help="for --save-result")
    add("--result-filename", metavar="NAME", help="for --save-result")
    for name, kind in _SAMPLING.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar="X", help="sent with each request")
    add_hidden_flags(parser, _OTHERS, switches=_SWITCHES)


def translate(args: argparse.Namespace) -> dict[str, float]:
    """Set our own flags in `args`. The result is the fields to send with each request."""
    for name, check in _OTHERS.items():
        check(name, getattr(args, name, None))
    host, port = args.host or DEFAULT_HOST, DEFAULT_PORT if args.port is None else args.port
    checks.integer("--port", port, 1, 65535)
    args.base_url = args.base_url or f"http://{f'[{host}]' if ':' in host else host}:{port}"
    args.endpoint = args.endpoint or _BACKENDS.get(args.backend) or "/v1/completions"
    args.model = args.served_model_name or args.model
    if args.dataset_name:
        args.workloads, args.repeats = "random", 1 if args.repeats is None else args.repeats
    if args.save_result:
        args.result_dir.mkdir(parents=True, exist_ok=True)
        name = args.result_filename or time.strftime("ferrule-%Y%m%d-%H%M%S.json")
        args.json = args.result_dir / name
    return {name: value for name in _SAMPLING if (value := getattr(args, name)) is not None}
