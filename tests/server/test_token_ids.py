"""Rendering a chat and generating from its ids give what Chat Completions does in one call."""

import pytest

from tests.support.server import serve

CHAT, RENDER, GENERATE = (
    "/v1/chat/completions",
    "/v1/chat/completions/render",
    "/inference/v1/generate",
)
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def server(tiny_with_text):
    with serve(tiny_with_text, "--load-format=dummy", "--dtype=float32") as server:
        yield server


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"n": 3, "seed": 1, "top_k": 0, "max_tokens": 7, "logprobs": True, "top_logprobs": 2},
        {"guided_regex": "[ab]{2}", "temperature": 0},
    ],
    ids=str,
)
def test_the_two_steps_equal_a_chat(server, fields):
    as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    chat = server.post(CHAT, HELLO | fields | as_ids).json()
    rendered = server.post(RENDER, HELLO | fields).json()
    assert (rendered["token_ids"], rendered["features"]) == (chat["prompt_token_ids"], None)
    reply = server.post(GENERATE, rendered).json()
    assert (reply["request_id"], reply["usage"]) == (rendered["request_id"], chat["usage"])
    for ours, theirs in zip(reply["choices"], chat["choices"], strict=True):
        for key in ("index", "token_ids", "finish_reason"):
            assert ours[key] == theirs[key]
        if "logprobs" in fields:
            expected = pytest.approx(logprobs(theirs, lambda x: int(x["token"][9:])), abs=1e-4)
            assert logprobs(ours, lambda x: x["token_id"]) == expected


def logprobs(choice, token_id):
    return {
        (position, place, token_id(each)): each["logprob"]
        for position, entry in enumerate(choice["logprobs"]["content"])
        for place, each in enumerate([entry, *entry["top_logprobs"]])
    }


def test_a_stream(server):
    body = {"token_ids": [3, 4], "sampling_params": {"output_kind": 2}, "return_token_ids": True}
    (whole,) = server.post(GENERATE, body).json()["choices"]
    first, *chunks = server.post(GENERATE, body | {"stream": True}).events()
    assert first["prompt_token_ids"] == [3, 4]
    assert [x for chunk in chunks for x in chunk["choices"][0]["token_ids"]] == whole["token_ids"]


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"token_ids": [10**6]}, "token ids are the integers"),
        ({"token_ids": []}, "empty"),
        ({"sampling_params": {"temperature": 9}}, "temperature"),
        ({"sampling_params": {"temperatur": 1}}, "did you mean"),
        ({"sampling_params": {"max_tokens": 0}}, "max_tokens"),
        ({"sampling_params": {"n": 16000, "logprobs": 20, "max_tokens": 50}}, "would cost"),
        ({"output_mode": "text"}, "output_mode"),
        ({"features": {"kwargs_data": {"image": ["data:,"]}}}, "takes only text"),
    ],
    ids=str,
)
def test_refusals(server, fields, problem):
    reply = server.post(GENERATE, {"token_ids": [3]} | fields)
    assert (reply.status, problem in reply.text) == (400, True), reply.text
