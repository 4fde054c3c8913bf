"""The routes that change a server's engine."""

import pytest
import torch

from ferrule.server.args import ServerArgs
from ferrule.server.training import ROUTES
from tests.lora.adapters import save_adapter
from tests.support.server import serve
from tests.training.policies import PROMPTS

KEY = "a-key"
SIZES = ["--skip-tokenizer-init", "--dtype=float32", "--max-model-len=128"]


@pytest.fixture(scope="module")
def server(old):
    flags = ["--enable-training-routes", f"--api-key={KEY}", "--enable-lora"]
    with serve(old.folder, *SIZES, *flags, key=KEY) as server:
        yield server


def logprobs(server, model=None):
    body = {"prompt": PROMPTS[0]["prompt_token_ids"], "max_tokens": 3, "temperature": 0}
    body |= {"model": model, "logprobs": 0, "return_tokens_as_token_ids": True}
    reply = server.post("/v1/completions", body)
    return (
        reply.json()["choices"][0]["logprobs"]["token_logprobs"]
        if reply.status == 200
        else reply.status
    )


def best(answers):
    return pytest.approx([max(row.values()) for row in answers[:3]], abs=1e-5)


def test_they_need_a_key():
    with pytest.raises(ValueError, match="pass --api-key"):
        ServerArgs(enable_training_routes=True)


@pytest.mark.slow
def test_they_are_off_by_default(old):
    with serve(old.folder, *SIZES) as server:
        for path, (method, _, _) in ROUTES.items():
            reply = server.request(method, path)
            assert (reply.status, "--enable-training-routes" in reply.text) == (404, True)


def test_none_answers_without_the_key(server):
    for path, (method, _, _) in ROUTES.items():
        assert server.request(method, path, headers={"authorization": None}).status == 401


def test_a_round_of_training(server, old, new, expected):
    assert logprobs(server) == best(expected[old])
    assert server.post("/sleep?level=2", None).json() == {"is_sleeping": True}
    assert server.post("/wake_up?tags=weights&tags=kv_cache", None).json() == {"is_sleeping": False}
    assert logprobs(server) == 503
    assert server.post("/pause?mode=keep", None).status == 200
    assert server.get("/is_paused").json() == {"is_paused": True}
    reply = server.post("/update_weights_from_disk", {"model_path": str(new.folder)})
    assert reply.json() == {"success": True, "weight_version": 1}
    assert server.post("/resume", None).status == 200
    assert logprobs(server) == best(expected[new])
    assert server.post("/reset_prefix_cache", None).json() == {"success": True}
    assert server.get("/get_world_size").json() == {"world_size": 1}
    assert "/wake_up" in server.get("/openapi.json").json()["paths"]


def test_bad_input_changes_nothing(server, old, tmp_path):
    torch.save(old.tensors, tmp_path / "pytorch_model.bin")
    before = logprobs(server)
    for path, body, problem in [
        ("/update_weights_from_disk", {"model_path": str(tmp_path)}, "has no model.safetensors"),
        ("/update_weights_from_disk", {"model_path": str(tmp_path / "absent")}, "is no folder"),
        ("/update_weights_from_disk", {}, "model_path"),
        ("/update_weights_from_disk", [], "a JSON object"),
        ("/sleep?level=3", None, "at most 2"),
        ("/pause?mode=soon", None, "one of 'abort'"),
        ("/wake_up?tag=weights", None, "unknown field"),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(tmp_path)}, "a folder with"),
    ]:
        reply = server.post(path, body)
        assert (reply.status, problem in reply.text) == (400, True), reply.text
    assert logprobs(server) == before


@pytest.mark.slow
def test_adapters_come_and_go(server, old, tmp_path):
    def load(name, adapter, **more):
        body = {"lora_name": name, "lora_path": adapter.path, **more}
        return server.post("/v1/load_lora_adapter", body).status

    def names():
        return [card["id"] for card in server.get("/v1/models").json()["data"]][1:]

    first, second = (save_adapter(tmp_path / str(seed), old.folder, seed) for seed in (1, 2))
    assert (load("a", first), load("b", second), names()) == (200, 200, ["a", "b"])
    assert logprobs(server) != logprobs(server, "a") != logprobs(server, "b")
    assert (load("a", second), load(server.model, second, load_inplace=True)) == (400, 400)
    assert load("a", second, load_inplace=True) == 200
    assert logprobs(server, "a") == pytest.approx(logprobs(server, "b"), abs=1e-5)
    unloads = [server.post("/v1/unload_lora_adapter", {"lora_name": "a"}).status for _ in range(2)]
    assert (unloads, names(), logprobs(server, "a")) == ([200, 404], ["b"], 404)
