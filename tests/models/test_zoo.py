"""From a config to its family: defaults, overrides, refusals, and families from other packages."""

import json
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import ferrule.models
from ferrule.models.config import ModelChoices, ModelConfig
from ferrule.models.unloaded import UnloadedEmbedding, UnloadedGain, UnloadedLinear, UnloadedRotary
from ferrule.models.zoo import FAMILIES, find_family
from ferrule.weights.source import ModelSource
from tests.support.logprobs import greedy_completions, random_prompts, rows_of, small_worker
from tests.support.tiny_models import (
    SWITCH,
    TINY,
    TINY_MODELS,
    longrope,
    reference_rows,
    save_random_model,
)

GUIDE = (Path(__file__).parents[2] / "docs" / "models.md").read_text()


def tiny_fields(name):
    model_type, fields = TINY_MODELS[name]
    return {"model_type": model_type, **TINY, "num_key_value_heads": 2, **fields}


def summary(family):
    """All that a family has read from its config, as its graph shows it. Names may differ."""

    def facts(op):
        if isinstance(op, UnloadedRotary):
            return op.angles.cos_sin(64).tolist()
        if isinstance(op, UnloadedLinear):
            return bool(op.alias), [(m.num_rows, m.width, m.has_bias) for m in op.matrices]
        if isinstance(op, UnloadedEmbedding):
            return op.matrix.num_rows, op.scale
        return op.weight.shape if isinstance(op, UnloadedGain) else op.spec

    nodes = family.outline.nodes
    numbers = {value: index for index, node in enumerate(nodes) for value in node.outputs}
    graph = [(type(node.op), facts(node.op), [*map(numbers.get, node.inputs)]) for node in nodes]
    return family.spec, family.max_positions, graph


@pytest.mark.parametrize("model_type", sorted({kind for kind, _ in TINY_MODELS.values()}))
def test_a_field_that_is_left_out_has_transformers_default(model_type):
    sizes = {"hidden_size": 256, "num_attention_heads": 32, "num_hidden_layers": 7}
    sizes |= {"vocab_size": 40_000, "intermediate_size": 8, "ffn_dim": 8}
    sizes |= {"moe_intermediate_size": 8, "num_local_experts": 16}
    spelt_out = transformers.AutoConfig.for_model(model_type, **sizes).to_dict()
    ours, theirs = (
        summary(find_family(ModelConfig("tiny", {"model_type": model_type, **fields})))
        for fields in (sizes, spelt_out)
    )
    assert ours == theirs


@pytest.mark.parametrize("nested", ["neither", "saved", "both"])
@pytest.mark.parametrize("is_respelt", [False, True])
@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_theta": 70.0},
        {"rope_local_base_freq": 70.0},
        {"rope_scaling": None},
        {"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
        {"sliding_window": 7},
    ],
    ids=str,
)
def test_an_override_of_gemma3_keeps_all_else(tmp_path, overrides, is_respelt, nested):
    def whole(text):
        return text if nested == "neither" else {"model_type": "gemma3", "text_config": text}

    saved = tiny_fields("gemma3")
    expected = summary(find_family(ModelConfig("tiny", whole(saved | overrides))))
    if is_respelt:
        saved = transformers.AutoConfig.for_model(**json.loads(json.dumps(saved))).to_dict()
    saved = whole(saved)
    if nested == "both":
        overrides = {"text_config": overrides}
    (tmp_path / "config.json").write_text(json.dumps(saved))
    assert summary(find_family(ModelConfig.load(ModelSource(str(tmp_path)), overrides))) == expected


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        *[(name, {"is_causal": False}, "is_causal=False") for name in TINY_MODELS],
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config="),
        ("llama", {"model_type": None}, "model_type=None"),
        ("llama", {"rope_scaling": {"type": "divisors", "divisors": [1]}}, "list 16 numbers"),
        ("mistral", {"sliding_window": 0}, "sliding_window=0"),
        ("mistral", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma2", {"final_logit_softcapping": 0}, "final_logit_softcapping=0"),
        ("gemma2", {"hidden_activation": "mish"}, "hidden_activation='mish'"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0"),
        ("gemma3", {"rope_scaling": longrope(**SWITCH)}, "longrope"),
        ("gemma3", {"model_type": "gemma3"}, "text_config=None"),
        ("phi3", {"rope_scaling": longrope(num_pairs=15)}, "long_factor=.*list 16 numbers"),
        ("phi3", {"rope_scaling": longrope(short_factor=[0] * 16)}, "short_factor=.*above 0"),
        ("phi3", {"rope_scaling": longrope("yarn")}, "'yarn' with a long_factor"),
        ("phimoe", {"original_max_position_embeddings": 64}, "=64, and 48 in its rope"),
        ("phimoe", {"num_experts_per_tok": 3}, "num_experts_per_tok=3"),
        ("mixtral", {"num_experts_per_tok": 5}, "5, more than num_local_experts=4"),
        ("qwen3_moe", {"mlp_only_layers": "1"}, "mlp_only_layers='1'"),
        ("gpt_oss", {"swiglu_alpha": 0}, "swiglu_alpha=0"),
        ("llama4", {"no_rope_layers": [1]}, r"no_rope_layers=\[1\], which must list 3"),
        ("llama4", {"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "rope_type='yarn'"),
        ("opt", {"layer_norm_elementwise_affine": False}, "layer_norm_elementwise_affine=False"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention=True"),
    ],
)
def test_a_field_that_cannot_be_followed_is_refused_by_name(name, fields, message):
    with pytest.raises(ValueError, match=message):
        find_family(ModelConfig("tiny", tiny_fields(name) | fields))


def native(model_type):
    fields = {"model_type": model_type, **TINY}
    return find_family(ModelConfig("tiny", fields, ModelChoices(model_impl="ferrule")))


def test_model_impl_ferrule_refuses_a_family_outside_the_zoo():
    with pytest.raises(ValueError, match=r"model_type='olmo'.*gemma2, .*model_impl='auto'"):
        native("olmo")


def test_listing_the_families_imports_none_of_them_and_no_torch():
    code = (
        "import sys, ferrule.models.zoo; from ferrule.models import hookimpl; "
        "sys.exit('torch' in sys.modules or 'ferrule.models.families.llama' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_guide_names_every_family_and_export():
    assert [name for name in (*FAMILIES, *ferrule.models.__all__) if f"`{name}`" not in GUIDE] == []


HOOK = """
from ferrule.models import hookimpl

@hookimpl
def ferrule_families():
    return {}
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package outside the checkout, whose entry point is its `plugin` module."""
    names = []

    def install(name, **modules):
        site = tmp_path / name
        (info := site / f"{name}-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[ferrule.families]\n{name} = {name}.plugin\n")
        (site / name).mkdir()
        for module, source in {"__init__": "", **modules}.items():
            (site / name / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(site)
        names.append(name)

    monkeypatch.setattr(logging.getLogger("ferrule"), "propagate", True)
    yield install
    for module in [each for each in sys.modules if each.partition(".")[0] in names]:
        del sys.modules[module]


@pytest.fixture
def example(install):
    plugin, family = re.findall(r"```python\n# ferrule_gemma/\w+.py\n(.*?)```", GUIDE, re.S)
    install("ferrule_gemma", plugin=plugin, family=family)


FIRST_RELEASES_FAMILY = """
from ferrule.backend import MLPSpec, Norm, NormSpec
from ferrule.models import Llama, Loader, ModelConfig


class Gemma(Llama):
    defaults = Llama.defaults | {"head_dim": 256, "tie_word_embeddings": True}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.mlp = MLPSpec(activation="gelu_tanh", gated=True)
        self.embedding_scale = self.spec.hidden_size**0.5

    def build_norm(self, load: Loader, name: str, spec: NormSpec) -> Norm:
        return load.norm(name, spec, offset=1.0)
"""


@pytest.mark.parametrize("guide", ["today's", "the first release's"])
def test_the_guides_package_adds_a_family(request, install, tmp_path, guide):
    if guide == "today's":
        request.getfixturevalue("example")
    else:
        plugin = HOOK.format("{'gemma': 'ferrule_gemma.family:Gemma'}")
        install("ferrule_gemma", plugin=plugin, family=FIRST_RELEASES_FAMILY)
    folder = save_random_model(tmp_path / "model", "gemma", head_dim=32)
    with small_worker(folder, "cpu", model_impl="ferrule") as worker:
        completions = greedy_completions(worker, random_prompts(259, 40), 4)
    expected = reference_rows(folder, completions)
    torch.testing.assert_close(rows_of(completions), expected, atol=1e-4, rtol=0)


def install_granite(install, *change):
    source = re.search(r"```python\n(class Granite.*?)```", GUIDE, re.S)[1]
    source = source.replace(*change) if change else source
    family = f"from dataclasses import replace\nfrom ferrule.models import Llama\n{source}"
    install("my_zoo", plugin=HOOK.format("{'granite': 'my_zoo.family:Granite'}"), family=family)


def test_the_guides_block_is_granites(install, tmp_path):
    install_granite(install)
    scales = {"embedding_multiplier": 3.0, "attention_multiplier": 0.3, "residual_multiplier": 0.4}
    folder = save_random_model(tmp_path / "model", "granite", logits_scaling=2.0, **scales)
    with small_worker(folder, "cpu", model_impl="ferrule") as worker:
        completions = greedy_completions(worker, random_prompts(259, 40), 4)
    expected = reference_rows(folder, completions)
    torch.testing.assert_close(rows_of(completions), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("super().__init__(config)", "pass", r"must call super\(\).__init__"),
        ("self.scale =", "del self.spec; self.scale =", "must set self.spec"),
        ("return super()", "super()", "forward must return the logits, not None"),
        ("token_ids) /", "token_ids).split(9, 250)[0] /", "returns 9 channels, not 259 logits"),
        ("self.self_attention(layer, y)", "y", "has no attention"),
        ("x = x + self.scale", "x + self.scale", "never uses the result of Add in layer 0"),
        ("self.scale =", "self.norm = replace(self.norm, kind='l2'); self.scale =", "kind='l2'"),
    ],
)
def test_a_mistake_in_a_packages_family_is_named(install, right, wrong, message):
    install_granite(install, right, wrong)
    with pytest.raises((TypeError, ValueError), match=f"Granite.*{message}"):
        native("granite")


@pytest.mark.usefixtures("example")
@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import a_missing_library", "ModuleNotFoundError"),
        ("raise SystemExit(1)", "SystemExit"),
        ("", "missing or lists nothing"),
        (HOOK.format("1 / 0"), "ZeroDivisionError"),
        (HOOK.format("{'other': int}"), "module:name"),
    ],
    ids=["import", "exit", "no-hook", "raises", "no-name"],
)
def test_a_broken_package_is_named_and_breaks_nothing_else(install, caplog, source, reason):
    install("broken_zoo", plugin=source)
    assert type(native("llama")).__name__ == "Llama"
    assert not caplog.text
    assert type(native("gemma")).__module__ == "ferrule_gemma.family"
    assert re.search(f"broken_zoo.*{reason}", caplog.text)


@pytest.mark.usefixtures("example")
def test_a_package_cannot_take_a_family_from_the_zoo_or_from_another(install):
    install("rival_zoo", plugin=HOOK.format("{'gemma': 'rival_zoo:A', 'llama': 'rival_zoo:B'}"))
    assert type(native("llama")) is ferrule.models.Llama
    with pytest.raises(ValueError, match=r"both ferrule_gemma\.family:Gemma and rival_zoo:A claim"):
        native("gemma")


def test_a_family_that_fails_to_import_is_named(install):
    install("half_zoo", plugin=HOOK.format("{'half': 'half_zoo.family:Half'}"), family="1 / 0")
    with pytest.raises(RuntimeError, match=r"half_zoo\.family:Half.*ZeroDivisionError"):
        native("half")
