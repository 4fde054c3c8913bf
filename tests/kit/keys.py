"""The keys of an engine's programs."""

from contextlib import closing
from typing import ClassVar
from unittest import mock

import torch
from torch import nn

from ferrule.backend import Backend, BackendRecord, Buckets, Graphs, Options, Region
from ferrule.weights.source import ModelSource
from ferrule.worker import discovery
from ferrule.worker.protocol import WorkerConfig
from ferrule.worker.worker import Worker


class Keyed(Backend):
    """It takes whole layers, so that its lowered graph does not show how they are wired."""

    device = torch.device("cpu")
    features = Backend.features | {"lora", "deterministic"}
    weight_formats = frozenset({"dense", "q8_0", "q4_0"})
    option_names = frozenset({"speed", "depth"})
    keys: ClassVar[list[str]] = []

    def lower(self, module, setup):
        return _Layer(module) if isinstance(module, Region) else module

    def graphs(self, setup):
        return _Graphs(setup)


class Other(Keyed):
    pass


class _Layer(nn.Module):
    def __init__(self, region):
        super().__init__()
        self.forward = region.forward


class _Graphs(Graphs):
    can_branch = False

    def buckets(self):
        return Buckets(self.setup.limits.shape(*sizes) for sizes in [(9, 9, 1), (9, 2), (2, 2)])

    def compile(self, step, bucket, example):
        Keyed.keys.append(step.key)
        return step


def keys_of(folder, backend="Keyed", options=None, **fields):
    record = BackendRecord(
        name="keyed", api_version=2, priority=0, probe=str, factory=f"tests.kit.keys:{backend}"
    )
    usual = {"backend_options": {"speed": 1, "depth": 2}, "num_adapter_slots": 1}
    config = WorkerConfig(
        source=ModelSource(str(folder)),
        device="keyed",
        options=Options(**usual | (options or {})),
        show_progress=False,
        **{"dtype": "float32", "max_model_len": 32, "num_blocks": 4} | fields,
    )
    found = [discovery.Candidate("keyed", "", record)]
    with mock.patch.object(discovery, "discover", return_value=found), closing(Worker(config)):
        keys, Keyed.keys[:] = list(Keyed.keys), []
    return keys
