// How the quantised formats lie in a panel. `matrix.cpp` writes this layout and `unpack.h` reads it.
//
// Every weight is `scale * (digit - zero)` or `scale * digit - minimum`, with an unsigned digit of
// a few bits, perhaps from a table. A panel is a row of slices, each its scales and then its groups
// of 32 inputs, in as many bytes as its blocks have. A line is one field of each of the panel's
// outputs, side by side. FP8 is the exception: it has a line of bytes for each input.
//
// A group is eight steps, and a step is a word of four digits. With `n` bits to a digit, a group
// takes `n` lines of words: the first `n` steps lie in the low bits of their bytes, where one mask
// frees them, and the other steps run through the bits that are left.
#pragma once

#include "api.h"

namespace ferrule {

constexpr Index kGroupDepth = 32, kGroupSteps = 8;
constexpr Index kSliceGroups = kSliceDepth / kGroupDepth;
constexpr Index kLineBytes = kPanelWidth * 4, kHalfLineBytes = kPanelWidth * 2;

// The lines that open a slice: the fields of each block in turn.
enum class Scaling {
  plain,     // a float16
  affine,    // two float16 factors, then three words of 6-bit scales and minimums as in GGUF
  halves,    // a float16 factor, then four words of 8-bit scales, one for each half group
  bytes,     // the same with a float32 factor
  sixes,     // a float16 factor, then three words of 6-bit scales as in GGUF
  nibbles,   // two float16 factors, then four words with a scale and a minimum in each byte
  word,      // a float32, whose lowest byte is the zero of any integers
  exponent,  // an e8m0 byte
  minifloats,  // a float32 factor, then four e4m3 bytes
};

// What the integer sums need to know of a format. Formats that agree in it share their kernels.
enum class Sums { q8_0, q4_0, q5_0, q4_k, q5_k, q6_k, q2_k, q3_k, int8, mxfp4, table, none };

struct Digits {
  int bits;
  int zero;  // if affine, only what the integer sums are centred on
  int group_scales;
  bool is_affine;
  int table_bits = 0;  // of a table's entries, once they have the zero added
};

static constexpr Digits digits_for(Sums sums) {
  constexpr Digits all[] = {
      {8, 128, 1, false},     // q8_0
      {4, 8, 1, false},       // q4_0
      {5, 16, 1, false},      // q5_0
      {4, 0, 1, true},        // q4_k
      {5, 16, 1, true},       // q5_k
      {6, 32, 2, false},      // q6_k
      {2, 0, 2, true},        // q2_k
      {3, 4, 2, false},       // q3_k
      {8, 128, 1, true},      // int8
      {4, 12, 1, false, 5},   // mxfp4
      {4, 128, 2, false, 8},  // table
      {8, 0, 1, false},       // none
  };
  return all[int(sums)];
}

struct Coding {
  Index num_values, num_bytes;  // of a block
  Sums sums;
  Scaling scaling;
};

static constexpr bool has_blocks(Format format) { return format >= Format::q8_0; }

static constexpr Coding coding_of(Format format) {
  constexpr Coding codings[] = {
      {32, 34, Sums::q8_0, Scaling::plain},        // q8_0
      {32, 18, Sums::q4_0, Scaling::plain},        // q4_0
      {32, 22, Sums::q5_0, Scaling::plain},        // q5_0
      {256, 144, Sums::q4_k, Scaling::affine},     // q4_k
      {256, 176, Sums::q5_k, Scaling::affine},     // q5_k
      {256, 210, Sums::q6_k, Scaling::halves},     // q6_k
      {256, 84, Sums::q2_k, Scaling::nibbles},     // q2_k
      {256, 110, Sums::q3_k, Scaling::sixes},      // q3_k
      {32, 18, Sums::table, Scaling::plain},       // iq4_nl
      {32, 17, Sums::mxfp4, Scaling::exponent},    // mxfp4
      {128, 68, Sums::q4_k, Scaling::word},        // int4_g128
      {32, 20, Sums::q4_k, Scaling::word},         // int4_g32
      {128, 132, Sums::int8, Scaling::word},       // int8_g128
      {32, 36, Sums::int8, Scaling::word},         // int8_g32
      {128, 132, Sums::none, Scaling::word},       // fp8_g128
      {32, 36, Sums::none, Scaling::word},         // fp8_g32
      {64, 40, Sums::table, Scaling::minifloats},  // fp4_g16
      {256, 148, Sums::table, Scaling::bytes},     // table
  };
  return codings[int(format) - int(Format::q8_0)];
}

// The bytes that a panel spends on this many groups, scales included.
static constexpr Index slice_bytes(Coding coding, Index num_groups) {
  return num_groups * (kGroupDepth * kPanelWidth / coding.num_values * coding.num_bytes);
}

static constexpr Index scale_bytes(Coding coding, Index num_groups) {
  return slice_bytes(coding, num_groups) - num_groups * digits_for(coding.sums).bits * kLineBytes;
}

// Bits of a step's digits that lie together: `lines[line] >> shift & mask` puts them in place.
struct Piece {
  int line, shift;
  uint32_t mask;
  int next_bit;
};

static constexpr Piece piece_of(int bits, int step, int bit) {
  if (step < bits) return {step, 0, ((1u << bits) - 1) * 0x01010101, bits};
  int num_spare = 8 - bits, at = (step - bits) * bits + bit, from = bits + at % num_spare;
  int next_bit = bit + 8 - from < bits ? bit + 8 - from : bits;
  return {at / num_spare, from - bit, ((1u << next_bit) - (1u << bit)) * 0x01010101, next_bit};
}

template <Sums S>
struct Arithmetic {
  static constexpr Digits digits = digits_for(S);
  static constexpr int kGroupScales = digits.group_scales;
  static constexpr bool kIsAffine = digits.is_affine;
};

template <Format F>
struct Blocks {
  static constexpr Format format = F;
  static constexpr Coding coding = coding_of(F);
  static constexpr bool kIsFloat8 = coding.sums == Sums::none;
  static constexpr Index kBlockGroups = coding.num_values / kGroupDepth;
  using A = Arithmetic<coding.sums>;
};

// Calls `body` with the `Blocks` of a format that has them.
template <Format F = Format::q8_0, class Body>
static inline void with_blocks(Format format, Body body) {
  if (format == F) return body(Blocks<F>{});
  if constexpr (F != Format::table) with_blocks<static_cast<Format>(int(F) + 1)>(format, body);
}

}  // namespace ferrule
