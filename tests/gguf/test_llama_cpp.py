"""Files that llama.cpp's own converter and quantiser made, against llama.cpp's own answers.

FERRULE_LLAMA_CPP names a build folder with llama-quantize, llama-gguf-split and llama-perplexity.
Its sources are found through its CMakeCache.txt. Pass -s or -v to see the perplexities.
"""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from ferrule import LLM, SamplingParams
from ferrule.text.tokenizer import Tokenizer
from ferrule.weights.source import ModelSource
from tests.gguf.texts import varied_texts
from tests.support.hub import SMOL, model_folder
from tests.support.logprobs import greedy_completions, random_prompts, rows_of, small_worker

BUILD = Path(os.environ.get("FERRULE_LLAMA_CPP", ""))
TEXT = Path(os.environ.get("FERRULE_TEST_TEXT", "/usr/share/common-licenses/GPL-3"))
CONTEXT, NUM_CHUNKS = 512, 4

pytestmark = [
    pytest.mark.skipif(not BUILD.name, reason="FERRULE_LLAMA_CPP names no build of llama.cpp"),
    pytest.mark.xdist_group("llama.cpp"),
]


def sources():
    settings = (BUILD / "CMakeCache.txt").read_text()
    return Path(re.search("^CMAKE_HOME_DIRECTORY:INTERNAL=(.*)$", settings, re.MULTILINE)[1])


def run(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout + done.stderr


def save_wide_smol(folder, *, is_rotated):
    """SmolLM2 padded with zeros from 576 to 768, which K-quants divide. Its answers stay."""
    shutil.copytree(model_folder(SMOL), folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 4}
    config["rms_norm_eps"] *= 576 / 768
    config["tie_word_embeddings"] = not is_rotated
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(model_folder(SMOL) / "model.safetensors")
    for name, tensor in tensors.items():
        padding = [(0, {576: 192, 192: 64}.get(size, 0)) for size in reversed(tensor.shape)]
        gain = math.sqrt(576 / 768) if tensor.ndim == 1 else 1
        tensors[name] = F.pad(tensor.float() * gain, sum(padding, ()))
    save_file(dict(rotated(tensors)) if is_rotated else tensors, folder / "model.safetensors")
    return folder


def rotated(tensors):
    """The same function in a random basis of the residual stream, where no channel stands out."""
    basis = torch.linalg.qr(torch.randn(768, 768, generator=torch.Generator().manual_seed(0))).Q
    embedding = tensors["model.embed_tokens.weight"]
    yield "lm_head.weight", embedding * tensors["model.norm.weight"] @ basis.T
    for name, tensor in tensors.items():
        if tensor.ndim == 1:  # its gains go into the matrices that follow
            yield name, torch.ones(768)
        elif tensor is embedding:
            yield name, tensor @ basis.T
        elif "o_proj" in name or "down_proj" in name:
            yield name, basis @ tensor
        else:
            norm = "input_layernorm" if "self_attn" in name else "post_attention_layernorm"
            yield name, tensor * tensors[f"{name.rsplit('.', 3)[0]}.{norm}.weight"] @ basis.T


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama.cpp")

    @cache
    def made(model, kind):
        path = folder / f"{model}-{kind}.gguf"
        if kind == "F32":
            saved = model_folder(SMOL)
            if model != "smol":
                saved = save_wide_smol(folder / model, is_rotated=model == "rotated")
            converter = sources() / "convert_hf_to_gguf.py"
            run(sys.executable, converter, saved, "--outtype", "f32", "--outfile", path)
        else:
            run(BUILD / "bin/llama-quantize", made(model, "F32"), path, kind)
        return path

    yield made
    shutil.rmtree(folder)


def test_an_f32_file_whole_or_split_gives_the_very_logprobs_of_safetensors(made):
    whole = made("smol", "F32")
    run(BUILD / "bin/llama-gguf-split", "--split-max-tensors", 100, whole, whole.with_name("part"))
    rows = []
    for model in (model_folder(SMOL), whole, whole.with_name("part-00001-of-00003.gguf")):
        with small_worker(model, "cpu") as worker:
            rows.append(rows_of(greedy_completions(worker, random_prompts(49_152, 24), 16)))
    assert torch.equal(rows[0], rows[1])
    assert torch.equal(rows[0], rows[2])


def test_the_converted_tokenizer_is_the_original(made):
    from transformers import PreTrainedTokenizerFast

    original = PreTrainedTokenizerFast.from_pretrained(model_folder(SMOL))
    ours = Tokenizer.load(ModelSource(str(made("smol", "F32"))), trust_remote_code=False).wrapped
    texts = [TEXT.read_text(), *varied_texts(["<|im_start|>", "<|im_end|>", "<reponame>"])]
    assert ours(texts).input_ids == original(texts).input_ids
    assert ours.chat_template == original.chat_template
    assert ours.special_tokens_map == original.special_tokens_map


@pytest.mark.parametrize(
    "name",
    [
        *("deepseek-coder", "gpt-2", "llama-bpe", "llama-spm", "mpt"),
        *("phi-3", "qwen2", "refact", "starcoder"),
        *("command-r", "deepseek-llm", "falcon", "gemma-4", "qwen35"),
    ],
)
def test_a_vocabulary_gives_the_ids_recorded_from_its_original(name):
    path = sources() / f"models/ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer.load(ModelSource(str(path)), trust_remote_code=False)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [[*map(int, line.split())] for line in Path(f"{path}.out").read_text().splitlines()]
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected


def their_perplexity(path):
    flags = ["-m", path, "-f", TEXT, "-c", CONTEXT, "--chunks", NUM_CHUNKS, "--no-warmup"]
    printed = run(BUILD / "bin/llama-perplexity", *flags)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", printed)[1])


def our_perplexity(path, device):
    llm = LLM(path, device=device, max_model_len=2 * CONTEXT, kv_cache_memory_bytes=2**28)
    token_ids = llm.get_tokenizer().encode(TEXT.read_text())[: NUM_CHUNKS * CONTEXT]
    chunks = np.reshape(token_ids, (NUM_CHUNKS, CONTEXT)).tolist()
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in chunks], params, use_tqdm=False)
    scores = [  # llama-perplexity scores the second half of each chunk
        output.prompt_logprobs[index][output.prompt_token_ids[index]].logprob
        for output in outputs
        for index in range(CONTEXT // 2 + 1, CONTEXT)
    ]
    return math.exp(-np.mean(scores))


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("model", "kind"),
    [
        *(("rotated", kind) for kind in ("Q4_K_M", "Q5_K_M")),
        *(("smol", kind) for kind in ("Q8_0", "Q4_0", "Q4_K_M")),
    ],
)
def test_perplexity_is_within_a_percent(made, device, record_property, model, kind):
    ours, theirs = our_perplexity(made(model, kind), device), their_perplexity(made(model, kind))
    record_property("measured", f"{model} {kind} on {device}: {ours:.4f}, llama.cpp {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("kind", ["Q4_K_M", "Q5_K_M"])
def test_outliers_cost_k_quants_no_perplexity(made, device, record_property, kind):
    """llama.cpp rounds their inputs with one scale for 256 values, which costs this model about
    1.5%. So the file bounds the perplexity from above, and its weights in F16 from both sides.
    """
    path = made("padded", kind)
    expanded = path.with_suffix(".F16.gguf")
    run(BUILD / "bin/llama-quantize", "--allow-requantize", path, expanded, "F16")
    ours, exact = our_perplexity(path, device), their_perplexity(expanded)
    theirs = their_perplexity(path)
    figures = f"{ours:.4f}, llama.cpp {theirs:.4f}, and {exact:.4f} in F16"
    record_property("measured", f"padded {kind} on {device}: {figures}")
    assert ours == pytest.approx(exact, rel=0.01)
    assert ours < 1.01 * theirs
