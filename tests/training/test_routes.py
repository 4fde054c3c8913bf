"""The routes that change a server's engine."""

from base64 import b64encode

import pytest
import torch

from ferrule.server.args import ServerArgs
from ferrule.server.training import ROUTES
from tests.lora.adapters import save_adapter
from tests.support.server import serve
from tests.training.policies import PROMPTS

KEY, HUB_TOKEN = "a-key", "hf_secret"
SIZES = ["--skip-tokenizer-init", "--dtype=float32", "--max-model-len=128"]


@pytest.fixture(scope="module")
def server(old):
    flags = ["--enable-training-routes", f"--api-key={KEY}", "--enable-lora"]
    flags.append(f"--hf-token={HUB_TOKEN}")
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
    with pytest.raises(ValueError, match="needs --enable-training-routes"):
        ServerArgs(weight_transfer_config={"backend": "gloo"}, api_key=[KEY])
    with pytest.raises(ValueError, match="needs 'packing'"):
        ServerArgs(weight_transfer_config={"backend": "nccl"})


@pytest.mark.slow
def test_they_are_off_by_default(old):
    with serve(old.folder, *SIZES) as server:
        for path, (method, _, _) in ROUTES.items():
            reply = server.request(method, path)
            assert (reply.status, "--enable-training-routes" in reply.text) == (404, True)


def test_none_answers_without_the_key(server):
    for path, (method, _, _) in ROUTES.items():
        assert server.request(method, path, headers={"authorization": None}).status == 401


def test_a_key_may_be_the_password_in_a_url(server):
    for credentials, status in [(f"any:{KEY}", 200), (f"{KEY}:", 401), (KEY, 401)]:
        header = {"authorization": f"Basic {b64encode(credentials.encode()).decode()}"}
        assert server.get("/is_paused", header).status == status


def test_a_password_is_of_no_use_to_a_foreign_page_and_stays_out_of_the_log(server):
    """A browser keeps and sends a password only if it is challenged for one."""
    refusal = server.get("/is_paused", {"authorization": None})
    assert refusal.headers["www-authenticate"] == "Bearer"
    token = b64encode(f"any:{KEY}".encode()).decode()
    headers = {"authorization": f"Basic {token}", "origin": "https://page.example"}
    for path, (method, _, _) in ROUTES.items():
        assert server.request(method, path, headers=headers).status == 403
    assert not any(secret in server.log() for secret in (KEY, token))


def test_server_info_has_what_trl_reads_and_no_secret(server, old):
    reply = server.get("/server_info?config_format=json")
    config = reply.json()["vllm_config"]
    wanted = {"dtype": "torch.float32", "quantization": None, "logprobs_mode": "raw_logprobs"}
    assert (wanted | {"return_sampling_mask": False}).items() <= config["model_config"].items()
    assert config["lora_config"] == {"max_loras": 1, "max_lora_rank": 16}
    assert config["parallel_config"]["data_parallel_size"] == 1
    assert config["weight_transfer_config"] is None
    assert not [x for x in (KEY, HUB_TOKEN, old.folder.name) if x in reply.text]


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
    for cache in ("prefix", "encoder"):
        assert server.post(f"/reset_{cache}_cache", None).json() == {"success": True}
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
    reply = server.post("/start_weight_update", {})
    assert (reply.status, "--weight-transfer-config" in reply.text) == (404, True)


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
