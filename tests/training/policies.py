"""A tiny model before and after some training, and what engines answer with it."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from ferrule import LLM, SamplingParams

SMALL = {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "num_gpu_blocks_override": 32,
    "max_logprobs": -1,
    "gpu_memory_utilization": 0.1,
    "use_tqdm_on_load": False,
}
# The first fills blocks and takes a snapshot, which the cache would offer again after an update.
PROMPTS = [{"prompt_token_ids": ids} for ids in (list(range(5, 50)), [7, 200, 31])]
EVERY_LOGPROB = SamplingParams(temperature=0, max_tokens=3, logprobs=-1, ignore_eos=True)
EXTENSION = f"{__name__}.Extension"


@dataclass(frozen=True)
class Policy:
    folder: Path

    @cached_property
    def tensors(self):
        """As the file names them."""
        return load_file(self.folder / "model.safetensors")

    def parameters(self, kind="AutoModelForCausalLM"):
        """As a trainer has them: under transformers' names of today, with experts stacked."""
        import transformers

        return getattr(transformers, kind).from_pretrained(self.folder).state_dict()

    def trained(self, folder, only=""):
        """Another, in which the tensors whose names hold `only` have moved."""
        generator = torch.Generator().manual_seed(1)
        moved = {
            name: x + (0.05 * torch.randn(x.shape, generator=generator)).to(x.dtype)
            for name, x in self.tensors.items()
            if only in name
        }
        return self.changed(folder, moved)

    def changed(self, folder, tensors):
        shutil.copytree(self.folder, folder)
        save_file(self.tensors | tensors, folder / "model.safetensors", {"format": "pt"})
        return Policy(folder)

    def start(self, **options):
        return LLM(self.folder, **SMALL | options)

    def answers(self, **options):
        """Those of a fresh engine."""
        with self.start(**options) as llm:
            return answers(llm)


def answers(llm, prompts=PROMPTS, params=EVERY_LOGPROB, **options):
    return rows(llm.generate(prompts, params, use_tqdm=False, **options))


def rows(outputs):
    """Every token's logprob at every position, to be compared exactly."""
    return [
        {token_id: each.logprob for token_id, each in row.items()}
        for output in outputs
        for row in output.outputs[0].logprobs
    ]


class Extension:
    """As trainers write them for vLLM."""

    def describe(self, *args, **kwargs):
        return [self.rank, list(args), kwargs]

    def place(self):
        return [self.replica, self.rank]

    def load_in_replica(self, path, replica):
        if self.replica == replica:
            self.load_weights(load_file(path))

    def load_file(self, path, ranks=(0, 1)):
        if self.rank in ranks:
            self.model_runner.model.load_weights(weights=list(load_file(path).items()))

    def join(self, path, size):
        store = torch.distributed.FileStore(path, size)
        self.trainers_group = torch.distributed.ProcessGroupGloo(store, self.rank + 1, size)

    def receive(self, shapes):
        tensors = {name: torch.empty(shape, device=self.device) for name, shape in shapes.items()}
        for tensor in tensors.values():
            self.trainers_group.broadcast(tensor, 0).wait()
        self.load_weights(tensors)
