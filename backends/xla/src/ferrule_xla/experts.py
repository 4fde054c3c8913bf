"""Experts in a loop of XLA's own, which runs only the tiles in use and copies no weights."""

from collections.abc import Hashable
from typing import Any, ClassVar

from torch import Tensor

from ferrule.backend import TiledExperts, Weight

from .runtime import native, xla_builder

Op = xla_builder.Op


class LoopedExperts(TiledExperts):
    # Each build is named anew, which would make equal layers hash apart.
    _loops: ClassVar[dict[Hashable, tuple[Any, list[Tensor]]]] = {}

    def matmul(self, tiles: Tensor, weight: Weight, experts: Tensor, count: Tensor) -> Tensor:
        given = [tiles, experts, count, weight.data]
        key = self.op.spec, weight.format, *((x.shape, x.dtype) for x in given)
        if key not in self._loops:
            self._loops[key] = self._build(weight, given)
        loop, constants = self._loops[key]
        return native._xla_user_computation("xla::experts", [*given, *constants], loop)[0]

    def _build(self, weight: Weight, given: list[Tensor]) -> tuple[Any, list[Tensor]]:
        """The body is the default `matmul` of one tile, whose gather is then a mere slice."""
        holes = [xla_builder.create_placeholder_tensor(x.shape, x.dtype) for x in given]
        index = xla_builder.create_placeholder_tensor((1,), given[1].dtype)
        tiles, experts, count, data = holes
        tile, expert = tiles.index_select(0, index), experts.index_select(0, index)
        output = super().matmul(tile, Weight(data, weight.format), expert, count)

        context = native.lowering.LoweringContext("tile")
        context.build([output])
        body = xla_builder.computation_from_module_proto("tile", context.hlo())
        parameters = context.device_parameter_id_tensor_mapping()
        places = {context.tensor_parameter_id(x): i for i, x in enumerate((index, *holes))}
        constants = {number: x for number, x in parameters.items() if number not in places}
        places |= {number: 1 + len(holes) + i for i, number in enumerate(constants)}

        def step(results: Any, turn: Any, *operands: Any) -> Any:
            offered = turn.reshape([1]), *operands
            result = Op.call(body, [offered[places[i]] for i in range(len(parameters))])
            one, zero = turn.scalar_like(1), turn.scalar_like(0)
            results = results.dynamic_update_slice(result.get_tuple_element(0), [turn, zero, zero])
            return Op.tuple([results, turn + one, *operands])

        def loop(*operands: Any) -> Any:
            zero = Op.scalar(operands[0].builder(), 0, dtype=operands[0].shape().dtype)
            zeros = zero.broadcast([len(tiles), *output.shape[1:]])
            start = [zeros, operands[2].scalar_like(0), *operands]
            end = Op.mkwhile(start, lambda _, turn, *rest: turn < rest[2], step)
            return end.get_tuple_element(0)

        shapes = xla_builder.tensor_shape([*given, *constants.values()])
        return xla_builder.create_computation("experts", loop, shapes), [*constants.values()]
