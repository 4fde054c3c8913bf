"""The suite bites: each fault, planted in the portable defaults, fails its check and is named."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from ferrule.backend import (
    Activation,
    Adapt,
    Add,
    Buckets,
    Gain,
    Norm,
)
from ferrule.conformance import CHECKS, Target, Unsupported
from ferrule_cpu.attention import CpuAttention
from ferrule_cpu.backend import CpuBackend
from ferrule_static.backend import StaticBackend
from ferrule_static.graphs import StrictGraphs
from tests.conformance.faults import (
    BY_NAME,
    FAULTS,
    FORMATS,
    LOWERINGS,
    RECURRENT_FAULTS,
    rewrites,
    skips,
)


@pytest.fixture(autouse=True)
def few_buckets(monkeypatch):
    """Most of these tests start an engine, and fail at its first step."""

    def buckets(self):
        return Buckets(
            self.setup.limits.shape(*sizes) for sizes in [(1,), (32, 8, 32, 4), (128, 1)]
        )

    monkeypatch.setattr(StrictGraphs, "buckets", buckets)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(monkeypatch, fault):
    (owner, method, wrapper), (check, message) = FAULTS[fault]
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args: wrapper(original, *args))
    monkeypatch.setattr(StaticBackend, "features", StaticBackend.features | {"deterministic"})
    with Target("static") as target, pytest.raises(AssertionError, match=message):
        BY_NAME[check].run(target)


@pytest.mark.parametrize("fault", RECURRENT_FAULTS)
def test_a_fault_in_a_recurrent_kernel_is_found(monkeypatch, fault):
    (kind, forward), (layer, message) = RECURRENT_FAULTS[fault]

    def lower(self, module, setup):
        if isinstance(module, kind):
            module.forward = partial(forward, kind.forward, module)
        return module

    monkeypatch.setattr(CpuBackend, "lower", lower)
    with Target("cpu") as target, pytest.raises(AssertionError, match=message):
        BY_NAME[f"recurrent/{layer}/bfloat16"].run(target)


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["convolution", "gated-delta", "ssm-scan"])
def test_the_recurrent_references_have_static_shapes(monkeypatch, layer):
    monkeypatch.setattr(StaticBackend, "features", StaticBackend.features | {"recurrent"})
    with Target("static") as target:
        BY_NAME[f"recurrent/{layer}/float32"].run(target)


@pytest.mark.parametrize("name", LOWERINGS)
def test_a_field_that_lower_ignores_is_found(monkeypatch, name):
    monkeypatch.setattr(StaticBackend, "features", StaticBackend.features | {"images"})
    monkeypatch.setattr(StaticBackend, "weight_formats", frozenset({"dense", *FORMATS}))
    with Target("static") as target:
        BY_NAME[f"lower/{name}"].run(target)
        monkeypatch.setattr(StaticBackend, "lower", LOWERINGS[name])
        with pytest.raises(
            AssertionError, match=r"(?s)off by [\d.]+% .* a Llama with \{.*only_uses"
        ):
            BY_NAME[f"lower/{name}"].run(target)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda logits: logits * (torch.arange(len(logits), dtype=torch.int32) != 2)[:, None],
            "row 2 .* 100.000%",
        ),
        (lambda logits: logits * 1.07, r"off by [678]\.\d{3}%"),
        (lambda logits: logits * 0.975, r"0\.97\d times"),
    ],
)
def test_wrong_logits_are_found_in_any_row(monkeypatch, change, message):
    def lower(self, module, setup):
        module.nodes[-1].op.register_forward_hook(lambda _, __, logits: change(logits))
        return module.with_nodes(module.nodes)

    monkeypatch.setattr(StaticBackend, "lower", lower)
    with Target("static") as target, pytest.raises(AssertionError, match=message):
        BY_NAME["lower/plain"].run(target)


@pytest.mark.parametrize(
    ("check", "kind", "overwriting"),
    [
        ("op/add", Add, lambda x, y: x.add_(y)),
        ("op/relu", Activation, torch.relu_),
        ("random/0", Add, lambda x, y: x.add_(y)),
    ],
)
def test_a_kernel_that_overwrites_a_live_value_is_found(monkeypatch, check, kind, overwriting):
    lower = rewrites(lambda _, node: node.is_a(kind) and setattr(node, "op", overwriting))
    monkeypatch.setattr(StaticBackend, "lower", lower)
    with Target("static") as target, pytest.raises(AssertionError, match="nothing else reads"):
        BY_NAME[f"lower/{check}"].run(target)


@pytest.mark.parametrize("name", [name for name in BY_NAME if name.startswith("lower/unknown")])
def test_a_backend_that_takes_what_it_cannot_know_is_found(monkeypatch, name):
    def lower(self, module, setup):
        vars(module).pop("forward", None)
        usual = {"routing": "softmax", "activation": "silu", "kind": "rms", "function": "soft_cap"}
        for field in usual.keys() & dir(getattr(module, "spec", None)):
            module.spec = replace(module.spec, **{field: usual[field]})
        return module

    monkeypatch.setattr(StaticBackend, "lower", lower)
    with Target("static") as target, pytest.raises(AssertionError, match="cannot know"):
        BY_NAME[name].run(target)


@pytest.mark.parametrize(
    ("name", "lower"),
    [("gain", skips(Gain)), ("gain-of-a-row", skips(Gain)), ("value-norm", skips(Norm, "vn"))],
)
def test_a_lone_op_that_is_skipped_is_found(monkeypatch, name, lower):
    monkeypatch.setattr(StaticBackend, "lower", lower)
    with Target("static") as target, pytest.raises(AssertionError, match="is off by"):
        BY_NAME[f"lower/op/{name}"].run(target)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda real, self, places, *sizes: real(self, [(s, 0) for s, _ in places], *sizes), "off"),
        (lambda real, self, places, *sizes: [real(self, [x], *sizes)[0] for x in places], "3 stor"),
    ],
    ids=["ignores the offsets", "overlays nothing"],
)
def test_a_fault_in_overlaid_caches_is_found(monkeypatch, fault, message):
    real = CpuAttention.allocate_in_pages
    monkeypatch.setattr(CpuAttention, "allocate_in_pages", lambda *args: fault(real, *args))
    with Target("cpu") as target, pytest.raises(AssertionError, match=message):
        BY_NAME["attention/mixed-heads"].run(target)


@pytest.mark.parametrize("fault", ["copies the slots", "takes slot 0 for none"])
def test_a_fault_in_adapted_layers_is_found(monkeypatch, fault):
    def lower(self, module, setup):
        if isinstance(module, Adapt) and fault == "copies the slots":
            return Adapt(module.spec, module.down, module.up.clone())
        if isinstance(module, Adapt):
            module.register_forward_pre_hook(lambda _, given: (*given[:2], given[2].clamp(min=0)))
        return module

    monkeypatch.setattr(StaticBackend, "lower", lower)
    with Target("static") as target, pytest.raises(AssertionError, match=r"float64 with .*adapter"):
        BY_NAME["lora/llama/bfloat16"].run(target)


@pytest.mark.parametrize(
    ("check", "reason"),
    [
        ("attention/window", "the feature sliding_window"),
        ("attention/soft-cap", "the feature soft_cap"),
        ("attention/sinks", "the feature attention_sinks"),
        ("attention/latent", "the feature latent_attention"),
        ("attention/ragged/float16", "the dtype float16"),
        ("lower/given-embeddings", "the feature images"),
        ("lower/format/q4_k", "the weight format q4_k"),
        ("model/qwen2/float32/alone", "the feature sliding_window"),
        ("model/llama/bfloat16/alone", "the dtype bfloat16"),
        ("deterministic/qwen2/float32/alone", "the feature deterministic"),
        ("lora/gpt_neox/float32", "the feature lora"),
    ],
)
def test_what_is_not_declared_is_skipped_with_a_reason(monkeypatch, check, reason):
    monkeypatch.setattr(StaticBackend, "features", frozenset())
    monkeypatch.setattr(StaticBackend, "dtypes", (torch.float32,))
    with Target("static") as target, pytest.raises(Unsupported, match=reason):
        BY_NAME[check].run(target)


def test_a_misspelt_device_fails_and_is_not_skipped():
    with Target("statik") as target, pytest.raises(ValueError, match="not among the installed"):
        CHECKS[0].run(target)
