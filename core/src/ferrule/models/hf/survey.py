"""Learning what a model asks of its attention, by running its sketch on a few tokens."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ferrule.backend import AttentionSpec, CacheSpec

from . import calls
from .code import ModelCode, PreTrained
from .refusal import Unfit
from .sketch import Sketch, Sketching

_NUM_TOKENS = 5
_NUM_COUNTED = 13  # which no size of a model is likely to be
_LIMITS = ("max_position_embeddings", "max_sequence_length", "max_seq_len", "seq_length")
_HARMLESS_TENSORS = ("position_ids", "cache_position")
_EXTRAS = {
    **dict.fromkeys(("s_aux", "sinks"), "attention sinks"),
    **dict.fromkeys(("position_bias", "alibi"), "a bias on its attention scores"),
    **dict.fromkeys(("indices", "block_indices"), "sparse attention"),
}


@dataclass(frozen=True, kw_only=True)
class Survey:
    attention: list[AttentionSpec]
    """In the order of the calls."""
    vocab_size: int
    hidden_size: int
    max_positions: int
    plain_implementation: str
    """The attention of transformers' own that defines the model."""
    embedding: str
    head: str
    """The names of their weights. A tied head has one of its own too."""


@torch.no_grad()
def survey(code: ModelCode, model: PreTrained, sketch: Sketch) -> Survey:
    settings = code.settings.get_text_config()
    _check_settings(settings)
    _check_inputs(model)
    _check_modules(model.get_decoder())
    max_positions = _max_positions(settings)

    attention: list[AttentionSpec] = []
    masks: list[object] = []

    def note(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: object = None,
        **keywords: Any,
    ) -> Tensor:
        _check_call(module, query, key, attention_mask, keywords)
        cache = CacheSpec(
            num_kv_heads=key.shape[1],
            head_dim=max(key.shape[3], value.shape[3]),
            window=_window(attention_mask, keywords.get("sliding_window"), max_positions),
            soft_cap=keywords.get("softcap") or None,
        )
        scale = keywords.get("scaling")
        scale = query.shape[3] ** -0.5 if scale is None else float(scale)
        attention.append(AttentionSpec(num_heads=query.shape[1], scale=scale, cache=cache))
        masks.append(attention_mask)
        return calls.own_values(module, query, key, value)

    calls.use(model, calls.MASKED)
    tokens = torch.arange(_NUM_TOKENS, dtype=torch.int32)
    with Sketching(sketch):
        logits = calls.run(model, note, tokens, tokens, tokens)
    if not attention:
        raise Unfit(
            "its layers do not call transformers' AttentionInterface, so they cannot use a paged "
            "cache"
            + "; if transformers has this model, leave trust_remote_code out"
            * code.is_remote
        )
    _check_counting(model, sketch, max_positions)
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    return Survey(
        attention=attention,
        vocab_size=logits.shape[1],
        hidden_size=model.get_input_embeddings().weight.shape[1],
        max_positions=max_positions,
        plain_implementation="sdpa" if all(mask is None for mask in masks) else "eager",
        embedding=names.get(model.get_input_embeddings(), ""),
        head=names.get(model.get_output_embeddings(), "lm_head.weight"),
    )


def _check_settings(settings: Any) -> None:
    if getattr(settings, "alibi", False):
        raise Unfit("it biases its attention scores (ALiBi)")
    rope = getattr(settings, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            raise Unfit("its rope (longrope) depends on the longest position in a batch")


def _check_inputs(model: PreTrained) -> None:
    for name, given in inspect.signature(model.forward).parameters.items():
        if given.default is given.empty and name.startswith("pixel_values"):
            raise Unfit(f"it cannot run on text alone, as it needs {name}")


def _check_modules(model: PreTrained) -> None:
    for name, module in model.named_modules():
        kind = type(module).__name__
        if any(word in kind for word in ("Mamba", "DeltaNet", "Rwkv", "Recurrent", "LSTM")):
            if module is not model:
                raise Unfit(f"it has state-space or recurrent layers ({kind})")
        elif isinstance(module, nn.Conv1d):
            raise Unfit(f"it has convolution layers ({name})")
        if any("alibi" in each for each in (*dir(type(module)), *module._buffers)):
            raise Unfit("it biases its attention scores (ALiBi)")


def _check_counting(model: PreTrained, sketch: Sketch, max_positions: int) -> None:
    """A token's index may start to count only far into a context, as it does in Llama 4."""

    def logits() -> Tensor:
        with Sketching(sketch):
            return calls.run(model, calls.own_values, tokens, tokens, tokens)

    tokens = torch.arange(min(_NUM_COUNTED, max_positions), dtype=torch.int32)
    calls.use(model, calls.UNMASKED)
    try:
        with _CountingFrom(max(max_positions - 1 - len(tokens), 0)) as counting:
            far = logits()
    except (IndexError, RuntimeError):  # the count only picks the step's own rows
        return
    if counting.has_counted and not torch.allclose(far, logits(), equal_nan=True):
        raise Unfit("it ignores position_ids, and counts the tokens of its batch instead")


class _CountingFrom(TorchFunctionMode):
    def __init__(self, start: int) -> None:
        super().__init__()
        self._start, self.has_counted = start, False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.arange and len(result) == _NUM_COUNTED:
            self.has_counted = True
            return result + self._start
        return result


def _max_positions(settings: Any) -> int:
    for name in _LIMITS:
        if type(limit := getattr(settings, name, None)) is int and limit > 0:
            return limit
    raise Unfit(
        "its config gives no length of context; pass hf_overrides={'max_position_embeddings': N}"
    )


def _check_call(
    module: nn.Module, query: Tensor, key: Tensor, mask: object, keywords: dict[str, Any]
) -> None:
    for name, given in keywords.items():
        if isinstance(given, Tensor) and name not in _HARMLESS_TENSORS:
            raise Unfit(f"it has {_EXTRAS.get(name, 'an unknown input to its attention')} ({name})")
    if any((len(x), x.shape[2]) != (1, _NUM_TOKENS) for x in (query, key)):
        raise Unfit("its attention takes other queries or keys than one for each token")
    is_causal = keywords.get("is_causal")
    if mask is None and not (
        getattr(module, "is_causal", True) if is_causal is None else is_causal
    ):
        raise Unfit("its attention is bidirectional")


def _window(mask: object, stated: int | None, max_positions: int) -> int | None:
    """Many models state their window only through the mask, so its rule is tried out to the end."""
    if mask is None:
        return stated if stated and stated < max_positions else None
    if not (rule := calls.mask_rule(mask)):
        raise Unfit("it makes its own attention mask, or adds a bias to the scores as ALiBi does")
    keys, zero = torch.arange(max_positions), torch.tensor(0)
    last = max_positions - 1
    queries = torch.tensor([[0], [last // 3], [last // 2], [max(last - 1, 0)], [last]])
    with _AllText():
        is_seen = rule(zero, zero, queries, keys).expand(len(queries), len(keys))
    if (is_seen & (keys > queries)).any():
        raise Unfit("its attention is bidirectional")
    window = int(is_seen[-1].sum())
    if not torch.equal(is_seen, (keys <= queries) & (keys > queries - window)):
        raise Unfit("its attention is chunked, or masked in another way than by a sliding window")
    return window if window < max_positions else None


class _AllText(TorchFunctionMode):
    """A mask's rule may look a token's kind up in a table that is only as long as the trial."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__getitem__ and args[0].shape == (1, _NUM_TOKENS):
            table, (batch, token) = args
            if (table != table[0, 0]).any():
                raise Unfit("its attention mask depends on the tokens")
            args = table, (batch, torch.zeros_like(token))
        return function(*args, **(kwargs or {}))
