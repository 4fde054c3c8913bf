"""What the rules for tiles promise, whatever the sizes."""

import random

import pytest
import torch

from ferrule_cuda._gpu import tiles
from ferrule_cuda._gpu.chip import Chip, cdiv

CHIPS = Chip(num_cores=132, is_hopper=True, has_gluon=True), Chip(num_cores=108)
NUM_ROWS = (1, 2, *tiles.ROW_TILES, 513, 16384)


def sizes():
    draw = random.Random(0)
    for _ in range(200):
        yield round(2 ** draw.uniform(3, 15)), 64 * round(2 ** draw.uniform(0, 9))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float32])
def test_deterministic_matmuls_cut_the_depth_alike_for_any_number_of_rows(chip, dtype):
    def cuts(num_rows, size, depth):
        tile = tiles.for_matmul(
            chip, dtype, num_rows, size, depth, may_split=True, deterministic=True
        )
        assert tile.rows > 1
        length = cdiv(depth, tile.depth * tile.num_partials) * tile.depth
        return tuple(length * partial for partial in range(tile.num_partials))

    for each in sizes():
        assert len({cuts(num_rows, *each) for num_rows in NUM_ROWS}) == 1, each


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("format", ["q4_k", "q8_0"])
def test_deterministic_blocks_have_as_many_partial_sums_for_any_number_of_rows(chip, format):
    settings = {"format": format, "may_split": True, "deterministic": True}
    for each in sizes():
        chosen = [tiles.for_blocks(chip, torch.bfloat16, n, *each, **settings) for n in NUM_ROWS]
        assert len({(tile.num_partials, tile.depth, tile.in_gluon) for tile in chosen}) == 1, each
        assert min(tile.rows for tile in chosen) > 1
