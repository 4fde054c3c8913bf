"""Real processes around the engine's simulator, which spares each the import of torch.

The ranks have no collectives, so they stall only when told to. Files in a folder tell them.
"""

import ctypes
import json
import logging
import os
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from ferrule.scheduling.request import Request
from ferrule.worker.phases import Phase, enter, joining
from tests.support.simulator import Simulator, expected_tokens, make_info

SITE = Path(__file__).with_name("site")
MAX_LEN = 512


class SimulatedRank(Simulator):
    def __init__(self, config, folder, overlap):
        place = config.options.placement
        self._folder, self._rank, self._index = Path(folder), place.rank, place.device_index or 0
        self._num_started = 0
        record = vars(place) | {"pid": os.getpid(), "progress": config.show_progress}
        (scratch := self._folder / str(os.getpid())).write_text(json.dumps(record))
        scratch.rename(scratch.with_suffix(".worker"))
        logging.getLogger("ferrule.simulated").info("Loading")
        logging.getLogger("ferrule.simulated").warning("The cache is small")
        self._obey("download")
        with joining():
            self._obey("join")
        self._obey("load")
        enter(Phase.WARMING_UP)
        self._obey("warm")
        stages = place.num_stages
        overlap = overlap if stages == 1 else stages - 1
        sizes = {"num_blocks": 512, "max_model_len": MAX_LEN}
        defers = overlap == stages == 1
        super().__init__(
            make_info(overlap=overlap, num_stages=stages, defers_sampling=defers, **sizes)
        )

    def execute(self, step):
        self._obey("step")
        wait, serial = super().execute(step), self._num_started
        self.steps.clear()
        self._num_started += 1

        def noted_wait():
            with (self._folder / f"ahead-{self._rank}").open("a") as file:
                file.write(str(self._num_started - serial - 1))
            return wait()

        return noted_wait

    def _obey(self, phase):
        assert "torch" not in sys.modules
        if (self._folder / f"fork-{phase}-{self._index}").exists() and not os.fork():
            while (self._folder / f"fork-{phase}-{self._index}").exists():
                time.sleep(0.05)
            os._exit(0)
        if (self._folder / f"freeze-{phase}-{self._index}").exists():
            (self._folder / "frozen").touch()
            ctypes.PyDLL(None).sleep(60)  # as a library that loads, it holds the GIL
        while (self._folder / f"hold-{phase}-{self._index}").exists():
            time.sleep(0.01)
        if (path := self._folder / f"wait-{phase}-{self._index}").exists():
            path.read_bytes()  # of a named pipe
        if (self._folder / f"fail-{phase}-{self._index}").exists():
            raise MemoryError("the device is full")
        if (self._folder / f"slow-{phase}").exists():
            time.sleep(0.05)


class Simulation:
    """The test's side."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "config.json").write_text('{"model_type": "llama"}')

    def args(self, overlap=1, **options):
        simulated = {"folder": str(self.folder), "overlap": overlap}
        return {
            "model": str(self.folder),
            "skip_tokenizer_init": True,
            "device": "cpu",
            "backend_options": {"simulated": simulated},
        } | options

    def flags(self, **options):
        args = self.args(**options)
        words = [args.pop("model"), "--skip-tokenizer-init"]
        del args["skip_tokenizer_init"]
        for name, value in args.items():
            text = json.dumps(value) if isinstance(value, dict) else value
            words += [f"--{name.replace('_', '-')}", text]
        return words

    def order(self, *names):
        for name in names:
            (self.folder / name).touch()

    def lift(self, name):
        (self.folder / name).unlink()

    def records(self):
        """By device, then by rank."""
        found = [json.loads(path.read_text()) for path in self.folder.glob("*.worker")]
        return sorted(found, key=lambda r: (r["device_index"], r["stage"], r["tensor_rank"]))

    def workers(self):
        return [psutil.Process(record["pid"]) for record in self.records()]

    def forget_workers(self):
        for path in self.folder.glob("*.worker"):
            path.unlink()


def answer(prompt_ids, seed, num_tokens, index=0):
    request = Request(request_id="", prompt_ids=np.array(prompt_ids, np.int32), seed=seed)
    return expected_tokens(request, index, len(prompt_ids) + num_tokens)
