"""What pooling models give, as in vLLM. Numbers stay in arrays until a list is asked for."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from ferrule.backend.layout import Ints
from ferrule.worker.texts import Floats

if TYPE_CHECKING:
    import torch

_Output = TypeVar("_Output", bound="PoolingOutput")


@dataclass(eq=False)
class PoolingOutput:
    """`array` is a text's numbers in float32: one row or, with a token's task, one for each."""

    array: Floats

    @cached_property
    def data(self) -> "torch.Tensor":
        import torch

        return torch.from_numpy(self.array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and np.array_equal(self.array, other.array)


class EmbeddingOutput(PoolingOutput):
    @cached_property
    def embedding(self) -> list[float]:
        return self.array.tolist()

    @property
    def hidden_size(self) -> int:
        return len(self.array)


class ClassificationOutput(PoolingOutput):
    @cached_property
    def probs(self) -> list[float]:
        return self.array.tolist()

    @property
    def num_classes(self) -> int:
        return len(self.array)


class ScoringOutput(PoolingOutput):
    @property
    def score(self) -> float:
        return self.array.item()


@dataclass(eq=False)
class PoolingRequestOutput(Generic[_Output]):
    request_id: str
    outputs: _Output
    _token_ids: Ints
    num_cached_tokens: int = 0
    finished: bool = True

    @cached_property
    def prompt_token_ids(self) -> list[int]:
        return self._token_ids.tolist()


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    pass


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    pass


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    pass
