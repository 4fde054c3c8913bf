"""The CPU backend's adapter operation, against float64."""

import numpy as np
import pytest
import torch

from ferrule_cpu import _native

INPUT, OUTPUT = 0, 1


def program_of(machine, down, up, widths):
    program = _native.Program(machine, 1, 1)
    low = program.buffer(down.shape[1] * down.shape[2], False)
    program.adapt(down, up, widths, INPUT, OUTPUT, low, False)
    return program


def run(program, x, y, slots):
    output = y.clone()
    program.run([x.numpy(), output.numpy()], len(x), adapter_slots=np.array(slots, np.int32))
    return output


@pytest.mark.parametrize("isa", _native.instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("depth", "rank", "widths"), [(37, 8, [5, 3, 1]), (64, 24, [1030])])
def test_a_row_gets_its_own_slots_change_in_any_batch(isa, dtype, depth, rank, widths):
    torch.manual_seed(0)
    down = torch.zeros(3, len(widths), rank, depth, dtype=dtype)
    up = torch.zeros(3, sum(widths), rank, dtype=dtype)
    program = program_of(_native.Machine(isa, 2), down, up, widths)
    down.normal_(), up.normal_()  # in place, afterwards
    slots = [2, -1, 0, 1, 2] * 7
    x, y = torch.randn(len(slots), depth), torch.randn(len(slots), sum(widths))

    output = run(program, x, y, slots)
    for row, slot in enumerate(slots):
        parts = zip(up[slot].double().split(widths), down[slot].double(), strict=True)
        change = torch.cat([b @ a @ x[row].double() for b, a in parts]) * (slot >= 0)
        assert (output[row] - y[row] - change).abs().max() < 1e-4
    for row in range(5):
        assert torch.equal(run(program, x[[row]], y[[row]], [slots[row]])[0], output[row])


def test_nothing_outside_the_arrays_is_read():
    machine = _native.Machine("portable", 1)
    down, up = torch.zeros(2, 1, 8, 4), torch.zeros(2, 6, 8)
    with pytest.raises(ValueError, match="rows of adapters' up"):
        program_of(machine, down, up, [7])
    program, x, y = program_of(machine, down, up, [6]), torch.zeros(1, 4), torch.zeros(1, 6)
    for slots, words in (([2], "holds 2"), ([-2], "holds -2"), ([0, 0], "input must be")):
        with pytest.raises(ValueError, match=words):
            run(program, x, y, slots)
