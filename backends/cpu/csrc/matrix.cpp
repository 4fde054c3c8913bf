#include "matrix.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "kernels/blocks.h"

namespace ferrule {
namespace {

using Byte = unsigned char;

struct Source {
  const Byte* data;
  Index row_bytes;

  // The row that a column of a panel holds, or null for padding.
  const Byte* row(const Panels& p, Index panel, Index column) const {
    Index span = p.is_gated ? kPanelWidth / 2 : kPanelWidth, result = panel * span + column % span;
    return result < p.width ? data + (column / span * p.width + result) * row_bytes : nullptr;
  }
};

// Deals each row of one panel out in words, the unit that a lane of the kernel loads.
template <Index WordBytes>
void pack_dense(const Panels& p, Source source, Index panel, char* target) {
  constexpr Index kRunBytes = 256;  // what is written from this much of each row stays in cache
  for (Index start = 0; start < source.row_bytes; start += kRunBytes) {
    for (Index column = 0; column < kPanelWidth; ++column) {
      const Byte* row = source.row(p, panel, column);
      if (!row) continue;
      char* lane = target + column * WordBytes;
      Index at = start, stop = std::min(start + kRunBytes, source.row_bytes);
      for (; at + WordBytes <= stop; at += WordBytes) {
        std::memcpy(lane + at * kPanelWidth, row + at, WordBytes);
      }
      if (at < stop) std::memcpy(lane + at * kPanelWidth, row + at, stop - at);
    }
  }
}

uint32_t word_at(const Byte* bytes) {
  uint32_t word;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

// The four digits from `i` on of a block, one to a byte.
template <Format F>
uint32_t file_digits(const Byte* block, int i) {
  auto field = [=](int at, int shift, uint32_t mask) {
    return word_at(block + at) >> shift & mask * 0x01010101;
  };
  constexpr Coding coding = coding_of(F);
  constexpr int kBits = digits_for(coding.sums).bits;
  constexpr int kStart = coding.num_bytes - coding.num_values * kBits / 8;  // if scales come first
  if constexpr (F == Format::q8_0) {
    return word_at(block + 2 + i) ^ 0x80808080;
  } else if constexpr (F == Format::q4_0 || F == Format::iq4_nl || F == Format::mxfp4) {
    return field(kStart + i % 16, i / 16 * 4, 15);
  } else if constexpr (F == Format::q5_0) {
    uint32_t high = (word_at(block + 2) >> i & 15) * 0x00204081 & 0x01010101;  // a bit to a byte
    return field(6 + i % 16, i / 16 * 4, 15) | high << 4;
  } else if constexpr (F == Format::q4_k) {
    return field(16 + i / 64 * 32 + i % 32, i / 32 % 2 * 4, 15);
  } else if constexpr (F == Format::q5_k) {
    return field(48 + i / 64 * 32 + i % 32, i / 32 % 2 * 4, 15) | field(16 + i % 32, i / 32, 1)
                                                                      << 4;
  } else if constexpr (F == Format::q6_k) {
    return field(i / 128 * 64 + i % 64, i / 64 % 2 * 4, 15) |
           field(128 + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 3) << 4;
  } else if constexpr (F == Format::q2_k) {
    return field(16 + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 3);
  } else if constexpr (F == Format::q3_k) {
    return field(32 + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 3) | field(i % 32, i / 32, 1) << 2;
  } else if constexpr (kBits == 8) {
    return word_at(block + kStart + i);
  } else {
    uint32_t pairs = block[kStart + i / 2] | block[kStart + i / 2 + 1] << 16;
    return (pairs | pairs << 4) & 0x0F0F0F0F;
  }
}

template <class B>
void pack_scales(const Byte* block, Index num_groups, Index column, char* slice) {
  auto deal = [&](Index start, Index field_bytes, Index num_fields = 1) {
    for (Index i = 0; i < num_fields; ++i, slice += field_bytes * kPanelWidth) {
      std::memcpy(slice + column * field_bytes, block + start + i * field_bytes, field_bytes);
    }
  };
  for (Index g = 0; g < num_groups; g += B::kBlockGroups, block += B::coding.num_bytes) {
    switch (B::coding.scaling) {  // clang-format off
      case Scaling::plain:      deal(0, 2); break;
      case Scaling::affine:     deal(0, 2, 2), deal(4, 4, 3); break;
      case Scaling::halves:     deal(208, 2), deal(192, 4, 4); break;
      case Scaling::bytes:      deal(0, 4, 5); break;
      case Scaling::sixes:      deal(108, 2), deal(96, 4, 3); break;
      case Scaling::nibbles:    deal(80, 2, 2), deal(0, 4, 4); break;
      case Scaling::word:       deal(0, 4); break;
      case Scaling::exponent:   deal(0, 1); break;
      case Scaling::minifloats: deal(0, 4), deal(4, 1, 4); break;
    }  // clang-format on
  }
}

// Spreads the group that starts at a block's digit `first` over its words.
template <class B, int Step = 0, int Bit = 0>
[[gnu::always_inline]] inline void pack_group(const Byte* block, int first, uint32_t* words) {
  if constexpr (Step < kGroupSteps) {
    constexpr Piece piece = piece_of(B::A::digits.bits, Step, Bit);
    constexpr bool kIsLast = piece.next_bit == B::A::digits.bits;
    uint32_t digits = file_digits<B::format>(block, first + 4 * Step);
    words[piece.line] |= (digits & piece.mask) << piece.shift;
    pack_group<B, Step + kIsLast, kIsLast ? 0 : piece.next_bit>(block, first, words);
  }
}

template <class B>
void pack_blocks(const Panels& p, Source source, Index panel, char* slice) {
  constexpr Coding coding = B::coding;
  constexpr size_t kBlockGroups = B::kBlockGroups;
  for (Index k = 0; k < p.in_features; k += kSliceDepth) {
    size_t num_groups = std::min(kSliceDepth, p.in_features - k) / kGroupDepth;
    for (Index column = 0; column < kPanelWidth; ++column) {
      const Byte* row = source.row(p, panel, column);
      if (!row) continue;
      const Byte* blocks = row + k / coding.num_values * coding.num_bytes;
      pack_scales<B>(blocks, num_groups, column, slice);
      char* line = slice + scale_bytes(coding, num_groups) + column * (B::kIsFloat8 ? 1 : 4);
      for (size_t g = 0; g < num_groups; ++g) {
        const Byte* block = blocks + g / kBlockGroups * coding.num_bytes;
        int first = g % kBlockGroups * kGroupDepth;
        if constexpr (B::kIsFloat8) {
          for (int i = 0; i < kGroupDepth; ++i, line += kPanelWidth) *line = block[4 + first + i];
        } else {
          uint32_t words[B::A::digits.bits] = {};
          pack_group<B>(block, first, words);
          for (uint32_t word : words) std::memcpy(line, &word, sizeof word), line += kLineBytes;
        }
      }
    }
    slice += slice_bytes(coding, num_groups);
  }
}

// Gives back the pages that lie wholly within these bytes.
void discard(const Byte* data, Index num_bytes) {
  Index page_bytes = sysconf(_SC_PAGESIZE), address = reinterpret_cast<Index>(data);
  Index start = round_up(address, page_bytes),
        stop = (address + num_bytes) / page_bytes * page_bytes;
  if (start < stop) madvise(reinterpret_cast<void*>(start), stop - start, MADV_DONTNEED);
}

}  // namespace

Matrix::Matrix(Machine& machine, const void* source, Format format, Index out_features,
               Index row_bytes, bool is_gated, bool consumes, const std::vector<int8_t>& table) {
  require(out_features > 0 && row_bytes > 0, "a matrix cannot be empty");
  require(!is_gated || out_features % 2 == 0, "a gated matrix cannot have ", out_features, " rows");
  Index in_features = row_bytes / (format == Format::float32 ? 4 : 2);
  Index word_bytes = format == Format::float16 ? 2 : 4;
  auto pack = word_bytes == 2 ? pack_dense<2> : pack_dense<4>;
  if (has_blocks(format)) {
    Coding coding = coding_of(format);
    require(row_bytes % coding.num_bytes == 0, "a row of ", row_bytes,
            " bytes is not whole blocks of ", coding.num_bytes);
    in_features = row_bytes / coding.num_bytes * coding.num_values, word_bytes = 2;
    Digits digits = digits_for(coding.sums);
    require_size("a format's table", table.size(), digits.table_bits ? sizeof panels.table : 0);
    for (int entry : table) {
      require(-digits.zero <= entry && entry <= digits.zero, "a table cannot hold ", entry);
    }
    with_blocks(format, [&](auto blocks) { pack = pack_blocks<decltype(blocks)>; });
  }
  Index panel_bytes = round_up(row_bytes, word_bytes) * kPanelWidth;
  Index num_panels = ceil_div(out_features, kPanelWidth);
  Index width = is_gated ? out_features / 2 : out_features;

  std::lock_guard lock(machine.mutex);
  storage = machine.allocate_weights(num_panels * panel_bytes);
  panels = {storage.get(), format, is_gated, in_features, width, num_panels, panel_bytes, {}};
  if (has_blocks(format)) std::copy(table.begin(), table.end(), panels.table);
  Source rows = {static_cast<const Byte*>(source), row_bytes};
  machine.team.run(num_panels, [&](Index panel, Index) {
    pack(panels, rows, panel, storage.get() + panel * panel_bytes);
    Index num_rows = std::min(kPanelWidth, out_features - panel * kPanelWidth);
    if (consumes && !is_gated) discard(rows.row(panels, panel, 0), num_rows * row_bytes);
  });
  if (consumes) discard(rows.data, out_features * row_bytes);
  machine.team.rest();
}

}  // namespace ferrule
