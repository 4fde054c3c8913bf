"""The routes of pooling models, on a real server and in `run-batch`."""

import asyncio
import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch

from ferrule import AsyncEngineArgs, AsyncLLMEngine, PoolingParams
from ferrule.cli import main
from ferrule.frontend.output_stream import EngineDeadError
from tests.pooling import tiny
from tests.pooling.tiny import TEXTS, unit
from tests.support.server import serve, wait_for

LONG = "x" * 200


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = tiny.save(folder := tmp_path_factory.mktemp("bert"), "bert")
    tiny.write_modules(folder, ("Pooling", {"pooling_mode": "mean"}), ("Normalize", None))
    return folder, np.stack([tiny.forward(model, text).mean(0) for text in TEXTS])


@pytest.fixture(scope="module")
def server(saved):
    flags = ["--dtype=float32", "--max-num-batched-tokens=64", "--max-request-bytes=100000000"]
    with serve(saved[0], *flags, "--served-model-name=tiny", "--api-key=k", key="k") as server:
        yield server


def vectors(reply):
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data])


def test_embeddings_through_openais_client(server, saved):
    create, means = server.client.embeddings.create, saved[1]
    reply = create(model="tiny", input=TEXTS * 9)
    np.testing.assert_allclose(vectors(reply), unit(np.tile(means, (9, 1))), atol=1e-5)
    assert reply.usage.prompt_tokens == 9 * sum(len(text.encode()) + 2 for text in TEXTS) - 9 * 7
    assert np.array_equal(
        vectors(create(model="tiny", input=TEXTS * 9, encoding_format="float")), vectors(reply)
    )
    short = vectors(create(model="tiny", input=TEXTS[0], dimensions=8))
    np.testing.assert_allclose(short, unit(means[:1, :8]), atol=1e-5)


def test_requests_that_share_steps_get_their_own_answers(server, saved):
    def ask(index):
        if index % 3 == 0:
            return server.post("/v1/embeddings", {"input": ["fine", LONG]}).status == 400
        (entry,) = server.post("/v1/embeddings", {"input": TEXTS[index % 7]}).json()["data"]
        return np.allclose(entry["embedding"], unit(saved[1][index % 7]), atol=1e-5)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(ask, range(40)))


def test_token_ids_are_refused_only_where_langchain_sends_them(server, saved):
    ids = tiny.tokenizer().encode(TEXTS[0])
    for given in (ids, [ids], ["a", ids], [{"prompt_token_ids": ids}]):
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            server.client.embeddings.create(model="tiny", input=given)
    body = {"input": ids, "use_activation": False, "encoding_format": "base64", "endianness": "big"}
    (entry,) = server.post("/pooling", body).json()["data"]
    np.testing.assert_allclose(
        np.frombuffer(base64.b64decode(entry["data"]), ">f4"), saved[1][0], atol=1e-4
    )


@pytest.mark.slow
def test_a_flag_lets_token_ids_in(saved):
    ids = tiny.tokenizer().encode(TEXTS[0])
    with serve(saved[0], "--dtype=float32", "--allow-embedding-token-ids") as server:
        for given in (ids, [ids]):
            (entry,) = server.post("/v1/embeddings", {"input": given}).json()["data"]
            np.testing.assert_allclose(entry["embedding"], unit(saved[1][0]), atol=1e-5)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_an_embedder_reranks_by_cosine(server, saved, path):
    cosines = unit(saved[1]) @ unit(saved[1][2])
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    results = server.post(path, {"query": TEXTS[2], "documents": documents, "top_n": 3}).json()[
        "results"
    ]
    assert [each["index"] for each in results] == list(np.argsort(-cosines)[:3])
    assert results[0]["document"] == {"text": TEXTS[2]}
    np.testing.assert_allclose(
        [x["relevance_score"] for x in results], -np.sort(-cosines)[:3], atol=1e-5
    )


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, 400, "input[1] ('xxx"),
        (
            "/v1/embeddings",
            {"input": LONG},
            400,
            "202 tokens, and the maximum context length is 128",
        ),
        (
            "/v1/embeddings",
            {"input": LONG, "truncate_prompt_tokens": -1},
            200,
            '"total_tokens":128',
        ),
        ("/v1/embeddings", {"input": []}, 400, "input is an empty list"),
        ("/v1/embeddings", {"input": ["a", None]}, 400, "input[1] must be a string"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, 400, "dimensions must be at least 1"),
        ("/v1/embeddings", {"input": "a", "dimension": 8}, 400, "did you mean 'dimensions'"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "x"}, 400, "one of 'float', 'base64'"),
        ("/v1/embeddings", {"input": "a", "model": "other"}, 404, "does not exist"),
        ("/v1/embeddings", {"input": [""] * 20_000}, 400, "--max-queued-requests"),
        ("/v1/embeddings", {"input": "a" * 10**6}, 400, "--max-request-bytes"),
        ("/v2/rerank", {"query": "a", "documents": [LONG]}, 400, "documents[0]"),
        ("/v2/rerank", {"query": "a", "documents": [LONG], "max_tokens_per_doc": 9}, 200, ":14}"),
        ("/v2/rerank", {"query": "a", "documents": [{}]}, 400, "documents[0] must be a string"),
        ("/v2/rerank", {"query": "a", "documents": []}, 200, '"results":[]'),
        ("/score", {"text_1": "a"}, 400, "needs one of documents"),
        ("/classify", {"input": "a"}, 400, "is 'embed', not 'classify'"),
        ("/v1/completions", {"prompt": "a"}, 404, "is a pooling model, and generates no text"),
        ("/v1/chat/completions", {}, 404, "generates no text"),
        ("/tokenize", {"prompt": "a"}, 200, '"count":3'),
    ],
    ids=lambda value: str(value)[:40],
)
def test_limits_and_refusals(server, path, body, status, message):
    reply = server.post(path, body)
    assert (reply.status, message in reply.text) == (status, True), reply.text[:400]


def test_a_request_is_counted_and_timed(server):
    before = server.metric("vllm:e2e_request_latency_seconds_count")
    assert server.post("/v1/embeddings", {"input": TEXTS * 9}).status == 200
    assert server.post("/v1/embeddings", {"input": LONG}).status == 400
    assert server.metric("vllm:e2e_request_latency_seconds_count") == before + 1


def test_every_route_needs_the_key(server):
    for path in ("/v1/embeddings", "/v2/rerank", "/rerank", "/score", "/classify", "/pooling"):
        assert server.post(path, {}, {"authorization": None}).status == 401


def test_a_client_that_leaves_stops_its_work(server):
    def num_tokens():
        return server.metric("vllm:prompt_tokens_total")

    before = num_tokens()
    connection = server.begin("POST", "/v1/embeddings", {"input": ["y" * 120] * 12_000})
    wait_for(lambda: num_tokens() > before)
    connection.close()
    server.wait_until_idle()
    assert server.post("/v1/embeddings", {"input": "a"}).status == 200
    assert num_tokens() - before < 122 * 12_000 / 2


def test_a_batch_file_is_classified_and_reranked(tmp_path):
    labels = {"id2label": {0: "relevant"}}
    model = tiny.save(folder := tmp_path / "model", "bert", "ForSequenceClassification", **labels)
    bodies = {
        "/classify": {"input": ["good", "bad"]},
        "/score": {"queries": "why?", "documents": ["good", "bad"]},
        "/v1/rerank": {"query": "why?", "documents": ["good", "bad"], "return_documents": False},
        "/v1/embeddings": {"input": "good"},
    }
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = ({"custom_id": url, "url": url, "body": body} for url, body in bodies.items())
    source.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    words = ["-i", source, "-o", target, "--model", folder, "--dtype=float32", "--device=cpu"]
    assert main(["run-batch", *map(str, words)]) == 0
    classes, scores, ranking, refusal = (
        json.loads(line)["response"]["body"] for line in target.read_text().splitlines()
    )

    def expected(*query):
        logits = [tiny.forward(model, *query, text)[0] for text in ("good", "bad")]
        return pytest.approx(torch.tensor(logits).sigmoid().tolist(), abs=1e-5)

    assert [each["probs"][0] for each in classes["data"]] == expected()
    assert classes["data"][1] | {"probs": 0} == {
        "index": 1,
        "label": "relevant",
        "probs": 0,
        "num_classes": 1,
    }
    listed = [each["score"] for each in scores["data"]]
    assert listed == expected("why?")
    best = int(np.argmax(listed))
    assert ranking["results"][0] == {"index": best, "relevance_score": listed[best]}
    assert "use classify" in refusal["error"]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("num_replicas", [1, 2])
def test_the_async_engine_encodes_until_it_is_shut_down(saved, num_replicas):
    async def encode(engine, text):
        return [each.outputs.array async for each in engine.encode(text, PoolingParams(), text)]

    async def run(engine):
        got = await asyncio.gather(*(encode(engine, text) for text in TEXTS))
        np.testing.assert_allclose(np.concatenate(got), unit(saved[1]), atol=1e-5)
        waiting = asyncio.create_task(encode(engine, "late"))
        await asyncio.sleep(0)
        engine.shutdown()
        with pytest.raises(EngineDeadError):
            await waiting

    args = AsyncEngineArgs(saved[0], dtype="float32", device="cpu", data_parallel_size=num_replicas)
    with AsyncLLMEngine(args) as engine:
        asyncio.run(run(engine))
