"""One launch for a kernel that many layers would launch alike, where none needs another's result.

Such a kernel takes `LAYERS`. If that is above 1, each of its pointers but the step's `table` is a
tuple with one for each layer, and the layers follow each other along one axis of its grid.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..chip import Launcher

MAX_LAYERS = 56  # with eight pointers each, in a launch's 4 KB of arguments


class _Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    constants: dict[str, Any]

    @property
    def form(self) -> tuple[Any, ...]:
        args = [x.dtype if isinstance(x, Tensor) else x for x in self.args]
        return self.kernel, self.grid, args, self.constants


class _Postponed(Launcher):
    def __init__(self, launch: Launcher) -> None:
        super().__init__(launch.chip)
        self.launches: list[_Launch] = []

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        self.launches.append(_Launch(kernel, grid, args, constants))


def side_by_side(
    launch: Launcher,
    function: Callable[..., Tensor],
    axis: int,
    settings: Sequence[tuple[Any, ...]],
    *inputs: Any,
) -> tuple[Tensor, ...]:
    """`function` for each layer, of a launcher, its `settings` and its share of the `inputs`.

    Layers that do not make one launch each, all alike, go one by one.
    """
    postponed, num_layers = _Postponed(launch), len(settings)
    count = len(inputs) // num_layers
    results = tuple(
        function(postponed, *own, *inputs[index * count : (index + 1) * count])
        for index, own in enumerate(settings)
    )
    first, *_ = launches = postponed.launches
    if len(launches) == num_layers and all(each.form == first.form for each in launches):
        grid = tuple(size * num_layers if i == axis else size for i, size in enumerate(first.grid))
        by_place = zip(*(each.args for each in launches), strict=True)
        by_name = zip(first.kernel.arg_names, by_place, strict=False)
        args = tuple(
            own if isinstance(own[0], Tensor) and name != "table" else own[0]
            for name, own in by_name
        )
        launches = [_Launch(first.kernel, grid, args, first.constants | {"LAYERS": num_layers})]
    for each in launches:
        launch(each.kernel, each.grid, *each.args, **each.constants)
    return results


@triton.jit
def of_layer(pointers, layer):
    pointer = pointers[0]
    for index in tl.static_range(1, len(pointers)):
        pointer = tl.where(layer == index, pointers[index], pointer)
    return pointer
