// Fetching weights ahead of their use. Nothing here can change a result, or fault.
#pragma once

#include "vec.h"

namespace ferrule::FERRULE_ISA {

// AMD's cores with AVX-512 all have its BF16 too, so the kernels without it are tuned for Xeons.
#if defined(__AVX512F__) && !defined(__AVX512BF16__)
constexpr bool kIsXeon = true;
#else
constexpr bool kIsXeon = false;
#endif

// A Xeon's core follows each page by itself, and reads a fifth faster from four at once.
constexpr Index kCacheLineBytes = 64, kPageBytes = 4096, kNumStreams = kIsXeon ? 4 : 1;

// Weights to fetch: `stride` more bytes for each step of a tile.
struct Lookahead {
  uintptr_t address;
  Index stride;
};

enum class Cache { l1 = 3, l2 = 2 };  // as the compiler numbers them

template <Cache Level = Cache::l1>
INLINE void fetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<void*>(address), 0, int(Level));
}

// For a matmul that waits on memory. Called on each line of a stream in turn, it fetches every
// line by the time that `address` gets there, but takes the next kNumStreams pages side by side.
INLINE void fetch_stream(uintptr_t address) {
  if constexpr (kNumStreams > 1) {
    constexpr uintptr_t kWindowBytes = kNumStreams * kPageBytes;
    address += kWindowBytes - kPageBytes;
    uintptr_t line = address % kWindowBytes / kCacheLineBytes;
    address -= address % kWindowBytes;
    address += line % kNumStreams * kPageBytes + line / kNumStreams * kCacheLineBytes;
  }
  fetch(address);
}

}  // namespace ferrule::FERRULE_ISA
