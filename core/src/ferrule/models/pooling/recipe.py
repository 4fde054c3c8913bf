"""What is done before and after a pooling model's layers. Nothing here imports torch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

TASKS = ("embed", "classify", "token_embed", "token_classify")


class PoolingChoices(NamedTuple):
    """The engine arguments `convert` and `pooler_config`, which overrule the model's files."""

    convert: str
    pooler: dict[str, Any]


class Module(NamedTuple):
    """A `Dense` or a `LayerNorm` of sentence-transformers, with its folder and its config."""

    kind: str
    path: str
    config: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The engine gives a text's row, or with a token's task its rows, before the activation.

    Attributes:
        task: One of `TASKS`.
        width: Of a row, which the worker fills in.
        modes: Those of `PoolSpec`, whose results lie side by side. With none, the family chooses.
        has_classifier: The checkpoint's own head follows the pooling.
        score_token_ids: In its place: the logit of the first token, less that of any second.
        activation: "identity", "normalize", "sigmoid", "softmax" or "tanh".
        max_len: The model's own longest text, if that is less than its positions allow.
        prompts: What goes before a text, by name.
        includes_prompt: Whether a prompt's tokens are pooled too.
        dimensions: How many of a vector's first numbers are given, if not all.
        template_options: If texts go through the chat template, the options for that.
    """

    task: str
    width: int = 0
    modes: tuple[str, ...] = ()
    has_classifier: bool = False
    score_token_ids: tuple[int, ...] = ()
    modules: tuple[Module, ...] = ()
    activation: str = "identity"
    labels: tuple[str, ...] = ()
    max_len: int | None = None
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    includes_prompt: bool = True
    lowercases: bool = False
    truncation_side: str = "right"
    dimensions: int | None = None
    allowed_dimensions: tuple[int, ...] = ()
    template_options: dict[str, Any] | None = None

    @property
    def is_by_token(self) -> bool:
        return self.task.startswith("token_")

    @property
    def embeds(self) -> bool:
        return self.task.endswith("embed")

    def activation_if(self, use_activation: bool | None) -> str:
        """An embedder normalises on request, even if its files do not."""
        if use_activation is False:
            return "identity"
        return "normalize" if use_activation and self.embeds else self.activation
