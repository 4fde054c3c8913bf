"""The methods of `LLM` for pooling models."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from ferrule._locks import ForkSafe
from ferrule.frontend.pooling import results
from ferrule.frontend.pooling.parts import Finished, Part
from ferrule.text import checks
from ferrule.text.prompts import PromptType, list_prompts

from .llm_engine import LLMEngine
from .pooling_outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from .pooling_params import PoolingParams

_Prompts = PromptType | Iterable[PromptType]
_Params = PoolingParams | Sequence[PoolingParams] | None
_Progress = bool | Callable[..., Any]
_Request = TypeVar("_Request", bound=PoolingRequestOutput[Any])


class PoolingMethods:
    """Each gives one output for each text, in order, or raises for the first that cannot run.

    A text that is too long is refused, unless `tokenization_kwargs` has `truncate_prompt_tokens`.
    """

    llm_engine: LLMEngine
    _request_ids: Iterator[str]
    _turn: ForkSafe

    def embed(
        self,
        prompts: _Prompts,
        *,
        use_tqdm: _Progress = True,
        pooling_params: _Params = None,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Each text's vector, in `outputs.embedding`."""
        rows = self._rows(
            "embed", prompts, pooling_params, tokenization_kwargs, use_tqdm, lora_request
        )
        return self._outputs(EmbeddingRequestOutput, EmbeddingOutput, rows)

    def classify(
        self,
        prompts: _Prompts,
        *,
        pooling_params: _Params = None,
        use_tqdm: _Progress = True,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ClassificationRequestOutput]:
        """Each text's probability of each label, in `outputs.probs`."""
        rows = self._rows(
            "classify", prompts, pooling_params, tokenization_kwargs, use_tqdm, lora_request
        )
        return self._outputs(ClassificationRequestOutput, ClassificationOutput, rows)

    def encode(
        self,
        prompts: _Prompts,
        pooling_params: _Params = None,
        *,
        use_tqdm: _Progress = True,
        lora_request: None = None,
        pooling_task: str | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Whatever the model's task gives, as a tensor in `outputs.data`."""
        rows = self._rows(
            pooling_task, prompts, pooling_params, tokenization_kwargs, use_tqdm, lora_request
        )
        return self._outputs(PoolingRequestOutput, PoolingOutput, rows)

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        use_tqdm: _Progress = True,
        pooling_params: PoolingParams | None = None,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """How well each document of `data_2` fits the query, or its own query, in `data_1`.

        `outputs.score` is a cross-encoder's score, or the cosine of an embedder's two vectors.
        """
        _refuse_adapter(lora_request)
        inputs = self.llm_engine._inputs.require_pooling("score")
        sides = ("data_1", data_1), ("data_2", data_2)
        parts = inputs.score_parts(
            *sides, pooling_params, tokenization_kwargs, template=chat_template
        )
        done = self._finish(parts, use_tqdm)
        ids = [token_ids for each in done for _, token_ids in each.split(by_token=False)]
        scores = results.scores(inputs.recipe, done)
        if inputs.recipe.embeds:
            queries, documents = ids[: len(ids) - len(scores)], ids[len(ids) - len(scores) :]
            ids = [np.append(queries[i % len(queries)], each) for i, each in enumerate(documents)]
        rows = zip(scores[:, None], ids, strict=True)
        return self._outputs(ScoringRequestOutput, ScoringOutput, rows)

    def _rows(
        self,
        task: str | None,
        prompts: _Prompts,
        params: _Params,
        tokenization: Mapping[str, Any] | None,
        use_tqdm: _Progress,
        lora_request: None,
    ) -> Iterator[Any]:
        _refuse_adapter(lora_request)
        inputs = self.llm_engine._inputs.require_pooling(task or "encode")
        inputs.require_task(task)
        parts = inputs.parts("prompts", list_prompts(prompts), params, tokenization)
        done, by_token = self._finish(parts, use_tqdm), inputs.recipe.is_by_token
        return (row for each in done for row in each.split(by_token=by_token))

    def _finish(self, parts: list[Part], use_tqdm: _Progress) -> list[Finished]:
        """A call of one part is over too soon for a progress bar."""
        total, done = sum(len(part.items) for part in parts), []
        shows_bar = callable(use_tqdm) or (use_tqdm and len(parts) > 1)
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        bar = make_bar(total=total, desc="Pooling", unit="text") if shows_bar else None
        try:
            with self._turn, self.llm_engine._all_or_nothing():
                for each in self.llm_engine._pool(parts):
                    done.append(each)
                    if bar is not None:
                        bar.update(len(each.texts))
        finally:
            if bar is not None:
                bar.close()
        return done

    def _outputs(
        self, request: type[_Request], output: type[PoolingOutput], rows: Iterable[Any]
    ) -> list[_Request]:
        return [request(next(self._request_ids), output(row), token_ids) for row, token_ids in rows]


def _refuse_adapter(lora_request: object) -> None:
    if lora_request is not None:
        raise checks.unsupported("lora_request", lora_request, "LoRA on a pooling model")
