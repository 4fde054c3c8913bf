"""Reading `PackedWeight`, one group of columns with its scale at a time.

Converting an integer to a float is slower than the memory. So a field is masked into the mantissa
of a power of two, which is taken off again by the FMA that scales it.

Triton unpacks in the matrix unit's own layout only if all that it starts from are loads and
constants. A `tl.arange` or an argument among the operands sends every weight through shared memory.
"""

import triton
import triton.language as tl

from .. import packing

SPAN = tl.constexpr(packing.SPAN)


@triton.constexpr_function
def coding(format, field):
    return getattr(packing.CODINGS[format], field)


@triton.jit
def load_group(
    weights,
    span,
    rows,
    INDEX: tl.constexpr,
    FORMAT: tl.constexpr,
    EXACT: tl.constexpr,
    PTX: tl.constexpr,
):
    """[len(rows), group] float32. The groups of a span share their loads.

    Unless `EXACT`, a weight of a K format may be off by 2**-12 of its scale.
    """
    low, high, scales, height = weights
    GROUP: tl.constexpr = coding(FORMAT, "group")
    LOW_BITS: tl.constexpr = coding(FORMAT, "low_bits")
    HIGH_BITS: tl.constexpr = coding(FORMAT, "high_bits")
    ZERO: tl.constexpr = coding(FORMAT, "zero")
    HAS_FACTORS: tl.constexpr = coding(FORMAT, "has_factors")
    FIELDS: tl.constexpr = 32 // LOW_BITS
    # A field starts at bit 11 or above, which leaves bits to round in. Neighbours share a shift.
    SHARERS: tl.constexpr = 1 + (12 - LOW_BITS - HIGH_BITS) // LOW_BITS
    PLACE: tl.constexpr = 11 + INDEX % FIELDS % SHARERS * LOW_BITS
    scales += (span * (3 if HAS_FACTORS else 2) * height + rows[:, None]) * 2 + tl.arange(0, 2)
    rows, columns = (span * height + rows[:, None]).to(tl.int64), tl.arange(0, GROUP)[None, :]

    words = tl.load(low + rows * (8 * LOW_BITS) + INDEX // FIELDS * GROUP + columns)
    bits = _insert(_power(PLACE), words, INDEX % FIELDS * LOW_BITS, LOW_BITS, PLACE, PTX)
    if HIGH_BITS:
        words = tl.load(high + rows * GROUP + columns).to(tl.int32)
        bits = _insert(bits, words, INDEX * HIGH_BITS, HIGH_BITS, PLACE + LOW_BITS, PTX)
    values = bits.to(tl.float32, bitcast=True)
    BASE: tl.constexpr = 2.0 ** (23 - PLACE) + ZERO

    mins = 0.0
    if HAS_FACTORS:
        factors, words = _word(scales, 4, height), _word(scales, INDEX // 4, height)
        gains = _scaled_byte(words, INDEX % 4, _half(factors), 128 if ZERO else 0, PTX)
        if not ZERO:
            words = _word(scales, 2 + INDEX // 4, height)
            mins = _scaled_byte(words, INDEX % 4, _half(factors >> 16), 0, PTX)
    else:
        gains = _half(_word(scales, INDEX // 2, height) >> INDEX % 2 * 16)
    return (values - BASE) * gains - mins if EXACT else values * gains + (gains * -BASE - mins)


@triton.jit
def _insert(
    bits, words, START: tl.constexpr, SIZE: tl.constexpr, PLACE: tl.constexpr, PTX: tl.constexpr
):
    """`bits`, with the field that starts at the bit `START` of `words` put at the bit `PLACE`."""
    moved = words >> (START - PLACE) if START > PLACE else words << (PLACE - START)
    mask = tl.full(words.shape, (1 << SIZE) - 1 << PLACE, tl.int32)
    if PTX:  # with two constants, the assembler would take two instructions
        bits = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, (0xF0 & 0xCC) | 0xAA;",
            "=r,r,r,r",
            [moved, mask, bits],
            dtype=tl.int32,
            is_pure=True,
            pack=1,
        )
    else:
        bits |= moved & mask
    return bits


@triton.jit
def _power(PLACE: tl.constexpr):
    """The bits of `2.0 ** (23 - PLACE)`, whose mantissa counts in ones from the bit `PLACE`."""
    return tl.full((1, 1), 150 - PLACE << 23, tl.int32)


@triton.jit
def _word(scales, INDEX: tl.constexpr, height):
    """Words go in pairs: a tile with fewer words than threads is copied by only a few of them."""
    return tl.load(scales + INDEX // 2 * 2 * height).split()[INDEX % 2][:, None]


@triton.jit
def _half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _scaled_byte(words, INDEX: tl.constexpr, factor, ZERO: tl.constexpr, PTX: tl.constexpr):
    bits = _insert(_power(15), words, INDEX * 8, 8, 15, PTX)
    return bits.to(tl.float32, bitcast=True) * factor + factor * -(256.0 + ZERO)
