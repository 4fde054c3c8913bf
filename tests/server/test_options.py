"""One server with many flags, most of them from a config file."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import openai
import pytest

from ferrule.server.app import make_app
from ferrule.server.args import ServerArgs
from ferrule.server.page import PAGE_PATHS
from tests.support.server import serve
from tests.support.text import sentencepiece_tokenizer

pytestmark = pytest.mark.xdist_group("server_options")

HELLO = [{"role": "user", "content": "Hi"}]
CONFIG = """
model: {model}
load_format: dummy

api-key: [0123, second]
served-model-name: overridden
root-path: /proxy/
allowed-origins: '["https://a.example"]'
response-role: bot
default-chat-template-kwargs: {{ending: a, enable_thinking: null}}
trust-request-chat-template: true
enable-request-id-headers: true
enable-force-include-usage: true
enable-log-requests: true
max-log-len: 12
disable-log-stats: true
disable-uvicorn-access-log: true
"""


@pytest.fixture(scope="module")
def server(tiny_with_text, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "serve.yaml"
    config.write_text(CONFIG.format(model=tiny_with_text), encoding="utf-16", newline="\r\n")
    with serve("--config", config, "--served_model_name", "tiny", key="0123") as server:
        yield server


def chat(server, **fields):
    return server.post("/v1/chat/completions", {"messages": HELLO, "ignore_eos": True} | fields)


def test_every_route_but_the_probes_and_pages_needs_a_key(server):
    service = SimpleNamespace(args=ServerArgs(), engine=MagicMock())
    routes = [(m, route.path) for route in make_app(service, []).routes for m in route.methods]
    routes += [("GET", path) for path in ("/new", "/health/", "/health/../v1/models")]
    for prefix in ("", "/proxy"):
        for header in (None, "Bearer", "Bearer 83", "Bearer 01234", "Basic 0123", "Bearer é"):
            replies = {
                path: server.request(method, prefix + path, None, {"authorization": header})
                for method, path in routes
                if method != "HEAD"
            }
            open_paths = {path for path, reply in replies.items() if reply.status != 401}
            assert open_paths == {"/health", "/ping", "/metrics", *PAGE_PATHS}
        for header in ("Bearer 0123", "bearer second"):
            assert server.get(f"{prefix}/v1/models", {"authorization": header}).status == 200
    assert replies["/v1/models"].json() == {"error": "Unauthorized"}
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    assert "second" not in server.log()


def test_a_browsers_preflight_needs_no_key_but_the_right_origin(server):
    asking = {"authorization": None, "access-control-request-method": "POST"}
    statuses = [
        server.request("OPTIONS", "/v1/completions", None, asking | {"origin": origin}).status
        for origin in ("https://a.example", "https://b.example")
    ]
    assert statuses == [200, 403]


def test_bos_comes_once_unless_asked_for_twice(server):
    expected = sentencepiece_tokenizer().wrapped.apply_chat_template(HELLO, return_dict=False)
    for extra, token_ids in [({}, expected), ({"add_special_tokens": True}, [1, *expected])]:
        assert chat(server, return_token_ids=True, **extra).json()["prompt_token_ids"] == token_ids
        assert server.post("/tokenize", {"messages": HELLO} | extra).json()["tokens"] == token_ids
    assert expected.count(1) == 1


def test_the_models_defaults_fill_only_what_a_request_leaves_out(server):
    def samples(**fields):
        choices = chat(server, n=4, return_token_ids=True, **fields).json()["choices"]
        return {tuple(choice["token_ids"]) for choice in choices}

    assert [len(token_ids) for token_ids in samples()] == [5]  # top_k is 1
    assert [len(token_ids) for token_ids in samples(max_tokens=9, top_k=0)] == [9] * 4
    completion = server.post("/v1/completions", {"prompt": "Hi", "ignore_eos": True})
    assert completion.json()["usage"]["completion_tokens"] == 16


def test_a_requests_template_gets_its_variables_and_runs_sandboxed(server):
    def rendered(template, **fields):
        reply = server.post("/tokenize", {"messages": HELLO, "chat_template": template} | fields)
        return server.post("/detokenize", reply.json()).json().get("prompt") or reply.text

    assert rendered("Hi{{ ending }}") == "Hia"
    assert rendered("Hi{{ ending }}", chat_template_kwargs={"ending": "b"}) == "Hib"
    assert "SecurityError" in rendered("{{ messages.__class__.__mro__ }}")


def test_reasoning_effort_switches_thinking_unless_the_request_has(server):
    def thinks(**fields):
        body = {"messages": HELLO, "chat_template": "{{ enable_thinking }}"} | fields
        return server.post("/detokenize", server.post("/tokenize", body).json()).json()["prompt"]

    assert [thinks(reasoning_effort=x) for x in (None, "none", "low")] == ["None", "False", "True"]
    assert thinks(reasoning_effort="none", chat_template_kwargs={"enable_thinking": 1}) == "1"
    assert "one of 'none', 'minimal'" in chat(server, reasoning_effort="nome").text


def test_a_stream_has_the_role_the_usage_and_the_request_id(server):
    reply = chat(server, stream=True)
    first, *_, last = chunks = reply.events()
    assert first["choices"][0]["delta"]["role"] == "bot"
    assert all("usage" in chunk for chunk in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 5)
    assert (last["model"], last["id"]) == ("tiny", reply.headers["x-request-id"])


def test_a_logged_prompt_is_cut_and_stays_on_its_line(server):
    server.post("/v1/completions", {"prompt": "Hi\nERROR fake line", "request_id": "a\nb"})
    assert r"Request 'cmpl-a\nb': prompt 'Hi\nERROR fak', Sampling" in server.log()
    assert '"POST /v1' not in server.log()


def test_without_statistics_routers_still_get_their_gauges(server):
    names = {sample.name for sample in server.samples()}
    assert {"vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"} <= names
    assert "vllm:time_to_first_token_seconds_count" not in names
