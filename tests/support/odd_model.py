"""A model unlike any in the zoo, to show that a backend runs any graph.

Its layers differ, values skip layers, and some of its ops are of kinds that no backend can know.
"""

import json
from contextlib import closing
from unittest import mock

import torch
from safetensors.torch import save_file
from torch import nn

from ferrule.backend import (
    AttentionSpec,
    Backend,
    CacheSpec,
    ExpertMLPSpec,
    NormSpec,
    Opaque,
    OpaqueSpec,
    RouteSpec,
    Spec,
)
from ferrule.models import Family, Rotary, zoo
from ferrule.models.family import ModelSpec
from ferrule.worker import worker
from tests.support.logprobs import greedy_completions, rows_of
from tests.support.ranks import job, run_alone

_VOCAB_SIZE, _WIDTH, _HEAD_DIM, _NUM_EXPERTS = 67, 64, 16, 3
_SQUARE = ["q", "k", "v", "out", *(f"{part}{n}" for part in "gud" for n in range(_NUM_EXPERTS))]
_SHAPES = {
    "embed": (_VOCAB_SIZE, _WIDTH),
    "head": (_VOCAB_SIZE, _WIDTH),
    "gate": (1, _WIDTH),
    "router": (_NUM_EXPERTS, _WIDTH),
    "norm": (_WIDTH,),
    "runs": (_HEAD_DIM,),
    **dict.fromkeys(_SQUARE, (_WIDTH, _WIDTH)),
}


class Sine(nn.Module):
    """As an op of a later release."""

    spec = Spec()

    def forward(self, x):
        return x.sin()


class Odd(Family):
    spec = ModelSpec(vocab_size=_VOCAB_SIZE, hidden_size=_WIDTH)
    max_positions = 128

    def forward(self, load, token_ids):
        table = load.matrix("embed", _VOCAB_SIZE, _WIDTH)
        norm = load.norm("norm", NormSpec(kind="layer", size=_WIDTH, eps=1e-5), bias=False)
        in_runs = load.norm("runs", NormSpec(kind="rms", size=_HEAD_DIM, eps=1e-5))
        opaque = Opaque(OpaqueSpec(name="Softsign", reason="it is a test"), nn.Softsign())
        x = embedded = load.embed(token_ids, table)
        for layer in load.layers("layers", 3):
            if layer.index == 0:  # no attention
                gate = load.linear(x, "gate", 1).activate("sigmoid")
                skipping = x.apply(Sine())
                x = x + self.experts(load, in_runs(x)) * gate
            elif layer.index == 1:  # attention twice
                x = x + self.attention(load, norm(x)).clamp(-1, 1)
            else:
                left, right = (x + skipping).split(_HEAD_DIM, _WIDTH - _HEAD_DIM)
                x = in_runs(right.concat(left)).apply(opaque) * embedded + 0.25
        return load.head(x, "head", table, tied=False).soft_cap(9.0)

    def attention(self, load, x):
        """Only the queries rotate, and the second call reads what the first gave."""

        def spec(window):
            count = _WIDTH // _HEAD_DIM
            cache = CacheSpec(num_kv_heads=count, head_dim=_HEAD_DIM, window=window)
            return AttentionSpec(num_heads=count, scale=0.3, cache=cache)

        q, k, v = (load.linear(x, name, _WIDTH) for name in "qkv")
        rotated = load.rotate(q, Rotary.from_config(self.config, _HEAD_DIM))
        first = load.attend(rotated, k, v, spec(None))
        return load.linear(load.attend(first, q, x, spec(9)), "out", _WIDTH)

    def experts(self, load, x):
        scores = load.linear(x, "router", _NUM_EXPERTS, role="exact")
        shares = load.route(scores, RouteSpec(num_active=2, routing="normalised"))
        sizes = {"hidden_size": _WIDTH, "inner_size": _WIDTH, "num_experts": _NUM_EXPERTS}
        matrices = [
            tuple(load.matrix(f"{part}{n}", _WIDTH, _WIDTH) for part in "gud")
            for n in range(_NUM_EXPERTS)
        ]
        spec = ExpertMLPSpec(num_active=2, activation="gelu", **sizes)
        return load.experts(x, shares, spec, matrices)


def save_odd_model(folder, monkeypatch):
    """Its family is installed for as long as `monkeypatch` lasts."""
    monkeypatch.setattr(zoo, "installed_families", lambda: {"odd": {f"{__name__}:Odd"}})
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, shape in _SHAPES.items():
        noise = torch.randn(shape, generator=generator)
        weights[f"{name}.weight"] = 1 + noise / 4 if len(shape) == 1 else noise / 4
    save_file(weights, folder / "model.safetensors")
    config = {"model_type": "odd", "max_position_embeddings": Odd.max_positions}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def on_the_references(folder, run=run_alone):
    """What `run` gives on a backend that lowers nothing."""

    def create(_, options):
        backend = Backend(options)
        backend.device = torch.device("cpu")
        backend.features |= {"latent_attention"}
        return "plain", backend

    with mock.patch.object(worker, "create_backend", create):
        return run(job(folder))


def assert_runs_the_odd_model(folder, monkeypatch, device, **options):
    """A few steps, for Triton's interpreter is slow."""

    def run(config):
        with closing(worker.Worker(config)) as started:
            return rows_of(greedy_completions(started, [list(range(3, 14))], 2))

    expected = on_the_references(save_odd_model(folder, monkeypatch), run)
    sizes = {"max_num_batched_tokens": 16, "max_num_seqs": 1, "max_model_len": 16}
    got = run(job(folder, device=device, options=options, **sizes))
    assert (got - expected).abs().max() < 1e-4
