"""LoRA through the real engine, against float64 with each adapter merged into the weights."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from torch import Tensor

from ferrule.weights.adapter import Adapter
from ferrule.weights.peft import read_adapter
from ferrule.weights.source import ModelSource
from ferrule.worker.protocol import WorkerInfo

from .check import Check, make_check, require
from .driver import complete, new_engine
from .engine_checks import compare, tolerance
from .reference import ReferenceModel
from .scenarios import Traffic
from .target import NUM_ADAPTER_SLOTS, Launch, Target, running_worker
from .tiny_models import GPT_NEOX, LLAMA


def random_adapter(
    info: WorkerInfo, targets: list[str], rank: int, seed: int
) -> tuple[Adapter, dict[str, Tensor]]:
    """With what it adds to each weight. Its factors hold values that no dtype rounds."""
    generator, changes = torch.Generator().manual_seed(seed), {}
    tensors: dict[str, Tensor] = {}

    def noise(num_rows: int, width: int) -> Tensor:
        values = 0.6 * torch.randn(num_rows, width, generator=generator) / width**0.5
        return values.bfloat16().half().float()

    for name in targets:
        num_rows, width = info.adapter_targets[name]
        down, up = noise(rank, width), noise(num_rows, rank)
        tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
        change = up.double() @ down.double()
        changes[f"{name}.weight"] = (
            change.T if "embed_tokens" in name or "embed_in" in name else change
        )
    with TemporaryDirectory(prefix="ferrule-conformance-") as folder:
        Path(folder, "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
        save_file(tensors, Path(folder, "adapter_model.safetensors"))
        return read_adapter(ModelSource(folder), info.adapter_targets, rank, info.dtype), changes


def _adapters(target: Target, launch: Launch) -> None:
    """Base requests share steps with adapters, of which there are more than slots. The core writes
    `down` and `up` in place after warm-up, so a copy of them, or of `adapter_slots`, goes stale."""
    worker = running_worker(target, launch)
    info, traffic = worker.info, Traffic(worker, "adapters")
    references: dict[Adapter | None, ReferenceModel] = {None: ReferenceModel(launch.model)}
    names = list(info.adapter_targets)
    for index in range(NUM_ADAPTER_SLOTS + 2):  # the later ones are smaller, and replace larger
        rank = launch.adapter_rank // (index + 1)
        adapter, changes = random_adapter(info, names[:: 1 + index // 2], rank, seed=index)
        references[adapter] = ReferenceModel(launch.model, changes=changes)

    adapters, lengths = list(references), [1, info.block_size + 3, 40, 2, 7, 3, 18]
    requests = [
        traffic.request(length, 3 + index % 4, adapter=adapters[index % len(adapters)])
        for index, length in enumerate(2 * lengths)
    ]
    requests[2] = replace(requests[2], prompt_logprobs=info.vocab_size)
    for completion in complete(new_engine(worker), requests):
        own = completion.request.adapter
        expected = references[own].logprobs(completion.input_ids).numpy()
        source = f"float64 with adapter {adapters.index(own)}" if own else "float64 with no adapter"
        compare(completion, expected, tolerance(launch.model, info.dtype), source)
    num_late = worker.num_late_compilations()
    require(not num_late, f"num_compilations() grew by {num_late} after warm-up")


def checks() -> Iterator[Check]:
    for model, dtype, rank in ((LLAMA, "bfloat16", 16), (GPT_NEOX, "float32", 24)):
        name = f"lora/{model.model_type}/{dtype}"
        launch = Launch(model, dtype, adapter_rank=rank)
        yield make_check(name, name.replace("/", "-"), _adapters, launch)
