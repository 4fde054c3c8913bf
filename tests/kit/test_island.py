"""A backend whose memory is not PyTorch's, and which runs only exported programs."""

import ast
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

from ferrule import LLM, SamplingParams
from ferrule.backend import Buckets, Options, Placement, allocation_of
from ferrule.conformance.seeded_checkpoint import SeededCheckpoint
from ferrule.conformance.small_families import CACHE, Decoder, SmallFamily
from ferrule.conformance.target import part_setup
from ferrule.models.model import load_model
from ferrule.worker.runner import Runner
from tests.hf import test_decoders as hf
from tests.kit import island
from tests.support.logprobs import rows_of, small_worker
from tests.support.tiny_models import save_quick_llama, save_random_model
from tests.vision import reference, tiny


@pytest.fixture(autouse=True)
def installed(install):
    install("island", "from tests.kit.island import ferrule_backends")


def test_it_imports_only_the_backend_api():
    nodes = ast.walk(ast.parse(Path(island.__file__).read_text()))
    lines = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = {line.split()[1] for line in lines}
    assert modules == {"types", "numpy", "torch", "ferrule.backend"}


@pytest.mark.parametrize("samples_on_host", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_answers_as_transformers_does(tmp_path, samples_on_host):
    """The model's weights, an image's rows and the sampler's state all pass through `Buffers`."""
    folder, text, image = tiny.save_idefics3(tmp_path / "model"), "a<image>b", tiny.picture(40, 30)
    options = {"backend_options": {"samples_on_host": samples_on_host}, "max_model_len": 128}
    greedy = {"temperature": 0, "max_tokens": 6, "logprobs": 5, "ignore_eos": True}
    prompt = {"prompt": text, "multi_modal_data": {"image": [image]}}
    with LLM(folder, device="island", **options) as llm:
        (plain,) = llm.generate(prompt, SamplingParams(**greedy), use_tqdm=False)
        liked = SamplingParams(logit_bias={7: 100, 8: 99}, presence_penalty=2, **greedy)
        (biased,) = llm.generate("a", liked, use_tqdm=False)
    reference.assert_matches(plain, reference.Idefics3(folder), text, [image])
    assert set(biased.outputs[0].token_ids[:2]) == {7, 8}


def test_it_passes_a_part_of_each_capability(ferrule):
    paths = ["buffers", "attention/unfused", "sampler", "memory", "lora"]
    status, out, _ = ferrule("backend", "check", "island", *(f"--only={path}" for path in paths))
    assert status == 0, out
    assert len(re.findall(r"^\w+ +pass ", out, re.M)) == len(paths) - 1
    assert re.search(r"^sampler +skip .* the core samples for this backend", out, re.M)


@pytest.mark.slow
@pytest.mark.parametrize("on_host", [True, False])
def test_it_passes_the_whole_suite(ferrule, on_host):
    on_chip = ['--backend-options={"samples_on_host": false}', "--only=sampler", "--only=model"]
    status, out, _ = ferrule("backend", "check", "island", *([] if on_host else on_chip))
    assert status == 0, out
    assert re.search(r"^model +pass ", out, re.M)


@pytest.mark.slow
def test_transformers_code_runs_if_it_can_be_recorded(tmp_path):
    def saved(name):
        return save_random_model(tmp_path / name, name, **hf.TOKENS, **hf.OUTSIDE[name])

    completions = hf.answers(folder := saved("cohere"), "island", hf.OPAQUE["cohere"])
    assert (rows_of(completions) - hf.plain_rows(folder, completions)).abs().max() < 1e-4
    with pytest.raises(ValueError, match="needs a device that PyTorch computes on"):
        hf.answers(saved(hf.WHOLE), "island")


@pytest.mark.parametrize("stage", [0, 1])
def test_a_stage_hands_over_in_whole_handles(stage):
    place = Placement(stage=stage, num_stages=2)
    backend = island.Island(Options(placement=place, backend_options={"samples_on_host": False}))
    setup, collectives = part_setup(backend, cache_groups=(CACHE,)), mock.Mock()
    model = load_model(SmallFamily(Decoder()), SeededCheckpoint(), backend, setup, collectives)
    Runner(backend, setup, model, collectives).dummy_exchange(setup.limits.shape(5))
    buffer, num_rows = (collectives.receive if stage else collectives.send).call_args.args
    assert (allocation_of(buffer).shape, num_rows) == ((256, 256), 5)


def test_eager_buckets_are_refused_at_start_up(tmp_path, monkeypatch):
    monkeypatch.setattr(island.Compiler, "buckets", lambda _: Buckets(eager=True))
    with pytest.raises(ValueError, match=r"only compiled steps.*return `Buckets\(shapes\)`"):
        small_worker(save_quick_llama(tmp_path / "model"), "island")


def test_a_tensor_that_is_no_handle_is_named():
    with pytest.raises(ValueError, match=r"float32 tensor of shape \[2\] is no handle"):
        allocation_of(island.Arrays().zeros((3,), torch.float32)[:2])
