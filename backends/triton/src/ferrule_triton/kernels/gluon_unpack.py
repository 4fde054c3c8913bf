"""Reading `PackedWeight` in Gluon, where one instruction works on two values of 16 bits."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .unpack import coding, has_table, look_up_code


@gluon.constexpr_function
def num_nibbles(format):
    """Of an integer. One with high bits, of which there are two at most, counts as one."""
    return 2 if coding(format, "low_bits") == 8 or has_table(format) else 1


@gluon.jit
def nibbles(
    words,
    high_words,
    INDEX: gl.constexpr,
    NIBBLE: gl.constexpr,
    DTYPE: gl.constexpr,
    FORMAT: gl.constexpr,
):
    """`(unit + nibble) * 16**NIBBLE`, for one nibble of each integer in a span's group `INDEX`.

    It is masked into a power of two, whose mantissa counts in ones or in sixteens.
    """
    LOW_BITS: gl.constexpr = coding(FORMAT, "low_bits")
    HIGH_BITS: gl.constexpr = coding(FORMAT, "high_bits")
    START: gl.constexpr = INDEX % 4 * 8 if has_table(FORMAT) else INDEX * LOW_BITS % 32
    if has_table(FORMAT):
        words = _look_up(words, INDEX // 4 % 2, FORMAT)
    values = gl.full(words.shape, unit(DTYPE) * 16**NIBBLE, DTYPE, words.type.layout)
    values = _insert(values, words, START + 4 * NIBBLE, 4 if LOW_BITS > 4 else LOW_BITS, 0)
    if HIGH_BITS:
        values = _insert(values, high_words[0].to(gl.int32), INDEX * HIGH_BITS, HIGH_BITS, LOW_BITS)
    return values


@gluon.jit
def small_floats(words, START: gl.constexpr, DTYPE: gl.constexpr, FORMAT: gl.constexpr):
    """As `small_float`, in 16 bits, over `float_unit`."""
    SIZE: gl.constexpr = coding(FORMAT, "low_bits")
    PLACE: gl.constexpr = _placing(DTYPE, SIZE, coding(FORMAT, "exponent_bits"))
    GAIN: gl.constexpr = _rebiasing(DTYPE, FORMAT) / float_unit(DTYPE, FORMAT)
    values = gl.full(words.shape, 0, DTYPE, words.type.layout)
    values = _insert(values, words, START, SIZE - 1, PLACE)
    values = _insert(values, words, START + SIZE - 1, 1, 15)
    return values if GAIN == 1 else values * gl.full(words.shape, GAIN, DTYPE, words.type.layout)


@gluon.jit
def _look_up(words, HALF: gl.constexpr, FORMAT: gl.constexpr):
    CODE: gl.constexpr = look_up_code(FORMAT, HALF)
    return gl.inline_asm_elementwise(CODE, "=r,r", [words], gl.int32, True, pack=1)


@gluon.jit
def _insert(values, words, START: gl.constexpr, SIZE: gl.constexpr, PLACE: gl.constexpr):
    """The field at the bit `START` of `words` goes to the bit `PLACE`, two values at a time."""
    CODE: gl.constexpr = _insertion(START, SIZE, PLACE)
    return gl.inline_asm_elementwise(CODE, "=r,r,r,r", [words, values], values.dtype, True, pack=2)


@gluon.constexpr_function
def _insertion(start, size, place):
    halves, shift = 0x5410 if start < 16 else 0x7632, start % 16 - place
    mask = ((1 << size) - 1 << place) * 0x10001
    return (
        f"{{ .reg .b32 both; prmt.b32 both, $1, $2, {halves};"
        f" {'shr' if shift > 0 else 'shl'}.b32 both, both, {abs(shift)};"
        f" lop3.b32 $0, both, {mask}, $3, (0xF0 & 0xCC) | 0xAA; }}"
    )


@gluon.constexpr_function
def _placing(dtype, size, exponent_bits):
    """The bit of `dtype` at which a smaller float's mantissa starts."""
    return dtype.fp_mantissa_width - (size - 1 - exponent_bits)


@gluon.constexpr_function
def _rebiasing(dtype, format):
    return 2.0 ** (dtype.exponent_bias + 1 - 2 ** (coding(format, "exponent_bits") - 1))


@gluon.constexpr_function
def float_unit(dtype, format):
    """What is left for the scales to multiply by. FP8's are otherwise too small for a float16."""
    is_left = dtype.is_fp16() and coding(format, "exponent_bits") == 4
    return _rebiasing(dtype, format) if is_left else 1.0


@gluon.constexpr_function
def unit(dtype):
    return 2.0**dtype.fp_mantissa_width
