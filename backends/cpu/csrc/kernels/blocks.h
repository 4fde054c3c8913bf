// How GGUF's block formats lie in a panel. `matrix.cpp` writes this layout and `unpack.h` reads it.
//
// Every weight is `scale * (digit - zero)` or `scale * digit - minimum`, with an unsigned digit of
// a few bits. A panel is a row of slices, each its scales and then its groups of 32 inputs, in as
// many bytes as the file has. A line is one field of each of the panel's outputs, side by side.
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

// The lines that open a slice. A half line holds float16.
enum class Scaling {
  plain,   // a half line for each group
  affine,  // two half lines of factors, then three lines of 6-bit scales and minimums as in GGUF
  halves,  // a half line of factors, then four lines of 8-bit scales, one for each half group
};

struct Coding {
  Index num_values, num_bytes;  // of a block in the file
  int bits;
  int zero;  // in an affine format, only what the integer sums are centred on
  Scaling scaling;
};

static constexpr bool has_blocks(Format format) { return format >= Format::q8_0; }

static constexpr Coding coding_of(Format format) {
  constexpr Coding codings[] = {
      {32, 34, 8, 128, Scaling::plain},    // q8_0
      {32, 18, 4, 8, Scaling::plain},      // q4_0
      {32, 22, 5, 16, Scaling::plain},     // q5_0
      {256, 144, 4, 0, Scaling::affine},   // q4_k
      {256, 176, 5, 16, Scaling::affine},  // q5_k
      {256, 210, 6, 32, Scaling::halves},  // q6_k
  };
  return codings[int(format) - int(Format::q8_0)];
}

// The bytes that a panel spends on this many groups, scales included.
static constexpr Index slice_bytes(Coding coding, Index num_groups) {
  return num_groups * (kGroupDepth * kPanelWidth / coding.num_values * coding.num_bytes);
}

static constexpr Index scale_bytes(Coding coding, Index num_groups) {
  return slice_bytes(coding, num_groups) - num_groups * coding.bits * kLineBytes;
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

template <Format F>
struct Blocks {
  static constexpr Format format = F;
  static constexpr Coding coding = coding_of(F);
  static constexpr int kGroupScales = coding.scaling == Scaling::halves ? 2 : 1;
  static constexpr bool kIsAffine = coding.scaling == Scaling::affine;
};

// Calls `body` with the `Blocks` of a format that has them.
template <class Body>
static inline void with_blocks(Format format, Body body) {
  if (format == Format::q8_0) return body(Blocks<Format::q8_0>{});
  if (format == Format::q4_0) return body(Blocks<Format::q4_0>{});
  if (format == Format::q5_0) return body(Blocks<Format::q5_0>{});
  if (format == Format::q4_k) return body(Blocks<Format::q4_k>{});
  if (format == Format::q5_k) return body(Blocks<Format::q5_k>{});
  if (format == Format::q6_k) return body(Blocks<Format::q6_k>{});
}

}  // namespace ferrule
