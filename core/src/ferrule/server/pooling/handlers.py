"""The routes of pooling models."""

import time
from base64 import b64encode
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeVar

import msgspec
import numpy as np

from ferrule.api.pooling_params import PoolingParams
from ferrule.frontend.pooling import results
from ferrule.frontend.pooling.calls import PoolingInputs
from ferrule.frontend.pooling.parts import Finished, Part
from ferrule.text import checks
from ferrule.text.checks import InputError
from ferrule.worker.texts import Floats

from ..errors import ApiError
from ..replies import Handler, Json, encode
from . import costs
from .bodies import (
    ClassifyBody,
    EmbeddingsBody,
    EncodeBody,
    PairsBody,
    PoolingBody,
    RerankBody,
    ScoreBody,
)
from .reply import PoolingReply

_Body = TypeVar("_Body", bound=PoolingBody)
_Inputs = TypeVar("_Inputs", bound=ClassifyBody)
_Vectors = TypeVar("_Vectors", bound=EmbeddingsBody)
_Pairs = TypeVar("_Pairs", bound=PairsBody)

_TOKENIZATION = (
    *("truncate_prompt_tokens", "truncation_side", "add_special_tokens"),
    *("max_tokens_per_query", "max_tokens_per_doc"),
)


class _Pooling(Handler[_Body]):
    GENERATES, POOLS = False, True
    ID_PREFIX: ClassVar[str]

    @property
    def inputs(self) -> PoolingInputs:
        return self.context.intake.inputs.require_pooling("this route")

    @property
    def tokenization(self) -> Json:
        return {name: getattr(self.body, name, None) for name in _TOKENIZATION}

    def params(self, **others: Any) -> PoolingParams:
        given: Json = {name: getattr(self.body, name) for name in ("use_activation", "prompt_name")}
        return PoolingParams(**given | {name: x for name, x in others.items() if x is not None})

    def reply(
        self, parts: list[Part], write: Callable[[Finished], Any], join: Callable[[list[Any]], Json]
    ) -> PoolingReply:
        context = self.context
        costs.charge_parts(context.account, parts)
        head = {"id": f"{self.ID_PREFIX}-{context.request_id}", "object": "list"}
        more = {"created": int(time.time()), "model": context.model}
        return PoolingReply(parts, head | more, write, join)


class _OfEachInput(_Pooling[_Inputs]):
    def listed(self) -> list[Any]:
        given = self.body.input
        if isinstance(given, list) and not given:
            raise InputError("input is an empty list; pass at least one text", "input")
        return [given] if isinstance(given, str) or type(given[0]) is int else given

    def listing(
        self, params: PoolingParams, encoding: str, entries: Callable[[Finished], Iterable[Json]]
    ) -> PoolingReply:
        """The reply whose `data` has each text's entry."""
        inputs, account, listed = self.inputs, self.context.account, self.listed()
        account.hold_places(len(listed))
        parts = inputs.parts("input", listed, params, self.tokenization)
        costs.charge_numbers(account, len(listed) * results.width(inputs.recipe, params), encoding)

        def write(done: Finished) -> bytes:
            if inputs.recipe.is_by_token:
                costs.charge_numbers(account, done.rows.size, encoding)
            numbered = enumerate(entries(done), done.part.first)
            return encode([{"index": index, **entry} for index, entry in numbered])[1:-1]

        def join(written: list[bytes]) -> Json:
            return {"data": msgspec.Raw(b"[%b]" % b",".join(written))}

        return self.reply(parts, write, join)


class _OfVectors(_OfEachInput[_Vectors]):
    def vectors(self, task: str | None, kind: str, key: str) -> PoolingReply:
        body, by_token = self.body, self.inputs.recipe.is_by_token
        encoding = body.encoding_format or "float"
        checks.choice("encoding_format", encoding, ("float", "base64"))
        dtype = checks.choice("embed_dtype", body.embed_dtype or "float32", ("float32", "float16"))
        order = checks.choice(
            "endianness", body.endianness or "native", ("native", "little", "big")
        )
        stored = np.dtype(dtype).newbyteorder(">" if order == "big" else "<")
        activates = body.normalize if body.use_activation is None else body.use_activation
        params = self.params(task=task, dimensions=body.dimensions, use_activation=activates)

        def written(numbers: Floats) -> Any:
            if encoding == "float":
                return numbers.tolist()
            return b64encode(numbers.astype(stored, copy=False).data).decode()

        def entries(done: Finished) -> Iterable[Json]:
            return ({"object": kind, key: written(x)} for x, _ in done.split(by_token=by_token))

        return self.listing(params, encoding, entries)


class Embeddings(_OfVectors[EmbeddingsBody]):
    """Give each text's vector, as OpenAI's Embeddings does."""

    BODY, ID_PREFIX = EmbeddingsBody, "embd"

    def prepare(self) -> PoolingReply:
        has_ids = set(map(type, self.listed())) & {list, dict}
        if has_ids and not self.context.intake.args.allow_embedding_token_ids:
            raise InputError(
                "input has token ids, which clients such as LangChain take from OpenAI's "
                "tokenizer, and this model would give wrong vectors for those; send text "
                "(in LangChain's OpenAIEmbeddings, pass check_embedding_ctx_length=False), or, for "
                "the model's own ids, start the server with --allow-embedding-token-ids",
                "input",
            )
        return self.vectors("embed", "embedding", "embedding")


class Encode(_OfVectors[EncodeBody]):
    """Give what the model's task makes of each text: a row of numbers, or one for each token."""

    BODY, ID_PREFIX = EncodeBody, "pool"

    def prepare(self) -> PoolingReply:
        return self.vectors(self.body.task, "pooling", "data")


class Classify(_OfEachInput[ClassifyBody]):
    """Give each text's likeliest label, and the probability of every label."""

    BODY, ID_PREFIX = ClassifyBody, "classify"

    def prepare(self) -> PoolingReply:
        labels = dict(enumerate(self.inputs.recipe.labels))

        def entries(done: Finished) -> Iterable[Json]:
            for best, probs in zip(done.rows.argmax(1).tolist(), done.rows.tolist(), strict=True):
                yield {"label": labels.get(best), "probs": probs, "num_classes": len(probs)}

        return self.listing(self.params(task="classify"), "float", entries)


class _OfPairs(_Pooling[_Pairs]):
    def scoring(
        self, queries: tuple[str, Any], documents: tuple[str, Any], join: Callable[[Floats], Json]
    ) -> PoolingReply:
        body, inputs, account = self.body, self.inputs, self.context.account
        num_texts = 1 if isinstance(documents[1], str) else len(documents[1])
        account.hold_places(num_texts)
        costs.charge_numbers(account, num_texts * inputs.recipe.width, "base64")
        parts = inputs.score_parts(
            queries,
            documents,
            self.params(),
            self.tokenization,
            template_options=body.chat_template_kwargs,
            instruction=body.instruction,
        )
        return self.reply(
            parts, lambda done: done, lambda done: join(results.scores(inputs.recipe, done))
        )


class Score(_OfPairs[ScoreBody]):
    """Score `documents` against one of `queries`, or each against its own."""

    BODY, ID_PREFIX = ScoreBody, "score"

    def prepare(self) -> PoolingReply:
        def join(scores: Floats) -> Json:
            numbered = enumerate(scores.tolist())
            return {"data": [{"index": i, "object": "score", "score": x} for i, x in numbered]}

        queries = self._side("queries", "text_1", "data_1")
        return self.scoring(queries, self._side("documents", "items", "text_2", "data_2"), join)

    def _side(self, *names: str) -> tuple[str, Any]:
        given = [(name, x) for name in names if (x := getattr(self.body, name)) is not None]
        if len(given) != 1:
            raise ApiError.malformed(f"the request needs one of {', '.join(names)}", names[0])
        return given[0]


class Rerank(_OfPairs[RerankBody]):
    """Order `documents` by how well they fit the `query`, as Cohere's Rerank does."""

    BODY, ID_PREFIX = RerankBody, "rerank"

    def prepare(self) -> PoolingReply:
        body = self.body
        if body.rank_fields not in (None, ["text"]):
            raise checks.unsupported("rank_fields", body.rank_fields, "fields other than text")
        given = [body.documents] if isinstance(body.documents, str) else body.documents
        texts = [each.get("text") if isinstance(each, dict) else each for each in given]
        top_n = checks.integer("top_n", body.top_n or 0, 0) or len(texts)
        has_documents = body.return_documents is not False

        def join(scores: Floats) -> Json:
            best = np.argsort(-scores, kind="stable")[:top_n]
            ranking = [
                {"index": index, "relevance_score": score}
                | ({"document": {"text": texts[index]}} if has_documents else {})
                for index, score in zip(best.tolist(), scores[best].tolist(), strict=True)
            ]
            return {"results": ranking}

        return self.scoring(("query", body.query), ("documents", texts), join)
