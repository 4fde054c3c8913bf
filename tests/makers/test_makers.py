"""Checkpoints that the formats' own libraries wrote: `nox -s makers`."""

import math
import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ferrule import LLM, SamplingParams
from tests.support.hub import SMOL, model_folder
from tests.support.logprobs import greedy_completions, rows_of, small_worker
from tests.weights.loading import formats_of, loaded, values_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("llmcompressor"), reason="run `nox -s makers`"),
]

TEXT = Path(os.environ.get("FERRULE_TEST_TEXT", "/usr/share/common-licenses/GPL-3"))
# For each library and scheme, the formats that it must load as.
TINY = {
    "llmcompressor": {
        "W4A16": "int4_g128",
        "W4A16_ASYM-g32": "int4_g32",
        "W8A16": "int8_g128",
        "W8A8": "int8_g128",
        "FP8": "fp8_g128",
        "FP8_DYNAMIC": "fp8_g128",
        "FP8_BLOCK": "fp8_g128",
        "NVFP4": "fp4_g16",
        "MXFP4A16": "mxfp4",
    },
    "gptqmodel": {
        "symmetric": "int4_g128",
        "asymmetric": "int4_g32",
        "v2": "int4_g128",
        "8-bits": "int8_g128",
        "desc_act": "int4_g128",
        "dynamic": "dense int4_g128 int8_g32",
    },
    "autoawq": {"g128": "int4_g128", "g64": "int4_g32"},
    "transformers": {"block": "fp8_g128"},
    "modelopt": {"FP8": "fp8_g128", "NVFP4": "fp4_g16"},
}
CASES = [(library, name) for library, names in TINY.items() for name in names]
# SmolLM2 is 576 wide, so most writers need groups of 64.
SMOL_CASES = [
    *(
        ("llmcompressor", x)
        for x in ("W4A16_ASYM-g64", "W8A8", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16")
    ),
    ("autoawq", "g64"),
]


def write(library, dense, folder, *names):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "TORCHDYNAMO_DISABLE": "1"}
    env["GPTQMODEL_CPU_WORKERS"] = "2"  # its own default is too few for it on two cores
    command = [sys.executable, "-m", "tests.makers.write", library, dense, folder, *names]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes, **heads, vocab_size=1000, initializer_range=0.05)
    dense = tmp_path_factory.mktemp("dense")
    LlamaForCausalLM(config).bfloat16().save_pretrained(dense)
    AutoTokenizer.from_pretrained(model_folder(SMOL)).save_pretrained(dense)
    return cache(lambda x: write(x, dense, tmp_path_factory.mktemp(x), *TINY[x]))


@pytest.mark.parametrize(("library", "name"), CASES)
def test_weights_are_the_librarys(written, library, name):
    """To the bit, in the dtype that it gives them in."""
    folder = written(library) / name
    dtype = load_file(folder / "meant/model.safetensors")["model.layers.0.mlp.up_proj.weight"].dtype
    graph = loaded(folder / "stored")
    assert formats_of(graph) == set(TINY[library][name].split())
    assert torch.equal(values_of(graph, dtype), values_of(loaded(folder / "meant"), dtype))


@pytest.mark.parametrize(("library", "name"), CASES)
def test_logits_are_the_librarys(written, record_property, library, name):
    """Or transformers' on its dequantised weights, if it runs no model here."""
    from transformers import AutoModelForCausalLM

    from tests.makers.write import PROMPT

    folder = written(library) / name
    with small_worker(folder / "stored", "cpu") as worker:
        ours = rows_of(greedy_completions(worker, PROMPT.tolist(), 1))
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder / "meant", dtype=torch.float32)
        exact = model(PROMPT).logits[0]
    theirs = torch.load(path) if (path := folder / "logits.pt").exists() else exact
    exact, theirs = exact.log_softmax(1), theirs.log_softmax(1)
    error, own_error = (float((x - exact).std() / exact.std()) for x in (ours, theirs))
    distance = float((ours - theirs).std() / exact.std())
    record_property("measured", f"{library} {name}: logits are {distance:.1%} from the library's")
    assert error < 0.02  # inputs are rounded to 8 bits
    assert distance < own_error + 0.02  # it computes in 16 bits, and may round inputs to 4


def perplexity(folder):
    """With the published tokenizer: transformers saves one that splits digits otherwise."""
    sizes = {"max_model_len": 1024, "kv_cache_memory_bytes": 2**27}
    llm = LLM(str(folder), tokenizer=str(model_folder(SMOL)), device="cpu", **sizes)
    chunks = np.reshape(llm.get_tokenizer().encode(TEXT.read_text())[:2048], (4, 512)).tolist()
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in chunks], params, use_tqdm=False)
    pairs = (zip(x.prompt_logprobs[1:], x.prompt_token_ids[1:], strict=True) for x in outputs)
    return math.exp(-np.mean([row[token].logprob for each in pairs for row, token in each]))


@pytest.fixture(scope="module")
def unquantised():
    return perplexity(model_folder(SMOL))


@pytest.mark.parametrize(("library", "name"), SMOL_CASES)
def test_smollm2s_perplexity(tmp_path, unquantised, record_property, library, name):
    folder = write(library, model_folder(SMOL), tmp_path, name) / name
    ours, meant = perplexity(folder / "stored"), perplexity(folder / "meant")
    figures = f"{ours:.2f}, {meant:.2f} on the library's weights, {unquantised:.2f} unquantised"
    record_property("measured", f"SmolLM2, {library} {name}: {figures}")
    assert ours == pytest.approx(meant, rel=0.01)
