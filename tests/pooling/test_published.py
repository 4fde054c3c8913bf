"""Published models against sentence-transformers, and real clients: `nox -s retrieval`."""

import numpy as np
import pytest

from ferrule import PoolingParams
from tests.pooling import tiny
from tests.pooling.tiny import MINILM, rows, unit
from tests.support.server import serve

st = pytest.importorskip("sentence_transformers")
pytestmark = pytest.mark.slow

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [*tiny.TEXTS, "Paris is the capital of France.", "A long and winding road. " * 150]
CUT = {"truncate_prompt_tokens": -1}


@pytest.fixture
def measured(record_property):
    return lambda text: record_property("measured", text)


@pytest.mark.parametrize(
    "name",
    [
        MINILM,
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_an_embedder(name, measured):
    reference = st.SentenceTransformer(name, device="cpu")
    expected = reference.encode(TEXTS, batch_size=1)
    with tiny.start(name) as llm:
        assert llm.model_config.max_model_len == reference.max_seq_length
        exact = rows(llm.embed(TEXTS, tokenization_kwargs=CUT))
        assert np.array_equal(rows(llm.embed(TEXTS[3])), exact[3:4])
    with tiny.start(name, dtype="auto") as llm:
        usual = rows(llm.embed(TEXTS, tokenization_kwargs=CUT))
    error, cosine = np.abs(exact - expected).max(), (unit(usual) * unit(expected)).sum(1).min()
    measured(f"{name}: float32 error {error:.1e}, default cosine {cosine:.6f}")
    assert error <= 1e-4
    assert cosine >= 0.999


def test_a_cross_encoder(measured):
    query = "What is the capital of France?"
    expected = st.CrossEncoder(RERANKER, device="cpu").predict([(query, text) for text in TEXTS])
    errors = {}
    for dtype in ("float32", "auto"):
        with tiny.start(RERANKER, dtype=dtype) as llm:
            scores = rows(llm.score(query, TEXTS, tokenization_kwargs=CUT))[:, 0]
        errors[dtype] = np.abs(scores - expected).max()
    measured(f"{RERANKER}: float32 error {errors['float32']:.1e}, default {errors['auto']:.1e}")
    assert errors["float32"] <= 1e-4
    assert unit(scores) @ unit(expected) >= 0.999


def test_a_classifier(measured):
    from transformers import pipeline

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    answers = pipeline("text-classification", name, top_k=None, truncation=True)(TEXTS)
    expected = [[x["score"] for x in sorted(row, key=lambda x: x["label"])] for row in answers]
    with tiny.start(name) as llm:
        error = np.abs(rows(llm.classify(TEXTS, tokenization_kwargs=CUT)) - expected).max()
    with tiny.start(name, dtype="auto") as llm:
        usual = rows(llm.classify(TEXTS, tokenization_kwargs=CUT))
    cosine = (unit(usual) * unit(np.array(expected))).sum(1).min()
    measured(f"{name}: float32 error {error:.1e}, default cosine {cosine:.6f}")
    assert error <= 1e-4
    assert cosine >= 0.999


@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3", "modernbert"])
def test_an_embedder_that_sentence_transformers_saved(tmp_path, model_type):
    from sentence_transformers.sentence_transformer import modules

    tiny.save(tmp_path / "base", model_type)
    layers = [
        modules.Transformer(str(tmp_path / "base"), max_seq_length=40),
        modules.Pooling(64, ("lasttoken", "mean", "weightedmean"), include_prompt=False),
        modules.Dense(192, 96, bias=False, activation_function=None),
        modules.LayerNorm(96),
        modules.Dense(96, 48, use_residual=True),
        modules.Normalize(),
    ]
    reference = st.SentenceTransformer(modules=layers, prompts={"query": "ask: "}, device="cpu")
    reference.save(str(tmp_path / "saved"), create_model_card=False)
    with tiny.start(tmp_path / "saved") as llm:
        params = PoolingParams(prompt_name="query")
        got = rows(llm.embed(TEXTS, pooling_params=params, tokenization_kwargs=CUT))
    np.testing.assert_allclose(got, reference.encode_query(TEXTS, batch_size=1), atol=1e-4, rtol=0)


def test_lower_case_is_that_of_sentence_transformers(tmp_path):
    st.SentenceTransformer(MINILM, device="cpu").save(str(tmp_path), create_model_card=False)
    (tmp_path / "sentence_bert_config.json").write_text('{"do_lower_case": true}')  # as BGE's
    texts = ["ΟΔΟΣ", "One [SEP] two", "İstanbul"]
    with tiny.start(tmp_path) as llm:
        got = rows(llm.embed(texts))
    expected = st.SentenceTransformer(str(tmp_path), device="cpu").encode(texts)
    np.testing.assert_allclose(got, expected, atol=1e-4, rtol=0)


def test_a_language_model_that_sentence_transformers_saved_as_a_reranker(tmp_path):
    tiny.save(tmp_path / "base", "qwen3", "ForCausalLM")
    template = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}answer:"
    (tmp_path / "base/chat_template.jinja").write_text(template)
    prompts = {"prompts": {"search": "Judge it."}, "default_prompt_name": "search"}
    reference = st.CrossEncoder(str(tmp_path / "base"), device="cpu", **prompts)
    reference.save(str(tmp_path / "saved"), create_model_card=False)
    documents = TEXTS[:4]
    with tiny.start(tmp_path / "saved") as llm:
        got = rows(llm.score("why?", documents))[:, 0]
    expected = reference.predict([("why?", text) for text in documents], batch_size=1)
    np.testing.assert_allclose(got, expected, atol=1e-4, rtol=0)


def test_langchains_embeddings(monkeypatch):
    import langchain_openai
    import openai
    import tiktoken

    # In place of OpenAI's vocabulary, which would be downloaded.
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", lambda _: encoding)
    expected = st.SentenceTransformer(MINILM, device="cpu").encode(TEXTS[:4])
    with serve(MINILM, "--dtype=float32", "--api-key=k") as server:
        options = {"model": MINILM, "base_url": f"{server.url}/v1", "api_key": "k"}
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            langchain_openai.OpenAIEmbeddings(**options).embed_query("Hello")
        client = langchain_openai.OpenAIEmbeddings(**options, check_embedding_ctx_length=False)
        np.testing.assert_allclose(client.embed_documents(TEXTS[:4]), expected, atol=1e-4)


def test_coheres_rerank():
    import cohere

    asked = {"model": RERANKER, "query": "What is the capital of France?", "documents": TEXTS[:-1]}
    with serve(RERANKER, "--api-key=k") as server:
        first = cohere.Client("k", base_url=server.url).rerank(**asked, return_documents=True)
        second = cohere.ClientV2("k", base_url=server.url).rerank(**asked, top_n=2)
    assert first.results[0].document.text == "Paris is the capital of France."
    ranked = [[(x.index, x.relevance_score) for x in each.results] for each in (first, second)]
    assert ranked[0][:2] == ranked[1]
