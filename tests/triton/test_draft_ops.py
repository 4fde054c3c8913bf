"""The kernels that move rows and accept drafts, against PyTorch."""

import pytest
import torch

from ferrule.backend import DraftOps
from ferrule_cuda._gpu.draft_ops import FusedDraftOps
from ferrule_cuda._gpu.kernels.movement import gather


@pytest.fixture(params=["default", "fused"])
def ops(request, backend):
    return FusedDraftOps(backend.launch) if request.param == "fused" else DraftOps()


@pytest.fixture
def ints(backend):
    return lambda values: torch.tensor(values, dtype=torch.int32, device=backend.device)


@pytest.mark.parametrize("widths", [(2100,), (1, 40), (32, 2064, 7)], ids=str)
def test_rows_of_views_are_gathered_side_by_side(backend, randn, ints, dtype, widths):
    parts, rows = [randn(5, width + 3, dtype=dtype)[:, 3:] for width in widths], ints([4, 0, 4])
    assert torch.equal(gather(backend.launch, parts), torch.cat(parts, 1))
    assert torch.equal(gather(backend.launch, parts, rows), torch.cat(parts, 1)[rows])


def test_rows_come_back_as_they_were_put(ops, randn, ints, dtype):
    kept, x = randn(6, 2100, dtype="float32"), randn(3, 2100, dtype=dtype)
    before = kept.clone()
    ops.put_rows(kept, ints([5, 0, 2]), x)
    assert torch.equal(ops.take_rows(kept, ints([2, 5]), x.dtype), x[[2, 0]])
    assert torch.equal(kept[[1, 3, 4]], before[[1, 3, 4]])


def test_ids_that_a_drafter_lacks_get_minus_infinity(ops, randn, ints, dtype):
    logits, columns = randn(2, 3, dtype=dtype), ints([3] * 1100)
    columns[[7, 0, 1099]] = ints([0, 1, 2])
    expected = logits.new_full((2, 1100), -torch.inf)
    expected[:, [7, 0, 1099]] = logits
    assert torch.equal(ops.spread_logits(logits, columns), expected)


def test_guesses_are_accepted_up_to_the_first_wrong_one(ops, randn, ints, dtype):
    """Row 0's are all right, row 1's second is wrong, and so is row 2's first. Row 3 has one."""
    drafts = ints([[3, 0, 4, 5, 6], [3, 1, 7, 8, 9], [2, 2, 10, 11, 11], [1, 3, 12, 12, 12]])
    token_ids = ints([20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 23])
    guesses = ints([0, 0, 0, 0, 20, 24, 25, 21, 99, 28, 99, 30, 23])
    hidden, lags = randn(13, 4100, dtype=dtype), ints([9] * 13)
    sources = [6, 7, 2, 12, *range(4, 13)]
    expected_ids, expected_hidden = token_ids[sources], hidden[sources]
    ops.accept(drafts, guesses, token_ids, hidden, lags)
    assert lags.tolist() == [0, 2, 2, 0, *[9] * 9]
    assert torch.equal(token_ids, expected_ids)
    assert torch.equal(hidden, expected_hidden)


@pytest.mark.parametrize("num_cells", [1, 16, 150])
def test_each_cell_gets_the_case_of_its_rows_lag(ops, ints, num_cells):
    lags, cells = [2, 0, 1], range(2 * num_cells - 1, 0, -2)
    rows, values = [cell % 3 for cell in cells], [10 * x + lag for x in cells for lag in range(3)]
    upload = ints([*[-1] * 2 * num_cells, *cells, *rows, *values])
    ops.pick(upload, num_cells, 3, ints(lags))
    expected = [10 * x + lags[x % 3] if x % 2 else -1 for x in range(2 * num_cells)]
    assert upload[: 2 * num_cells].tolist() == expected
