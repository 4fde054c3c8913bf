"""Faults that users reported of vLLM's tensor parallelism, through the public interface."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from ferrule import LLM, SamplingParams, TokensPrompt
from tests.gguf import files
from tests.support.server import serve
from tests.support.text import SMOL
from tests.support.tiny_models import save_tiny
from tests.vision.tiny import ask, picture, save_phi3v

VOCAB_SIZE, STOP_ID = 67, 66


def answer(model, prompts, params, **arguments):
    with LLM(str(model), device="cpu", max_model_len=64, **arguments) as llm:
        return llm.generate(prompts, params, use_tqdm=False)


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        pytest.param(SMOL, [2], id="smol"),
        pytest.param(SMOL, [4], id="smol-4", marks=pytest.mark.slow),
        pytest.param("EleutherAI/pythia-160m", [5], id="pythia", marks=pytest.mark.slow),
    ],
)
def test_heads_need_not_divide(model, sizes):
    """vllm#11797"""
    params = [SamplingParams(temperature=t, seed=3, max_tokens=8) for t in (0, 0.8)]
    small = {"dtype": "float32", "max_num_seqs": 2, "max_num_batched_tokens": 16}
    small |= {"num_gpu_blocks_override": 8}

    def texts(size):
        prompts = ["The sky is blue because"] * 2
        outputs = answer(model, prompts, params, tensor_parallel_size=size, **small)
        return [output.outputs[0].text for output in outputs]

    assert [texts(size) for size in sizes] == [texts(1)] * len(sizes)


def save_talker(path, *, tied):
    """A Q8_0 model whose likeliest token is its last, which is its stop token."""
    metadata, tensors = files.tiny_llama(width=96, vocab_size=VOCAB_SIZE)
    embedding = tensors["token_embd.weight"]
    embedding[:, 0] = 4
    head = embedding if tied else np.random.default_rng(1).permutation(embedding)
    head[STOP_ID, 0] = 6
    tensors |= {} if tied else {"output.weight": head}
    metadata |= files.tiny_vocabulary(VOCAB_SIZE) | {"tokenizer.ggml.eos_token_id": STOP_ID}
    metadata["tokenizer.ggml.token_type"][STOP_ID] = TokenType.CONTROL.value
    return files.write(path, metadata, files.stored_as(tensors, Type.Q8_0))


@pytest.mark.parametrize("tied", [False, True])
def test_the_last_ids_of_a_gguf_have_their_logits_and_stop_the_text(tmp_path, tied):
    """vllm#7880"""
    path, prompt = save_talker(tmp_path / "model.gguf", tied=tied), [5, 40, STOP_ID, 9]
    prompts = [TokensPrompt(prompt_token_ids=prompt)]
    exact = {"dtype": "float32", "backend_options": {"quantize_activations": False}}

    def rows(size):
        params = SamplingParams(temperature=0, prompt_logprobs=-1)
        (output,) = answer(
            path, prompts, params, tensor_parallel_size=size, max_logprobs=-1, **exact
        )
        scored = output.prompt_logprobs[1:]
        return np.array([[row[token].logprob for token in range(VOCAB_SIZE)] for row in scored])

    assert np.abs(rows(2) - rows(1)).max() < 1e-3
    (output,) = answer(path, prompts, SamplingParams(seed=0), tensor_parallel_size=2)
    assert (output.outputs[0].finish_reason, output.outputs[0].token_ids) == ("stop", [STOP_ID])


@pytest.mark.parametrize(
    "name", ["phi3_v", *(pytest.param(name, marks=pytest.mark.slow) for name in ("phi3", "phimoe"))]
)
def test_phi_models_serve_on_eight_ranks(tmp_path, name):
    """vllm#8553"""
    folder, sizes = tmp_path / "Phi-3.5", {"max_position_embeddings": 4096}
    if sees := name == "phi3_v":
        save_phi3v(folder, **sizes)
        route, body = "/v1/chat/completions", {"messages": ask("What?", picture(90, 60))}
    else:
        save_tiny(folder, name, num_attention_heads=8, hidden_size=256, **sizes)
        route, body = "/v1/completions", {"prompt": list(range(3, 47))}
    greedy = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}

    flags = ["--tensor-parallel-size", 8, "--max-model-len", 4096, "--trust-remote-code"]
    flags += ["--dtype", "float32", *["--skip-tokenizer-init"] * (not sees)]
    flags += ["--max-num-batched-tokens", 128]  # each rank's warm-up runs that many
    with serve(folder, *flags) as server:
        reply = server.post(route, body | greedy | {"return_token_ids": True})
    assert reply.status == 200, reply.text

    small = {"max_num_batched_tokens": 128, "num_gpu_blocks_override": 32}
    with LLM(folder, device="cpu", dtype="float32", skip_tokenizer_init=not sees, **small) as llm:
        (prompt,) = body.values()
        (output,) = (llm.chat if sees else llm.generate)(prompt, SamplingParams(**greedy))
    assert reply.json()["choices"][0]["token_ids"] == list(output.outputs[0].token_ids)
