"""What a setup's engines load, and what the hardware allows them."""

from functools import cached_property
from pathlib import Path

from platformdirs import user_cache_path

from benchmarks.gpu.limits import Limits
from benchmarks.gpu.vllm_options import vllm_options
from benchmarks.made_up import NUM_ADAPTERS, RANK, write_adapters, write_tokenizer
from ferrule.cli.bench.shapes import ALL_SHAPES, write_shape

from .offline import in_a_process

_LEAST_CONTEXT_LEN = 2048


class Model:
    """A shape is written to a folder, with a tokenizer of made-up words.

    Attributes:
        options: Those of `LLM`, for either engine.
        own_options: By engine, those that only it needs.
        adapters: Their folders.
    """

    def __init__(self, setup, cells, device):
        self._cells, self._device, self.adapters = cells, device, []
        self.own_options = {}
        context_len = max(_LEAST_CONTEXT_LEN, *(cell.context_len for cell in cells))
        self.options = {"model": setup.model, "max_model_len": context_len}
        if config := ALL_SHAPES.get(setup.model):
            folder = user_cache_path("ferrule") / "matrix" / setup.model  # vLLM's caches go by it
            folder.mkdir(parents=True, exist_ok=True)
            self.options = write_shape(setup.model, folder) | {"max_model_len": context_len}
            write_tokenizer(folder, config["vocab_size"])
            self.own_options["vllm"] = vllm_options(setup.model, folder)
        elif not Path(setup.model).exists():
            self.options["load_format"] = "dummy"
        if setup.has_adapters:
            self.adapters = write_adapters(Path(self.options["model"]))
            self.options |= {"enable_lora": True, "max_loras": NUM_ADAPTERS, "max_lora_rank": RANK}

    def options_for(self, engine):
        return self.options | self.own_options.get(engine, {})

    @cached_property
    def limits(self):
        """Tokens a second, by the cell's name. Features are taken to be free."""
        with in_a_process() as call:  # where a device is measured, it is left as it was
            return call(_limits, self.options | {"device": self._device}, self._cells)

    def request_rate(self, cell):
        jobs = cell.workload.jobs(0)
        return cell.load * self.limits[cell.name] * len(jobs) / cell.workload.num_counted(jobs)


def _limits(options, cells):
    limits = Limits(**options)
    return {cell.name: limits.tokens_per_second(cell.workload) for cell in cells}
