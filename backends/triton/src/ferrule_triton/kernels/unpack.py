"""Reading `PackedWeight`, one group of columns with its scale at a time.

Converting an integer to a float is slower than the memory. So a field is masked into the mantissa
of a power of two, which is taken off again by the FMA that scales it. A small float's bits are
moved into a float32's places, where they are a fixed share of it, subnormals included.

Triton unpacks in the matrix unit's own layout only if all that it starts from are loads and
constants. A `tl.arange` or an argument among the operands sends every weight through shared memory.
"""

# In a kernel, a tuple that grows can have no annotation.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from .. import packing

SPAN = tl.constexpr(packing.SPAN)


@triton.constexpr_function
def coding(format, field):
    return getattr(packing.CODINGS[format], field)


@triton.constexpr_function
def has_table(format):
    return bool(packing.CODINGS[format].table)


@triton.constexpr_function
def groups_per_word(format):
    return packing.SPAN // packing.CODINGS[format].group // (2 * packing.CODINGS[format].num_pairs)


@triton.constexpr_function
def _table_word(format, index):
    """Four entries of the table, each plus 128."""
    entries = packing.CODINGS[format].table[4 * index : 4 * index + 4]
    return int.from_bytes(bytes(entry + 128 for entry in entries), "little", signed=True)


@triton.constexpr_function
def look_up_code(format, half):
    """PTX that turns the four nibbles of half a word into their bytes of the table.

    `prmt` picks among eight bytes. So each half of the table gives four, and a third chooses.
    """
    a, b, c, d = (hex(_table_word(format, index) % 2**32) for index in range(4))
    return (
        f"{{ .reg .b32 picks, lower, upper; shr.b32 picks, $1, {16 * half};"
        " and.b32 lower, picks, 0x7777;"
        f" prmt.b32 upper, {c}, {d}, lower; prmt.b32 lower, {a}, {b}, lower;"
        " shr.b32 picks, picks, 1; lop3.b32 picks, picks, 0x4444, 0x3210, (0xF0 & 0xCC) | 0xAA;"
        " prmt.b32 $0, lower, upper, picks; }"
    )


@triton.jit
def load_span(weights, span, rows, FORMAT: tl.constexpr):
    """The words of each plane, for `unpack_group`."""
    low, high, scales, height = weights
    GROUP: tl.constexpr = coding(FORMAT, "group")
    NUM_WORDS: tl.constexpr = 8 * coding(FORMAT, "low_bits")
    scales += (span * coding(FORMAT, "num_pairs") * height + rows[:, None]) * 2 + tl.arange(0, 2)
    rows, columns = (span * height + rows[:, None]).to(tl.int64), tl.arange(0, GROUP)[None, :]
    low_words, high_words, scale_words = (), (), ()
    for FIRST in tl.static_range(0, NUM_WORDS, GROUP):
        low_words += (tl.load(low + rows * NUM_WORDS + FIRST + columns),)
    if coding(FORMAT, "high_bits"):
        high_words += (tl.load(high + rows * GROUP + columns).to(tl.int32),)
    # Words go in pairs: a tile with fewer words than threads is copied by only a few of them.
    for PAIR in tl.static_range(coding(FORMAT, "num_pairs")):
        first, second = tl.load(scales + PAIR * 2 * height).split()
        scale_words += (first[:, None], second[:, None])
    return low_words, high_words, scale_words


@triton.jit
def unpack_group(
    stored, INDEX: tl.constexpr, FORMAT: tl.constexpr, EXACT: tl.constexpr, PTX: tl.constexpr
):
    """[num_rows, group] float32.

    Unless `EXACT`, a weight that is no float may be off by 2**-12 of its scale.
    """
    low_words, high_words, scale_words = stored
    LOW_BITS: tl.constexpr = coding(FORMAT, "low_bits")
    HIGH_BITS: tl.constexpr = coding(FORMAT, "high_bits")
    EXPONENT_BITS: tl.constexpr = coding(FORMAT, "exponent_bits")
    FIELDS: tl.constexpr = 32 // LOW_BITS
    START: tl.constexpr = INDEX % FIELDS * LOW_BITS
    # A field starts at bit 11 or above, which leaves bits to round in. Neighbours share a shift.
    SHARERS: tl.constexpr = 1 if has_table(FORMAT) else 1 + (12 - LOW_BITS - HIGH_BITS) // LOW_BITS
    PLACE: tl.constexpr = 11 + INDEX % FIELDS % SHARERS * LOW_BITS

    words = low_words[INDEX // FIELDS]
    gains, mins = group_scales(scale_words, INDEX, FORMAT, PTX)
    if EXPONENT_BITS:
        result = small_float(words, START, LOW_BITS, EXPONENT_BITS) * gains
    else:
        if has_table(FORMAT):
            bits = _insert_entry(_power(PLACE), words, START, PLACE, FORMAT, PTX)
        else:
            bits = _insert(_power(PLACE), words, START, LOW_BITS, PLACE, PTX)
        if HIGH_BITS:
            words = high_words[0]
            bits = _insert(bits, words, INDEX * HIGH_BITS, HIGH_BITS, PLACE + LOW_BITS, PTX)
        values = bits.to(tl.float32, bitcast=True)
        if coding(FORMAT, "scaling") == "words":
            zeros = scale_words[INDEX // groups_per_word(FORMAT)]
            bases = _insert(_power(PLACE), zeros, 0, LOW_BITS, PLACE, PTX)
            bases = bases.to(tl.float32, bitcast=True)
            result = (values - bases) * gains if EXACT else values * gains - bases * gains
        else:
            BASE: tl.constexpr = 2.0 ** (23 - PLACE) + coding(FORMAT, "zero")
            if EXACT:
                result = (values - BASE) * gains - mins
            else:
                result = values * gains + (gains * -BASE - mins)
    return result


@triton.jit
def group_scales(scale_words, INDEX: tl.constexpr, FORMAT: tl.constexpr, PTX: tl.constexpr):
    """The gains and the mins of one group."""
    SCALING: tl.constexpr = coding(FORMAT, "scaling")
    ZERO: tl.constexpr = coding(FORMAT, "zero")
    mins = 0.0
    if SCALING == "halves":
        gains = half(scale_words[INDEX // 2] >> INDEX % 2 * 16)
    elif SCALING == "factors":
        factors, words = scale_words[4], scale_words[INDEX // 4]
        if has_table(FORMAT):  # a float32 leaves the FMA no bits to spare
            steps = _scaled_field(words, INDEX % 4 * 8, 8, 1.0, 128, PTX)
            gains = steps * factors.to(tl.float32, bitcast=True)
        else:
            gains = _scaled_field(words, INDEX % 4 * 8, 8, half(factors), 128 if ZERO else 0, PTX)
        if not ZERO:
            words = scale_words[2 + INDEX // 4]
            mins = _scaled_field(words, INDEX % 4 * 8, 8, half(factors >> 16), 0, PTX)
    elif SCALING == "nibbles":
        factors, words = scale_words[4], scale_words[INDEX // 4]
        gains = _scaled_field(words, INDEX % 4 * 8, 4, half(factors), 0, PTX)
        mins = _scaled_field(words, INDEX % 4 * 8 + 4, 4, half(factors >> 16), 0, PTX)
    elif SCALING == "words":
        words = scale_words[INDEX // groups_per_word(FORMAT)]
        words = words if coding(FORMAT, "exponent_bits") else words & -256
        gains = words.to(tl.float32, bitcast=True)
    elif SCALING == "exponents":
        words = scale_words[INDEX // 4] >> INDEX % 4 * 8
        gains = ((words & 255) << 23).to(tl.float32, bitcast=True)
    else:
        factors = scale_words[INDEX // 4 * 2].to(tl.float32, bitcast=True)
        gains = small_float(scale_words[INDEX // 4 * 2 + 1], INDEX % 4 * 8, 8, 4) * factors
    return gains, mins


@triton.jit
def small_float(words, START: tl.constexpr, SIZE: tl.constexpr, EXPONENT_BITS: tl.constexpr):
    """The e4m3 or e2m1 that starts at the bit `START` of `words`."""
    MASK: tl.constexpr = -(1 << 31) | (1 << SIZE - 1) - 1 << 24 + EXPONENT_BITS - SIZE
    bits = (words << (32 - SIZE - START) >> (8 - EXPONENT_BITS)) & MASK
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (128 - 2 ** (EXPONENT_BITS - 1))


@triton.jit
def _insert_entry(
    bits, words, START: tl.constexpr, PLACE: tl.constexpr, FORMAT: tl.constexpr, PTX: tl.constexpr
):
    """As `_insert`, for the byte of the format's table that the nibble picks."""
    if PTX:
        CODE: tl.constexpr = look_up_code(FORMAT, START // 16)
        entries = tl.inline_asm_elementwise(CODE, "=r,r", [words], tl.int32, is_pure=True, pack=1)
    else:
        indices = words >> START
        is_odd = (indices & 4) != 0
        lower = tl.where(is_odd, _table_word(FORMAT, 1), _table_word(FORMAT, 0))
        upper = tl.where(is_odd, _table_word(FORMAT, 3), _table_word(FORMAT, 2))
        entries = tl.where((indices & 8) != 0, upper, lower) >> (indices & 3) * 8
    return _insert(bits, entries, START % 16 * 2 if PTX else 0, 8, PLACE, PTX)


@triton.jit
def _insert(
    bits, words, START: tl.constexpr, SIZE: tl.constexpr, PLACE: tl.constexpr, PTX: tl.constexpr
):
    """`bits`, with the field that starts at the bit `START` of `words` put at the bit `PLACE`."""
    moved = words >> (START - PLACE) if START > PLACE else words << (PLACE - START)
    MASK: tl.constexpr = (1 << SIZE) - 1 << PLACE
    if PTX:  # with two constants, the assembler would take two instructions
        zeros = tl.zeros_like(moved)
        result = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, (0xF0 & 0xCC) | 0xAA;",
            "=r,r,r,r",
            [moved, zeros | MASK, zeros | bits],
            dtype=tl.int32,
            is_pure=True,
            pack=1,
        )
    else:
        result = moved & MASK | bits
    return result


@triton.constexpr_function
def _power(place):
    """The bits of `2.0 ** (23 - place)`, whose mantissa counts in ones from the bit `place`."""
    return 150 - place << 23


@triton.jit
def half(bits):
    """The float16 in the lower 16."""
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _scaled_field(
    words, START: tl.constexpr, SIZE: tl.constexpr, factor, ZERO: tl.constexpr, PTX: tl.constexpr
):
    bits = _insert(_power(15), words, START, SIZE, 15, PTX)
    return bits.to(tl.float32, bitcast=True) * factor + factor * -(256.0 + ZERO)
