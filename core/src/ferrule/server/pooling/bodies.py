"""The requests of pooling models: OpenAI's for embeddings, Cohere's to rerank, and vLLM's."""

from typing import Any

from ..protocol import Body


class PoolingBody(Body, kw_only=True):
    IGNORED = ("cache_salt",)

    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    prompt_name: str | None = None
    request_id: str | None = None


class ClassifyBody(PoolingBody, kw_only=True):
    input: str | list[Any]


class EmbeddingsBody(ClassifyBody, kw_only=True):
    encoding_format: str | None = None
    dimensions: int | None = None
    embed_dtype: str | None = None
    endianness: str | None = None
    normalize: bool | None = None
    """vLLM's earlier name for `use_activation`."""


class EncodeBody(EmbeddingsBody, kw_only=True):
    task: str | None = None


class PairsBody(PoolingBody, kw_only=True):
    instruction: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None


class ScoreBody(PairsBody, kw_only=True):
    """vLLM has several names for each of the two sides."""

    queries: str | list[str] | None = None
    text_1: str | list[str] | None = None
    data_1: str | list[str] | None = None
    documents: str | list[str] | None = None
    items: str | list[str] | None = None
    text_2: str | list[str] | None = None
    data_2: str | list[str] | None = None


class RerankBody(PairsBody, kw_only=True):
    query: str
    documents: str | list[str | dict[str, Any]]
    top_n: int | None = None
    return_documents: bool | None = None
    rank_fields: list[str] | None = None
