"""A base model, checked against transformers."""

import json

import openai
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ferrule
from tests.support.hub import PYTHIA_14M, model_folder
from tests.support.server import serve

pytestmark = pytest.mark.xdist_group("server_completions")

PROMPTS = ["The capital of France is", "Once upon a time, in a land far away, there"]


@pytest.fixture(scope="module")
def server():
    flags = ["--dtype", "float32", "--max_model_len=256", "--enable-prompt-tokens-details"]
    flags += ["--num-gpu-blocks-override", 12, "--served-model-name", "base", "org/alias"]
    flags += ["--max-stop-strings", 64, "--max-stop-length", 1024, "--max-bad-words", 1024]
    with serve(model_folder(PYTHIA_14M), *flags) as server:
        yield server


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(model_folder(PYTHIA_14M))


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(model_folder(PYTHIA_14M), dtype=torch.float32)


def complete(server, prompt="Hi", **options):
    return server.client.completions.create(model="base", prompt=prompt, **options)


def test_completions_equal_transformers_text(server, tokenizer, reference):
    ids = tokenizer(PROMPTS).input_ids
    outputs = [
        reference.generate(torch.tensor([i]), max_new_tokens=16, do_sample=False) for i in ids
    ]
    expected = [tokenizer.decode(out[0, len(i) :]) for i, out in zip(ids, outputs, strict=True)]
    for prompt, texts in [(PROMPTS, expected), (ids, expected), (ids[0], expected[:1])]:
        reply = complete(server, prompt, temperature=0)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids[0]), 16)


def test_echo_with_no_new_tokens_scores_the_prompt(server, tokenizer, reference):
    ids = tokenizer.encode(PROMPTS[1])
    with torch.no_grad():
        expected = reference(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    reply = complete(server, ids, echo=True, max_tokens=0, logprobs=1)
    (choice,) = reply.choices
    scores = choice.logprobs
    assert (choice.text, choice.finish_reason) == (PROMPTS[1], "length")
    assert reply.usage.completion_tokens == 0
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    own = expected[range(len(ids) - 1), ids[1:]].tolist()
    assert scores.token_logprobs[1:] == pytest.approx(own, abs=5e-3)
    best = [max(top.values()) for top in scores.top_logprobs[1:]]
    assert best == pytest.approx(expected.amax(-1).tolist(), abs=5e-3)
    assert all(map(choice.text.startswith, scores.tokens, scores.text_offset))

    listed = complete(server, ids, extra_body={"prompt_logprobs": 0}).choices[0].prompt_logprobs
    values = [each[str(i)]["logprob"] for i, each in zip(ids[1:], listed[1:], strict=True)]
    assert [listed[0], *values] == scores.token_logprobs


def test_offsets_count_a_character_once_however_many_tokens_it_takes(server):
    scores = complete(server, "龘🦜 and é", echo=True, max_tokens=0, logprobs=0).choices[0].logprobs
    assert len(scores.tokens) > 4
    assert (scores.tokens[-2:], scores.text_offset[-2:]) == ([" and", " é"], [2, 6])


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 3, "logprobs": 2, "stop": ["e ", "the"]},
        {"n": 2, "logprobs": 0, "echo": True},
        {"logprobs": 1, "echo": True, "max_tokens": 0},
        {"stop": " a", "include_stop_str_in_output": True, "min_tokens": 3, "max_tokens": 40},
    ],
)
def test_streams_join_to_the_whole_reply(server, fields):
    body = {"prompt": PROMPTS, "seed": 5, "return_token_ids": True} | fields
    whole = server.post("/v1/completions", body).json()
    usage = {"include_usage": True, "continuous_usage_stats": True}
    streamed = server.post("/v1/completions", body | {"stream": True, "stream_options": usage})
    *chunks, last = streamed.events()
    choices = {}
    for chunk in chunks:
        (piece,) = chunk["choices"]
        choice = choices.setdefault(piece["index"], piece)
        if choice is not piece:
            assert choice["finish_reason"] is None
            for key in ("text", "token_ids"):
                choice[key] += piece[key]
            for key in piece["logprobs"] or ():
                choice["logprobs"][key] += piece["logprobs"][key]
            choice |= {key: piece[key] for key in ("finish_reason", "stop_reason")}
        assert chunk["usage"]["completion_tokens"] == len(choice["token_ids"])
    assert [choices[index] for index in sorted(choices)] == whole["choices"]
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert streamed.headers["content-type"].startswith("text/event-stream")
    server.wait_until_idle()


def test_chat_with_a_base_model_is_refused_and_start_up_warns_once(server):
    with pytest.raises(openai.BadRequestError, match=r"/v1/completions.*--chat-template"):
        server.client.chat.completions.create(model="base", messages=[{"role": "user"}])
    assert server.log().count("will be refused: this model has no chat template") == 1
    assert "POST /v1/chat/completions got 400: this model has no chat template" in server.log()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": [""]}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": ["Hi", []]}, "empty"),
        ({"prompt": [-1]}, "0 to 50303"),
        ({"prompt": [1, "a"]}, "'a' at index 1"),
        ({"prompt": ["a", None]}, "prompt"),
        ({"prompt": [5] * 256}, "maximum context length is 256"),
        ({"prompt": ["Hi", [5] * 200]}, "cannot fit the KV cache"),
        ({"max_tokens": 0}, "at least 1"),
        ({"suffix": "end"}, "suffix"),
        ({"stop": ["a"] * 65}, "--max-stop-strings"),
        ({"stop": "a" * 1025}, "--max-stop-length"),
        ({"bad_words": ["a"] * 1025}, "--max-bad-words"),
        ({"n": 9000, "prompt": PROMPTS}, "--max-n"),
        ({"n": 9000, "prompt": [5] * 99, "echo": True, "logprobs": 9}, "--max-request-bytes"),
        ({"request_id": "a" * 257}, "256 characters"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_a_400_and_harms_no_other(server, fields, words, stream):
    with pytest.raises(openai.BadRequestError, match=words):
        complete(server, stream=stream, extra_body=fields)
    assert complete(server, max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b"{}", "prompt"),
        (b'{"prompt": "a", "max_tokens": "many"}', "max_tokens"),
        (b"[" * 100_000, "--max-json-depth"),
        (b"[" + b"[]," * 2**21 + b"0]", "--max-json-values"),
    ],
    ids=range(10),
)
def test_a_malformed_body_is_a_400(server, data, words):
    reply = server.post("/v1/completions", data)
    error = reply.json()["error"]
    assert (reply.status, error["type"], error["code"]) == (400, "Bad Request", 400)
    assert words in error["message"]


def test_a_token_that_cannot_be_sampled_is_an_error(server):
    fields = {"allowed_token_ids": [7], "stop_token_ids": [7], "min_tokens": 1}
    with pytest.raises(openai.BadRequestError, match="forbidden by min_tokens"):
        complete(server, stream=True, extra_body=fields)
    fields = {"allowed_token_ids": [7], "structured_outputs": {"choice": ["yes"]}}
    with pytest.raises(openai.InternalServerError, match="no token could be sampled"):
        complete(server, extra_body=fields)
    with pytest.raises(openai.APIError, match="no token could be sampled"):
        list(complete(server, stream=True, extra_body=fields))


def test_truncation_bias_ids_and_the_prefix_cache(server):
    ids = list(range(300, 600))
    extra = {"truncate_prompt_tokens": 40, "return_token_ids": True, "request_id": "mine"}
    replies = [
        complete(server, ids, max_tokens=2, logit_bias={"9": 1e40}, extra_body=extra | salt)
        for salt in ({}, {}, {"cache_salt": "other"})
    ]
    assert [r.usage.prompt_tokens_details.cached_tokens for r in replies] == [0, 32, 0]
    (choice,) = replies[0].choices
    assert (replies[0].id, choice.prompt_token_ids) == ("cmpl-mine", ids[-40:])
    assert choice.token_ids == [9, 9]
    assert complete(server, extra_headers={"X-Request-Id": "theirs"}).id == "cmpl-theirs"


def test_models_probes_and_unknown_routes(server):
    cards = server.client.models.list().data
    assert [(c.id, c.max_model_len, c.parent) for c in cards] == [
        ("base", 256, None),
        ("org/alias", 256, None),
    ]
    assert server.client.models.retrieve("org/alias").root == str(model_folder(PYTHIA_14M))
    with pytest.raises(openai.NotFoundError, match="this server has 'base', 'org/alias'"):
        server.client.completions.create(model="other", prompt="Hi")
    with pytest.raises(openai.NotFoundError, match="does not support embeddings"):
        server.client.embeddings.create(model="base", input="Hi")
    assert [server.get(path)[::2] for path in ("/health", "/ping")] == [(200, "")] * 2
    assert server.get("/version").json() == {"version": ferrule.__version__}
    assert server.get("/v1/completions").json()["error"]["code"] == 405
    with_bom = json.dumps({"prompt": "Hi"}).encode("utf-8-sig")
    assert server.post("/tokenize", with_bom).json()["count"] == 1


@pytest.mark.parametrize("stream", [False, True])
def test_metrics_count_what_was_served(server, stream):
    growth = {
        "prompt_tokens_total": 3,
        "prefix_cache_queries_total": 3,
        "prefix_cache_hits_total": 0,
        "num_preemptions_total": 0,
        "generation_tokens_total": 10,
        "request_success_total": 2,
        "request_prompt_tokens_sum": 3,
        "request_generation_tokens_sum": 10,
        "request_max_num_generation_tokens_sum": 5,
        "inter_token_latency_seconds_count": 8,
        "time_to_first_token_seconds_count": 1,
        "e2e_request_latency_seconds_count": 1,
        "request_time_per_output_token_seconds_count": 1,
        "kv_cache_usage_perc": 0,
    } | {f"request_{x}_time_seconds_count": 1 for x in ("queue", "prefill", "decode", "inference")}

    def read():
        ours = [s for s in server.samples() if s.labels.get("model_name") == "base"]
        assert {sample.labels["engine"] for sample in ours} == {"0"}
        return {name: sum(s.value for s in ours if s.name == f"vllm:{name}") for name in growth}

    server.wait_until_idle()
    before = read()
    body = {"prompt": [5, 6, 7], "n": 2, "max_tokens": 5, "ignore_eos": True, "stream": stream}
    server.post("/v1/completions", body)
    assert {name: value - before[name] for name, value in read().items()} == growth
    assert server.metric("vllm:request_success_total", finished_reason="length") >= 2
    sizes = {"block_size": "16", "num_gpu_blocks": "12", "kv_cache_size_tokens": "192"}
    assert server.metric("vllm:cache_config_info", **sizes) == 1


def test_the_front_end_listens_on_loopback_and_holds_no_torch(server):
    front_end = psutil.Process(server.process.pid)
    listening = [c.laddr.ip for c in front_end.net_connections() if c.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    assert not any("libtorch" in mapping.path for mapping in front_end.memory_maps())
    children = server.children()  # the engine, and llguidance's if an earlier test had a grammar
    assert children
    assert not any(child.net_connections() for child in children)
