"""What to make of a text's vector or scores: vLLM's `PoolingParams`."""

from dataclasses import dataclass, replace
from typing import Any, Self

from ferrule.models.pooling.recipe import TASKS
from ferrule.text import checks

from .options import check_options, choice, integer, option, refused, vllm_keywords


def _use_activation(name: str, value: Any, others: dict[str, Any]) -> None:
    others.setdefault("use_activation", value)


@vllm_keywords(
    unsupported=refused("pooling at a reward model's steps", "step_tag_id returned_token_ids")
    | refused("late interaction", "late_interaction_params late_chunking_params")
    | refused("a pooler of one's own", "extra_kwargs requires_token_ids", False, {}),
    aliases=dict.fromkeys(("normalize", "activation", "softmax"), _use_activation),
)
@dataclass(slots=True, kw_only=True)
class PoolingParams:
    """None leaves a choice to the model."""

    use_activation: bool | None = option(
        None, checks.flag, "normalise a vector, or apply a classifier's sigmoid or softmax"
    )
    dimensions: int | None = option(None, integer(1), "keep only a vector's first numbers")
    prompt_name: str | None = option(
        None, checks.text, "which of the model's prompts goes before each text, such as query"
    )
    task: str | None = option(None, choice(*TASKS), "")

    def __post_init__(self) -> None:
        check_options(self)

    def clone(self) -> Self:
        return replace(self)
