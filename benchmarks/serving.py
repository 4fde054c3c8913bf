"""What serving costs: `ferrule bench serve` over `ferrule bench`, on one shape and workload.

    python -m benchmarks.serving llama-3.1-8b [--endpoints ROUTE ...] [--out FOLDER] [ENGINE FLAGS]

The server runs first, on loopback, and has ended before the offline engine starts. It gets a
tokenizer of made-up words, so that it pays for text as a real one does; the offline run makes none.
Each protocol is timed in turn, with the same tokens.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from signal import SIGTERM, signal

import psutil

from benchmarks.made_up import write_tokenizer
from benchmarks.processes import StageError, free_port, running, wait_until_healthy
from ferrule.cli.bench.shapes import SHAPES, write_shape

LOG_TAIL_CHARS = 2500
ROUTES = ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"]


def say(message):
    print(f"[{time.time() - psutil.Process().create_time():5.1f} s] {message}", flush=True)


def ferrule(log, *words, stdout=None):
    return running(log, sys.executable, "-m", "ferrule", *words, stdout=stdout)


def bench(args, log, report_path, *words):
    """Prints the command's tables, and gives its JSON report."""
    words += ("--workloads", args.workload, "--json", report_path)
    words += ("--repeats", args.repeats) if args.repeats else ()
    with ferrule(log, "bench", *words, stdout=sys.stdout) as child:
        try:
            status = child.wait(args.timeout)
        except psutil.TimeoutExpired:
            raise StageError(f"the benchmark was not done in {args.timeout:g} s") from None
    if status:
        raise StageError(f"the benchmark ended with status {status}")
    return json.loads(report_path.read_text())


def served(args, engine_flags, log, folder):
    options = write_shape(args.shape, folder)
    write_tokenizer(folder, SHAPES[args.shape]["vocab_size"])
    port = free_port()
    words = ["serve", options.pop("model"), *(f"--{k}={v}" for k, v in options.items())]
    words += ["--served-model-name", args.shape, "--host", "127.0.0.1", "--port", port]
    with ferrule(log, *words, *engine_flags) as server:
        wait_until_healthy(server, port, args.timeout)
        say("the server is ready")
        # A request that hangs fails well before the command does, so the tables are still printed.
        client = ["serve", "--base-url", f"http://127.0.0.1:{port}", "--timeout", args.timeout / 4]
        for route in args.endpoints:
            began, cpu_began = time.monotonic(), sum(server.cpu_times()[:2])
            report = bench(args, log, folder / "served.json", *client, "--endpoint", route)
            with suppress(psutil.Error):
                cpu_seconds, seconds = (
                    sum(server.cpu_times()[:2]) - cpu_began,
                    time.monotonic() - began,
                )
                say(f"{route}: the front end used {cpu_seconds:.1f} s of CPU in {seconds:.1f} s")
            if report["results"][0]["wrong_length"]:
                raise StageError("the server did not do the offline work")
            yield route, report, report["results"][0]["tokens_per_second"]


def offline(args, engine_flags, log, folder):
    report = bench(args, log, folder / "offline.json", "--shape", args.shape, *engine_flags)
    yield "offline", report, report["results"][0]["ferrule"]["tokens_per_second"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    add = parser.add_argument
    add("shape", choices=SHAPES)
    add("--workload", default="mixed")
    add("--endpoints", nargs="+", choices=ROUTES, default=ROUTES, metavar="ROUTE")
    add("--repeats", type=int, help="as for `ferrule bench`")
    add("--offline", type=float, metavar="TOKENS_A_SECOND", help="if known: skips the offline run")
    add("--timeout", type=float, default=120, help="seconds for a start-up, and for a benchmark")
    add("--out", type=Path, help="a folder that keeps serving-SHAPE.log and serving-SHAPE.json")
    args, engine_flags = parser.parse_known_args()
    signal(SIGTERM, lambda *_: sys.exit(128 + SIGTERM))

    reports, rates = {}, {"offline": args.offline} if args.offline else {}
    with tempfile.TemporaryDirectory(prefix="ferrule-serving-") as scratch:
        out = args.out or Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        log_path = out / f"serving-{args.shape}.log"
        with log_path.open("a") as log:
            for stage in (served,) if args.offline else (served, offline):
                name = stage.__name__
                say(f"{args.shape}, {name}")
                try:
                    for part, report, rate in stage(args, engine_flags, log, Path(scratch)):
                        reports[part], rates[part] = report, rate
                except StageError as error:
                    tail = log_path.read_text(errors="replace")[-LOG_TAIL_CHARS:]
                    say(f"FAILED: {error}. The log ends:\n{tail}")
                    return 1
                (out / f"serving-{args.shape}.json").write_text(json.dumps(reports, indent=2))
    for route in args.endpoints:
        say(
            f"{args.shape}, {args.workload}, {route}: {rates[route]:,.0f} tokens a second served, "
            f"{rates['offline']:,.0f} offline: {rates[route] / rates['offline']:.1%}"
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
