"""llama.cpp as the peer: `llama-batched-bench` offline, and `llama-server`."""

from contextlib import nullcontext
from pathlib import Path

from benchmarks.cpu.compare import LlamaCpp
from ferrule_cpu import host

from . import served
from .offline import tokens_per_second

_NUM_SLOTS = 16


def offline(build, model):
    peer = LlamaCpp(
        build / "bin/llama-batched-bench", Path(model.options["model"]), host.num_threads()
    )

    def time(cell):
        workload, flags = cell.workload, peer.best_flags(cell.workload)
        rate = tokens_per_second(workload, lambda _: sum(peer.seconds(workload, flags)))
        return {"tokens/s": rate}

    return nullcontext(time)


def server(build, model):
    words = [build / "bin/llama-server", "-m", model.options["model"], "-t", host.num_threads()]
    words += ["-np", _NUM_SLOTS, "-c", _NUM_SLOTS * model.options["max_model_len"], "--offline"]
    return served.server(words, model, _translate)


def _translate(settings):
    """Its own defaults would cut the distribution short."""
    settings = {"top_k": 0, "min_p": 0} | settings
    if constraint := settings.pop("structured_outputs", None):
        settings["json_schema"] = constraint["json"]
    if penalty := settings.pop("repetition_penalty", None):
        settings["repeat_penalty"] = penalty
    return settings
