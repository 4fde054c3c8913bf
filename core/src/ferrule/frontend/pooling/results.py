"""From the engine's rows to vectors, probabilities and scores."""

from collections.abc import Callable, Sequence

import numpy as np

from ferrule.api.pooling_params import PoolingParams
from ferrule.models.pooling.recipe import Recipe
from ferrule.text.checks import InputError
from ferrule.worker.texts import Floats, Texts

from .parts import Finished, Part


def width(recipe: Recipe, params: PoolingParams) -> int:
    return params.dimensions or recipe.dimensions or recipe.width


def finish(part: Part, texts: Texts, rows: Floats, recipe: Recipe, dtype: str) -> Finished:
    """Cut the rows to their dimensions, and apply the activation."""
    if not np.isfinite(rows).all():
        row = int(np.isfinite(rows).all(1).argmin())
        index = int(texts.starts.searchsorted(row, "right")) - 1 if recipe.is_by_token else row
        raise InputError(
            f"the model gave numbers that are not finite for {part.describe(index)}; its "
            f"weights are damaged, or overflow {dtype}: try dtype='float32'",
            part.name,
        )
    activate = _ACTIVATIONS[recipe.activation_if(part.params.use_activation)]
    kept = rows[:, : width(recipe, part.params)]
    return Finished(part, texts, np.ascontiguousarray(activate(kept)))


def scores(recipe: Recipe, done: Sequence[Finished]) -> Floats:
    """Of all that `score_parts` gave. An embedder's are cosines."""
    if not done:
        return np.empty(0, np.float32)
    if not recipe.embeds:
        return np.concatenate([each.rows[:, 0] for each in done])
    rows = _normalize(np.concatenate([each.rows for each in done]))
    num_queries = sum(len(x.rows) for x in done if x.part.name == done[0].part.name)
    return (rows[:num_queries] * rows[num_queries:]).sum(1).clip(-1, 1)


def _normalize(rows: Floats) -> Floats:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.float32(1e-12))


def _softmax(rows: Floats) -> Floats:
    weights = np.exp(rows - rows.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "identity": lambda rows: rows,
    "normalize": _normalize,
    "sigmoid": lambda rows: np.exp(-np.logaddexp(0, -rows)),
    "softmax": _softmax,
    "tanh": np.tanh,
}
