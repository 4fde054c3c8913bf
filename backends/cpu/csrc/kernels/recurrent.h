// Recurrent layers, a token at a time, so that no result depends on where a chunk ends.
#pragma once

#include "functions.h"

namespace ferrule::FERRULE_ISA {

inline void convolve(const Convolution& c, const Chunk& chunk, Index first, Index stop) {
  Index reach = c.kernel_size - 1, width = c.num_channels;
  auto input = [&](Index token, Index i) INLINED {
    if (token >= chunk.start) return load(c.input + token * width + i, stop - i);
    Index row = token - chunk.start + reach;
    return chunk.before ? load(chunk.before + row * width + i, stop - i) : Vec{};
  };
  for (Index token = chunk.start; token < chunk.stop; ++token) {
    for (Index i = first; i < stop; i += kLanes) {
      Vec sum = c.bias ? load(c.bias + i, stop - i) : Vec{};
      for (Index j = 0; j <= reach; ++j) {
        sum = fma(load(c.weight + j * width + i, stop - i), input(token - reach + j, i), sum);
      }
      store(c.output + token * width + i, activate(c.activation, sum), stop - i);
    }
  }
  for (Index j = 0; j < reach; ++j) {  // oldest first, as the state may shift in place
    for (Index i = first; i < stop; i += kLanes) {
      store(chunk.after + j * width + i, input(chunk.stop - reach + j, i), stop - i);
    }
  }
}

INLINE float inverse_length(const float* x, Index size) {
  Vec squares = {};
  for (Index i = 0; i < size; i += kLanes) {
    Vec y = load(x + i, size - i);
    squares = fma(y, y, squares);
  }
  return 1 / __builtin_sqrtf(sum_of(squares) + 1e-6f);
}

// `Count` vectors of the state's columns, each with `size` lanes in use.
template <int Count>
INLINE void scan_columns(const ScanToken& t, float key_scale, float query_scale, Index first,
                         Index size) {
  const float *before = t.before + first, *keys = t.key, *queries = t.query;
  float* after = t.after + first;
  Index key_dim = t.key_dim, stride = t.value_dim;
  Vec changes[Count] = {}, answers[Count] = {}, decay = splat(t.decay);
  for (Index k = 0; t.is_delta && k < key_dim; ++k) {
    UNROLLED
    for (int v = 0; v < Count; ++v) {
      changes[v] = fma(splat(keys[k]), load(before + k * stride + v * kLanes, size), changes[v]);
    }
  }
  UNROLLED
  for (int v = 0; v < Count; ++v) {
    Vec value = load(t.value + first + v * kLanes, size);
    changes[v] = (value - changes[v] * (t.decay * key_scale)) * (t.gain * key_scale);
  }
  for (Index k = 0; k < key_dim; ++k) {
    Vec key = splat(keys[k]), query = splat(queries[k]);
    UNROLLED
    for (int v = 0; v < Count; ++v) {
      Index at = k * stride + v * kLanes;
      Vec state = fma_once(key, changes[v], decay * load(before + at, size));
      store(after + at, state, size);
      answers[v] = fma(query, state, answers[v]);
    }
  }
  UNROLLED
  for (int v = 0; v < Count; ++v) {
    Index at = first + v * kLanes;
    store(t.output + at, answers[v] * query_scale + load(t.value + at, size) * t.skip, size);
  }
}

inline void scan(const ScanToken& t) {
  float key_scale = 1, query_scale = 1;
  if (t.is_delta) {
    key_scale = inverse_length(t.key, t.key_dim);
    query_scale = inverse_length(t.query, t.key_dim) / __builtin_sqrtf(float(t.key_dim));
  }
  Index i = 0;
  for (; i + 4 * kLanes <= t.value_dim; i += 4 * kLanes) {
    scan_columns<4>(t, key_scale, query_scale, i, kLanes);
  }
  for (; i < t.value_dim; i += kLanes) {
    scan_columns<1>(t, key_scale, query_scale, i, t.value_dim - i);
  }
}

}  // namespace ferrule::FERRULE_ISA
