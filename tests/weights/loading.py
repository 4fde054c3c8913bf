"""A checkpoint's weights as they reach a backend, and the scores that they give."""

from contextlib import closing

import numpy as np
import torch

from ferrule.backend import WEIGHT_FORMATS, Backend, ExpertMLP, JoinedLinear, Linear, Options
from ferrule.backend.buffers import HOST
from ferrule.conformance.driver import complete, new_engine
from ferrule.conformance.scenarios import Traffic
from ferrule.models.config import ModelConfig
from ferrule.models.model import load_model
from ferrule.models.zoo import find_family
from ferrule.weights.checkpoint import open_checkpoint
from ferrule.worker.resolve import resolve
from ferrule.worker.worker import Worker
from tests.support.ranks import job

EXACT = {"backend_options": {"quantize_activations": False}}


class WeightOnly(Backend):
    device = HOST
    weight_formats = frozenset({"dense", *WEIGHT_FORMATS})


def loaded(folder, kind=WeightOnly, **fields):
    """The graph, before it is lowered."""
    config, backend = job(folder, **fields), kind(Options())
    family = find_family(ModelConfig.load(config.source, config.hf_overrides))
    setup = resolve(config, family, "portable", backend).setup
    checkpoint = open_checkpoint(config.source, config.load_format, HOST, family.scheme)
    return load_model(family, checkpoint, backend, setup).graph


def formats_of(graph):
    """Of the layers' matmuls, but for routers."""
    works = [work for node in graph.nodes if node.layer is not None for work in node.work]
    return {format for x in works if not x.name.endswith(".gate") for format in x.formats}


def values_of(graph, dtype=torch.float32):
    """All matmuls' weights in a row, however they were joined, with their columns in order."""
    values = []
    for op in (node.op for node in graph.nodes):
        if isinstance(op, ExpertMLP):
            values += op.up.dequantized(dtype), op.down.dequantized(dtype)
        for part in op.parts if isinstance(op, JoinedLinear) else [op] * isinstance(op, Linear):
            weight = part.weight.dequantized(dtype)
            values.append(weight if part.order is None else weight[:, part.order.argsort()])
    return torch.cat([each.flatten() for each in values])


def scores(folder, **fields):
    """[24, vocab_size] logprobs of a random prompt."""
    with closing(Worker(job(folder, **fields))) as worker:
        request = Traffic(worker, "formats").request(24, 1, prompt_logprobs=worker.info.vocab_size)
        (completion,) = complete(new_engine(worker), [request])
    return np.stack(completion.rows)
