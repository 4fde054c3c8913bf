"""`--lora-modules`, through the real `openai` client, and the async engine under it."""

import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import openai
import pytest

from ferrule import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from ferrule.cli import main
from ferrule.server.adapters import served_adapters
from ferrule.server.args import ServerArgs
from tests.lora.adapters import assert_match_peft, changed, peft_rows, save_adapter
from tests.support.hub import PYTHIA_14M, model_folder
from tests.support.server import serve, wait_for

pytestmark = pytest.mark.xdist_group("lora")

PROMPT = list(range(100, 120))
FLAGS = ["--enable-lora", "--dtype", "float32", "--num-gpu-blocks-override", "160"]


@pytest.fixture(scope="module")
def pythia():
    return model_folder(PYTHIA_14M)


@pytest.fixture(scope="module")
def served(pythia, tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    names = ("sql", "poems", "gone")
    return {
        n: save_adapter(root / n, pythia, seed, lora_alpha=2) for seed, n in enumerate(names, 1)
    }


@pytest.fixture(scope="module")
def server(pythia, served):
    modules = [f"{name}={served[name].path}" for name in ("gone", "sql")]
    modules.append(json.dumps({"name": "poems", "path": served["poems"].path}))
    flags = ["--served-model-name", "base", "--chat-template", "{{ messages[0].content }}"]
    with serve(pythia, *FLAGS, *flags, "--max-cpu-loras", 1, "--lora-modules", *modules) as server:
        yield server


def assert_is_pefts(pythia, adapter, choice):
    rows = peft_rows(pythia, adapter, PROMPT + choice["token_ids"][:-1])[len(PROMPT) - 1 :]
    assert np.abs(rows.max(axis=1) - choice["logprobs"]["token_logprobs"]).max() < 0.01


def body(model, **fields):
    usual = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "logprobs": 0}
    return {"model": model, **usual, "return_token_ids": True, **fields}


def test_a_request_names_its_adapter_as_the_model(server, pythia, served):
    names = ["base", "sql", "poems", "sql"]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda n: server.post("/v1/completions", body(n)).json(), names))
    for name, reply in zip(names, replies, strict=True):
        assert reply["model"] == name
        assert_is_pefts(pythia, served.get(name), reply["choices"][0])
    assert len({reply["choices"][0]["logprobs"]["token_logprobs"][0] for reply in replies}) == 3


def test_chat_streams_from_an_adapter(server):
    asked = {"max_tokens": 8, "temperature": 0}
    messages = [{"role": "user", "content": "Once upon a"}]
    chunks = server.client.chat.completions.create(
        model="sql", messages=messages, stream=True, **asked
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    base, adapted = (
        server.client.completions.create(model=name, prompt="Once upon a", **asked).choices[0].text
        for name in ("base", "sql")
    )
    assert text == adapted != base


def test_the_list_of_models(server, served):
    cards = {card.id: (card.parent, card.root) for card in server.client.models.list()}
    assert list(cards) == ["base", "gone", "sql", "poems"]
    assert cards["sql"] == ("base", served["sql"].path)
    assert server.client.models.retrieve("poems").root == served["poems"].path


def test_an_unknown_or_lost_adapter_fails_its_own_request(server, served):
    with pytest.raises(openai.NotFoundError, match="'poems'"):
        server.client.completions.create(model="poem", prompt="Hi")
    shutil.rmtree(served["gone"].path)
    with pytest.raises(openai.BadRequestError, match=r"'gone'.*no such folder"):
        server.client.completions.create(model="gone", prompt="Hi")
    assert server.post("/v1/completions", body("sql")).status == 200


def test_an_adapter_that_is_saved_again_is_served_anew(server, pythia, served):
    before = server.post("/v1/completions", body("sql")).json()["choices"][0]
    save_adapter(Path(served["sql"].path), pythia, 7, lora_alpha=2)
    after = server.post("/v1/completions", body("sql")).json()["choices"][0]
    assert after["logprobs"] != before["logprobs"]
    assert_is_pefts(pythia, served["sql"], after)


def test_metrics_name_the_adapters_in_use(server):
    def shows(running, waiting):
        (labels,) = (s.labels for s in server.samples() if s.name == "vllm:lora_requests_info")
        names = {"running_lora_adapters": running, "waiting_lora_adapters": waiting}
        return labels == {"max_lora": "1", **names}

    long = {"max_tokens": 2000, "n": 32, "temperature": 1, "ignore_eos": True, "stream": True}
    with closing(server.begin("POST", "/v1/completions", body("sql", **long))):
        wait_for(lambda: shows("sql", ""))
        with closing(server.begin("POST", "/v1/completions", body("poems"))):
            wait_for(lambda: shows("sql", "poems"))
    wait_for(lambda: shows("", ""))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a"], "name=path"),
        (["=b"], "name=path"),
        (['{"name": "a"}'], "name=path"),
        (['{"name": "a", "path": "b", "rank": 1}'], "name=path"),
        (["a=b", "a=c"], "'a' is taken"),
        (["base=b"], "'base' is taken"),
    ],
)
def test_bad_modules_are_refused_before_the_model_loads(words, message):
    with pytest.raises(ValueError, match=message):
        served_adapters(AsyncEngineArgs("base", enable_lora=True), ServerArgs(lora_modules=words))


@pytest.mark.slow
def test_run_batch(pythia, served, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    line = {"method": "POST", "url": "/v1/completions"}
    lines = [line | {"custom_id": name, "body": body(name)} for name in ("sql", "unknown")]
    source.write_text("\n".join(map(json.dumps, lines)))
    words = ["run-batch", "-i", source, "-o", target, "--model", pythia, "--device", "cpu", *FLAGS]
    assert main([*map(str, words), "--lora-modules", f"sql={served['sql'].path}"]) == 0
    rows = {row["custom_id"]: row["response"] for row in map(json.loads, target.open())}
    assert_is_pefts(pythia, served["sql"], rows["sql"]["body"]["choices"][0])
    assert rows["unknown"]["status_code"] == 404


@pytest.mark.parametrize("num_replicas", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_async_engine(llama, adapters, tmp_path, num_replicas):
    params = SamplingParams(temperature=0, max_tokens=5, logprobs=-1, ignore_eos=True)

    async def last_output(index, adapter):
        prompt = {"prompt_token_ids": PROMPT}
        outputs = engine.generate(prompt, params, str(index), lora_request=adapter)
        return [output async for output in outputs][-1]

    async def run():
        assert await engine.add_lora(adapters[0])
        assert await engine.list_loras() == {1}
        batch = [changed(tmp_path, adapters[0], use_dora=True), None, *adapters]
        calls = (last_output(*each) for each in enumerate(batch))
        error, *outputs = await asyncio.gather(*calls, return_exceptions=True)
        assert "use_dora" in str(error)
        assert await engine.remove_lora(1)
        return [*outputs, await last_output(0, None), await last_output(0, adapters[0])]

    args = AsyncEngineArgs(
        str(llama),
        device="cpu",
        dtype="float32",
        skip_tokenizer_init=True,
        max_logprobs=-1,
        num_gpu_blocks_override=32,
        enable_lora=True,
        data_parallel_size=num_replicas,
    )
    with AsyncLLMEngine(args) as engine:
        *outputs, _, again = asyncio.run(run())
    assert_match_peft(llama, [*outputs, again])
