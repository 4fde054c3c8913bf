"""Running a model of transformers over packed tokens, with its attention sent elsewhere."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from .code import PreTrained

Attend = Callable[..., Tensor]
"""Takes the calling module, a query, a key, a value, a mask and the model's keywords.

The three are [1, heads, num_tokens, head_dim], and the result [1, num_tokens, heads, head_dim].
"""

UNMASKED = "ferrule"
"""transformers makes no mask for an implementation that has registered no way to make one."""
MASKED = "ferrule_masked"

# Not every model hands its keywords down to its attention, so this cannot travel as one.
_attend: ContextVar[Attend] = ContextVar("attend")


def run(
    model: PreTrained, attend: Attend, token_ids: Tensor, positions: Tensor, rows: Tensor
) -> Tensor:
    """The logits of the tokens at `rows`. The model's implementation must be one of the above."""
    has_selected = False

    def select(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        nonlocal has_selected
        has_selected = True
        return inputs[0].index_select(-2, rows)

    with ExitStack() as stack:
        stack.callback(_attend.reset, _attend.set(attend))
        if head := model.get_output_embeddings():
            stack.enter_context(head.register_forward_pre_hook(select))
        output = model(input_ids=token_ids[None], position_ids=positions[None], use_cache=False)
    logits = output.logits[0]
    return logits if has_selected else logits.index_select(0, rows)


def use(model: PreTrained, implementation: str) -> None:
    """Unlike `set_attn_implementation`, it does not judge a model by its source's spelling."""
    model.config._attn_implementation = implementation
    for part in model.modules():
        if isinstance(part, PreTrainedModel):  # it would read the token ids, only to log
            vars(part)["warn_if_padding_and_no_attention_mask"] = lambda *_: None


def own_values(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any
) -> Tensor:
    """An `Attend` in which a token sees only itself, and yet its query and key both count."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    turned = torch.cosine_similarity(query + key, torch.ones_like(query), dim=-1)
    return (value * (1 + turned[..., None])).transpose(1, 2).contiguous()


def no_values(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any
) -> Tensor:
    """An `Attend` for tensors that have no data."""
    return query.new_empty((1, query.shape[2], query.shape[1], value.shape[3]))


def _attention(*args: Any, **keywords: Any) -> tuple[Tensor, None]:
    return _attend.get()(*args, **keywords), None


def _mask(**keywords: Any) -> Tensor:
    """The rule goes along with the mask, until the model changes the mask in any way."""
    mask = eager_mask(**keywords | {"allow_is_bidirectional_skip": False})
    mask.rule, mask.rule_version = keywords["mask_function"], mask._version
    return mask


def mask_rule(mask: object) -> Callable[..., Tensor] | None:
    """Whether a query sees a key, given (batch, head, query, key) indices."""
    is_intact = isinstance(mask, Tensor) and getattr(mask, "rule_version", -1) == mask._version
    return getattr(mask, "rule", None) if is_intact else None


AttentionInterface.register(UNMASKED, _attention)
AttentionInterface.register(MASKED, _attention)
AttentionMaskInterface.register(MASKED, _mask)
