"""The main job with published weights, through the commands and the client that users have."""

import asyncio
import subprocess
import sys

import pytest

from benchmarks.gpu import fp8_loss
from ferrule.backend import Options
from ferrule.worker.cache_check import MAX_PERPLEXITY_RISE
from ferrule.worker.discovery import create_backend
from tests.support.hub import SMOL, model_folder
from tests.support.server import serve

pytestmark = [pytest.mark.slow, pytest.mark.on_device, pytest.mark.devices("cpu")]

QUESTION, ANSWER = "What is the capital of France?", "Paris"
SHARING = ("--gpu-memory-utilization=0.06", "--max-model-len=2048", "--max-num-seqs=32")


@pytest.fixture
def model(request):
    return str(request.config.getoption("--model") or model_folder(SMOL))


def ferrule(*words):
    done = subprocess.run([sys.executable, "-m", "ferrule", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.mark.whole_gpu
def test_generate_with_default_settings(model, device, record_property):
    text = ferrule("generate", "--model", model, "--device", device, "--temperature=0", QUESTION)
    record_property("measured", f"ferrule generate on {device}: {text!r}")
    assert ANSWER in text


def test_verify(model, device, record_property):
    report = ferrule("verify", model, "--device", device, *SHARING * (device != "cpu"))
    record_property("measured", f"ferrule verify on {device}:\n{report}")


def test_explain_with_a_profile(model, device):
    sizes = "--batch-size=4", "--context-len=64", *SHARING * (device != "cpu")
    assert "matmul" in ferrule("explain", "--model", model, "--device", device, "--profile", *sizes)


def test_serve_to_the_openai_client(model, device, record_property):
    async def streamed(client, **request):
        chunks = await client.chat.completions.create(**request, stream=True)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    async def together(server, request):
        async with server.async_client() as client:
            return await asyncio.gather(*(streamed(client, **request) for _ in range(12)))

    with serve(model, "--device", device, *SHARING * (device != "cpu")) as server:
        messages = [{"role": "user", "content": QUESTION}]
        request = {"model": server.model, "messages": messages, "temperature": 0, "max_tokens": 32}
        (choice,) = server.client.chat.completions.create(**request).choices
        texts = [choice.message.content, *asyncio.run(together(server, request))]
        assert server.metric("ferrule:late_compilations_total") == 0
    record_property("measured", f"ferrule serve on {device}, alone and 12 at once: {set(texts)}")
    assert all(ANSWER in text for text in texts)


@pytest.mark.parametrize("setting", ["FP8 weights", "FP8 cache"])
def test_fp8_keeps_the_perplexity(model, device, record_property, setting):
    _, backend = create_backend(device, Options())
    backend.close()
    if "fp8_cache" not in backend.features:
        pytest.skip(f"{device} has no FP8 here")
    exact, rounded = (
        fp8_loss.score(model, device=device, dtype="bfloat16", **options)
        for options in ({}, fp8_loss.SETTINGS[setting])
    )
    line = fp8_loss.describe(setting, rounded, exact)
    record_property("measured", f"{line}   (bfloat16: {fp8_loss.perplexity(exact):.2f})")
    assert fp8_loss.perplexity(rounded) <= (1 + MAX_PERPLEXITY_RISE) * fp8_loss.perplexity(exact)
