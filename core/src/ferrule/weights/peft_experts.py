"""An adapter's factors of experts, however PEFT has laid them out, as stacks over the experts."""

import re
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from .adapter import ExpertSizes, Floats, SavedFactors, SavedTensor, experts_target
from .peft_config import PeftConfig

# With `target_parameters` a module wraps the other, and neither says which parameter it is for.
_EXPERTS = re.compile(
    r"(?P<whole>.*\blayers\.(?P<layer>\d+)\.(\w+\.)?experts)"
    r"((\.base_layer)*|\.(?P<expert>\d+)\.(?P<part>(gate|up|down)_proj|w[123]))"
)
_PARTS = {"w1": "gate", "w3": "up", "w2": "down"}

_Pairs = Mapping[str, tuple[SavedTensor, SavedTensor]]


def layer_of(module: str) -> int | None:
    """If it is a layer's experts, or a matrix of one of them."""
    return int(match["layer"]) if (match := _EXPERTS.fullmatch(module)) else None


def stack_layer(
    layer: int, pairs: _Pairs, sizes: ExpertSizes, config: PeftConfig
) -> dict[str, SavedFactors]:
    """`pairs` has A and B for each of the layer's modules. The result is by target."""
    stacked = {module: pair for module, pair in pairs.items() if not _match(module)["expert"]}
    if stacked and len(stacked) < len(pairs):
        raise ValueError(f"it changes the experts of layer {layer} twice; save it again with PEFT")
    parts = _parameters(pairs, sizes, config) if stacked else _modules(pairs, sizes, config)
    return {experts_target(layer, part): factors for part, factors in parts}


def _match(module: str) -> re.Match[str]:
    match = _EXPERTS.fullmatch(module)
    assert match
    return match


def _modules(
    pairs: _Pairs, sizes: ExpertSizes, config: PeftConfig
) -> Iterator[tuple[str, SavedFactors]]:
    by_part: dict[str, dict[int, SavedFactors]] = {}
    for module, pair in pairs.items():
        match = _match(module)
        part, index = _PARTS.get(match["part"], match["part"][:-5]), int(match["expert"])
        if part == "gate" and not sizes.is_gated:
            raise ValueError(
                f"it has {module!r:.200}, and the model's experts have no gate; "
                "check that it was trained on this base model"
            )
        if index >= sizes.num_experts or index in by_part.setdefault(part, {}):
            raise ValueError(
                f"it has {module!r:.200}, and the model has {sizes.num_experts} experts with one "
                "such matrix each; check that it was trained on this base model"
            )
        by_part[part][index] = config.factors(module, *pair, sizes.shape(part))
    for part, experts in by_part.items():
        yield part, _stack(experts, sizes.num_experts, *sizes.shape(part))


def _stack(
    experts: Mapping[int, SavedFactors], count: int, height: int, width: int
) -> SavedFactors:
    """Zeros stand for the experts that are left alone, and fill up lower ranks."""
    rank = max(each.rank for each in experts.values())

    def downs() -> Floats:
        stack = np.zeros((count, rank, width), np.float32)
        for index, each in experts.items():
            stack[index, : each.rank] = each.down.read()
        return stack

    def ups() -> Floats:
        stack = np.zeros((count, height, rank), np.float32)
        for index, each in experts.items():
            stack[index, :, : each.rank] = each.up.read() * np.float32(each.scale)
        return stack

    module = _match(next(iter(experts.values())).module)["whole"]
    down, up = SavedTensor((count, rank, width), downs), SavedTensor((count, height, rank), ups)
    return SavedFactors(module, down, up, 1.0)


def _parameters(
    pairs: _Pairs, sizes: ExpertSizes, config: PeftConfig
) -> Iterator[tuple[str, SavedFactors]]:
    """The shapes tell whether A is on the side of the input.

    That follows the release of PEFT and how transformers stores the family's experts.
    """
    count, hidden, inner, is_gated, is_interleaved = sizes
    first = {"gate_up_proj": (2 * inner, hidden)} if is_gated else {"up_proj": (inner, hidden)}
    shapes = first | {"down_proj": (hidden, inner)}
    found, is_transposed = {}, {False, True}
    for module, (a, b) in pairs.items():
        whole, shape = _match(module)["whole"], (*b.shape[:1], *a.shape[1:])
        names = shapes if is_gated else [_ungated_name(module, pairs, config)]
        name = next((name for name in names if _ways(shape, shapes[name])), None)
        if (
            name is None
            or name in found
            or not (is_transposed := is_transposed & _ways(shape, shapes[name]))
        ):
            raise ValueError(
                f"its factors of {module} are {list(b.shape)} and {list(a.shape)}, and this "
                f"model's experts have one of each of {shapes}; check that it is for this model"
            )
        found[name] = config.factors(f"{whole}.{name}", a, b, (b.shape[0], a.shape[1]), count)
    if len(is_transposed) > 1 and not is_interleaved:  # gpt-oss's lie alike in every release
        raise ValueError(
            f"it changes only the experts' square {' and '.join(found)}, whose factors PEFT saves "
            f"either way round; {'adapt both parameters, or ' * is_gated}merge it with PEFT's "
            "merge_and_unload"
        )
    halves = (
        (slice(0, None, 2), slice(1, None, 2))
        if is_interleaved
        else (slice(inner), slice(inner, None))
    )
    rows = {
        "gate_up_proj": {"gate": halves[0], "up": halves[1]},
        "up_proj": {"up": slice(None)},
        "down_proj": {"down": slice(None)},
    }
    for name, saved in found.items():
        read = partial(_unfold, saved, count, min(is_transposed))
        for part, own in rows[name].items():
            (height, width), rank = sizes.shape(part), saved.rank // count
            down = SavedTensor((count, rank, width), partial(read, None))
            up = SavedTensor((count, height, rank), partial(read, own))
            yield part, saved._replace(down=down, up=up)


def _ungated_name(module: str, pairs: _Pairs, config: PeftConfig) -> str:
    """The shape of up_proj is that of down_proj transposed, so only the config tells them apart.

    PEFT wraps them in that order, so of two the first is the other's `base_layer`.
    """
    whole = _match(module)["whole"]
    names = [name for name in ("up_proj", "down_proj") if config.targets(f"{whole}.{name}")]
    if len(names) != len(pairs):
        raise ValueError(
            f"it has factors for {len(pairs)} of the parameters of {whole}, and its "
            f"target_parameters name {names}; check that its config and weights belong together"
        )
    return names[sorted(pairs, key=len, reverse=True).index(module)]


def _ways(shape: tuple[int, ...], own: tuple[int, int]) -> set[bool]:
    """Whether `shape` is `own` transposed. For a square, it may be either."""
    return {way for way, each in ((False, own), (True, own[::-1])) if shape == each}


def _unfold(saved: SavedFactors, count: int, is_transposed: bool, rows: slice | None) -> Floats:
    """The stack of `down`, or these rows of that of `up`.

    A has each expert's rows together. In B the experts take turns, column by column.
    """
    if (rows is None) != is_transposed:
        stack = saved.down.read().reshape(count, -1, saved.down.shape[1])
    else:
        stack = saved.up.read().reshape(saved.up.shape[0], -1, count).transpose(2, 0, 1)
    stack = stack.swapaxes(1, 2) if is_transposed else stack
    return stack if rows is None else stack[:, rows]
