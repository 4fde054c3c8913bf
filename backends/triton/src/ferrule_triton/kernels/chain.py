"""Dependent launch: with `CHAINED`, a kernel starts while those before it still run.

Until `wait_for_inputs` it may read weights and the step's upload, and write nothing. Some program
of every kernel must wait, since the next kernel waits for this one alone. Matmuls of many rows,
and the experts' first, wait before they start the next, so that one may read their input at once.
"""

import triton
import triton.language as tl

PREFETCH_BYTES = tl.constexpr(4096)


@triton.jit
def start_next(CHAINED: tl.constexpr):
    if CHAINED:
        _run("griddepcontrol.launch_dependents; // $0")


@triton.jit
def wait_for_inputs(CHAINED: tl.constexpr):
    if CHAINED:
        _run("griddepcontrol.wait; // $0")


@triton.jit
def prefetch(pointer, num_bytes, CHAINED: tl.constexpr):
    """All programs together ask L2 for the first `num_bytes`, and do not wait for them."""
    if CHAINED:
        prefetch_pages(pointer, num_bytes, tl.arange(0, 128))


@triton.jit
def prefetch_pages(pointer, num_bytes, rounds):
    """Each program asks for a page in each of its `rounds`."""
    pages = tl.program_id(0) + tl.num_programs(0) * rounds
    is_wanted = pages < num_bytes // PREFETCH_BYTES
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0;"
        " @p cp.async.bulk.prefetch.L2.global [$1], 4096; } // $0",
        "=r,l,r",
        [pointer.to(tl.int64) + pages.to(tl.int64) * PREFETCH_BYTES, is_wanted.to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _run(INSTRUCTION: tl.constexpr):
    tl.inline_asm_elementwise(INSTRUCTION, "=r", [], dtype=tl.int32, is_pure=False, pack=1)
