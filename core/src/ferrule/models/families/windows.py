"""Which layers have a sliding window."""

from collections.abc import Callable

from ..config import ModelConfig

FULL, SLIDING = "full_attention", "sliding_attention"


def window(config: ModelConfig) -> int | None:
    return config.size("sliding_window") if "sliding_window" in config.fields else None


def layer_types(config: ModelConfig, num_layers: int, slides: Callable[[int], bool]) -> list[str]:
    """Older configs have no list, and then `slides` tells by a layer's index."""
    kinds = config.get("layer_types") or [SLIDING if slides(i) else FULL for i in range(num_layers)]
    is_whole = isinstance(kinds, list) and len(kinds) == num_layers
    if not is_whole or any(kind not in (FULL, SLIDING) for kind in kinds):
        raise config.error(f"layer_types={kinds}: need {num_layers} of {FULL} or {SLIDING}")
    return kinds


def layer_windows(
    config: ModelConfig, num_layers: int, slides: Callable[[int], bool]
) -> list[int | None]:
    kinds = layer_types(config, num_layers, slides)
    return [window(config) if kind == SLIDING else None for kind in kinds]


def qwen_windows(config: ModelConfig, num_layers: int) -> list[int | None]:
    """In the upper layers, if at all."""
    if not config.flag("use_sliding_window", False):
        return [None] * num_layers
    first = config.number("max_window_layers", 28)
    return layer_windows(config, num_layers, lambda index: index >= first)
