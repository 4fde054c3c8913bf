// Rotary embeddings, the cache write, and paged attention with a running softmax.
//
// A context is cut into spans at fixed positions. Each has a softmax of its own, they are joined in
// order, and a token that a query cannot see adds exactly zero. So a query gets the same bits
// whichever others share its tile, and whichever threads take its spans.
#pragma once

#include "functions.h"
#include "tile.h"

namespace ferrule::FERRULE_ISA {

constexpr Index kScoreStride = kSpanTokens + 4 * kLanes;  // a tile may overrun its last token

template <class T>
INLINE T* page_of(const Attention& a, Index slot, Index kv_head) {
  Index head = slot / kPageTokens * a.num_kv_heads + kv_head;
  return static_cast<T*>(a.cache) + head * 2 * kPageTokens * a.head_dim;
}

INLINE float* head_of(const Attention& a, Index token, Index head) {
  return a.qkv + (token * (a.num_heads + 2 * a.num_kv_heads) + head) * a.head_dim;
}

inline void rotate(float* head, const float* cos_sin, Index half) {
  for (Index i = 0; i < half; i += kLanes) {
    Index count = half - i;
    Vec cos = load(cos_sin + i, count), sin = load(cos_sin + half + i, count);
    Vec x = load(head + i, count), y = load(head + half + i, count);
    store(head + i, fma(x, cos, -(y * sin)), count);
    store(head + half + i, fma(y, cos, x * sin), count);
  }
}

inline void rotate_and_store(const Attention& a, Index token, Index position, Index slot) {
  for (Index head = 0; a.rotary_dim && head < a.num_heads + a.num_kv_heads; ++head) {
    rotate(head_of(a, token, head), a.cos_sin + position * a.rotary_dim, a.rotary_dim / 2);
  }
  with_type(a.format, [&](auto type) {
    using T = decltype(type);
    for (Index head = 0; head < a.num_kv_heads; ++head) {
      const float* key = head_of(a, token, a.num_heads + head);
      const float* value = key + a.num_kv_heads * a.head_dim;
      T* page = page_of<T>(a, slot, head);
      T* values = page + slot % kPageTokens * a.head_dim;
      T* keys = page + kPageTokens * a.head_dim + slot % kPageTokens;
      for (Index d = 0; d < a.head_dim; d += kLanes) {
        Index count = min(kLanes, a.head_dim - d);
        store(values + d, load(value + d, count), count);
        T lanes[kLanes];
        store(lanes, load(key + d, count));
        for (Index i = 0; i < count; ++i) keys[(d + i) * kPageTokens] = lanes[i];
      }
    }
  });
}

// What the sums so far, and those of the next span, are multiplied by when they are joined.
struct Factors {
  float earlier, later;

  INLINE void join(float* sums, Vec more) const {
    store(sums, fma(load(sums), splat(earlier), more * later));
  }
};

// One query's view of the context, and its softmax so far.
struct Softmax {
  Index start, stop;
  float best, mass;
  const float* bias;  // for each key, or null

  INLINE Factors join(float span_best, float span_mass) {
    float top = span_best > best ? span_best : best;
    Vec factors = exp(Vec{best, span_best} - Vec{top, top});
    best = top;
    mass = mass * factors[0] + span_mass * factors[1];
    return {factors[0], factors[1]};
  }
};

// What a `state` holds.
struct State {
  Index stride;
  Softmax* rows;
  float *queries, *sums;  // [num_rows, stride]

  INLINE State(const Attention& a, const Queries& q, float* memory)
      : stride(round_up(a.head_dim, kLanes)),
        rows(reinterpret_cast<Softmax*>(memory)),
        queries(memory + q.num_rows * 16),
        sums(queries + q.num_rows * stride) {}
};

// The part of one span that a tile of queries sees, counted from the span's `origin`.
template <class T>
struct Span {
  const T* const* pages;  // past the context's end, its last page again
  Index origin, start, stop, head_dim;
};

// scores[r][t] = queries[r] . keys[t], for whole vectors of tokens: `soften` masks the excess.
template <class T, int Rows>
void score(const Span<T>& span, const float* queries, Index stride, float* scores) {
  constexpr int kVecs = tile_vecs(Rows);
  constexpr Index kPagesAhead = (kVecs * kLanes + kPageTokens - 1) / kPageTokens;
  Index head_dim = span.head_dim, half_page = kPageTokens * head_dim;
  for (Index t = span.start / kPageTokens * kPageTokens; t < span.stop; t += kVecs * kLanes) {
    const T *keys[kVecs], *next_keys[kVecs];
    UNROLLED
    for (int v = 0; v < kVecs; ++v) {
      size_t token = t + v * kLanes;
      keys[v] = span.pages[token / kPageTokens] + half_page + token % kPageTokens;
      next_keys[v] = span.pages[token / kPageTokens + kPagesAhead] + half_page;
    }
    Tile<Rows, kVecs> tile;
    for (Index d = 0; d < head_dim; ++d) {
      tile.add(queries + d, stride, [&](int v) {
        if (Rows < kTileRows && v * kLanes % kPageTokens == 0) {  // few rows wait on memory
          __builtin_prefetch(keys[v] + d * kPageTokens - half_page, 0, 2);
          __builtin_prefetch(next_keys[v] + d * kPageTokens, 0, 2);
        }
        return load(keys[v] + d * kPageTokens);
      });
    }
    tile.each(
        [&](int r, int v) { store(scores + r * kScoreStride + t + v * kLanes, tile.sums[r][v]); });
  }
}

// Turns one row's scores into weights, and joins them to its softmax.
inline Factors soften(const Attention& a, Softmax& row, Index origin, Index start, Index stop,
                      float* scores) {
  Index first = start / kLanes * kLanes;
  int32_t seen_from = int32_t(row.start - origin), seen_to = int32_t(row.stop - origin);
  float scale = a.scale, cap = a.soft_cap;
  for (Index t = start; row.bias && t < stop; t += kLanes) {
    Vec bias = load(row.bias + origin + t, stop - t);
    store(scores + t, fma(bias, splat(1 / scale), load(scores + t)));
  }
  Vec bests = splat(-__FLT_MAX__);
  for (Index t = first; t < stop; t += kLanes) {
    Vec x = load(scores + t) * scale;
    if (cap) x = cap * tanh(x / cap);
    if (t < seen_from || t + kLanes > seen_to) {
      Ints tokens = lane_numbers() + int32_t(t);
      x = ((tokens >= seen_from) & (tokens < seen_to)) ? x : splat(-kInfinity);
    }
    store(scores + t, x);
    bests = max(x, bests);
  }
  float best = max_of(bests);
  Vec mass = {};
  for (Index t = first; t < stop; t += kLanes) {
    Vec weight = exp(load(scores + t) - best);
    store(scores + t, weight);
    mass += weight;
  }
  return row.join(best, sum_of(mass));
}

// Joins weights[r] @ values to sums[r], for `Vecs` vectors of channels from `d`.
// Lanes past the head's end read on into the page, and are never used.
template <class T, int Rows, int Vecs>
void mix(const Span<T>& span, const float* weights, const Factors* factors, Index d, float* sums,
         Index stride) {
  Tile<Rows, Vecs> tile;
  for (size_t t = span.start; t < size_t(span.stop);) {
    const T* value = span.pages[t / kPageTokens] + t % kPageTokens * span.head_dim + d;
    size_t stop = min(span.stop, (t / kPageTokens + 1) * kPageTokens);
    for (; t < stop; ++t, value += span.head_dim) {
      tile.add(weights + t, kScoreStride, [=](int v) { return load(value + v * kLanes); });
    }
  }
  tile.each(
      [&](int r, int v) { factors[r].join(sums + r * stride + d + v * kLanes, tile.sums[r][v]); });
}

template <class T, int Rows>
void attend_span(const Attention& a, const Span<T>& span, Softmax* rows, const float* queries,
                 float* sums, Index stride) {
  alignas(64) float scores[Rows * kScoreStride];
  Factors factors[Rows];
  score<T, Rows>(span, queries, stride, scores);
  for (int r = 0; r < Rows; ++r) {
    factors[r] = soften(a, rows[r], span.origin, span.start, span.stop, scores + r * kScoreStride);
  }
  constexpr int kVecs = tile_vecs(Rows);
  Index d = 0;
  for (; d + kVecs * kLanes <= a.head_dim; d += kVecs * kLanes) {
    mix<T, Rows, kVecs>(span, scores, factors, d, sums, stride);
  }
  for (; d < a.head_dim; d += kLanes) mix<T, Rows, 1>(span, scores, factors, d, sums, stride);
}

template <class T>
void attend_context(const Attention& a, const Queries& q, Index first_span, Index stop_span,
                    const State& state) {
  Softmax* rows = state.rows;
  Index start = max(rows[0].start, first_span * kSpanTokens);
  Index stop = min(rows[q.num_rows - 1].stop, stop_span * kSpanTokens);
  for (Index origin = start / kSpanTokens * kSpanTokens; origin < stop; origin += kSpanTokens) {
    constexpr Index kNumPages = kSpanTokens / kPageTokens + 8;  // with overrun and lookahead
    const T* pages[kNumPages];
    for (Index i = 0; i < kNumPages; ++i) {
      uint32_t position = min(max(origin + i * kPageTokens, start), stop - 1), size = a.block_size;
      pages[i] =
          page_of<T>(a, q.blocks[position / size] * a.block_size + position % size, q.kv_head);
    }
    for (Index r = 0; r < q.num_rows; r += kTileRows) {
      with_tile_rows(q.num_rows - r, [&](auto count) {
        Span<T> span = {pages, origin, max(rows[r].start - origin, 0),
                        min(rows[r + count.value - 1].stop - origin, kSpanTokens), a.head_dim};
        if (span.start >= span.stop) return;
        attend_span<T, count.value>(a, span, rows + r, state.queries + r * state.stride,
                                    state.sums + r * state.stride, state.stride);
      });
    }
  }
}

inline void attend(const Attention& a, const Queries& q, Index first_span, Index stop_span,
                   float* memory) {
  Index group = a.num_heads / a.num_kv_heads;
  State state(a, q, memory);
  for (Index r = 0; r < q.num_rows; ++r) {
    Index offset = (q.first_row + r) / group, head = q.kv_head * group + (q.first_row + r) % group;
    Index position = q.first_position + offset, stop = position + 1;
    if (q.horizons) stop = q.horizons[offset] + 1;
    if (q.num_keys) stop = a.window ? min(position + a.window, q.num_keys) : q.num_keys;
    const float* bias = a.bias ? a.bias + head * (2 * a.radius + 1) + a.radius - position : nullptr;
    Index start = a.is_chunked ? position / a.window * a.window : max(position + 1 - a.window, 0);
    state.rows[r] = {a.window ? start : 0, stop, -__FLT_MAX__, 0, bias};
    const float* query = head_of(a, q.first_token + offset, head);
    for (Index d = 0; d < a.head_dim; d += kLanes) {
      store(state.queries + r * state.stride + d, load(query + d, a.head_dim - d));
      store(state.sums + r * state.stride + d, Vec{});
    }
  }
  with_type(a.format,
            [&](auto type) { attend_context<decltype(type)>(a, q, first_span, stop_span, state); });
}

inline void conclude(const Attention& a, const Queries& q, float* memory, Index num_states,
                     Index state_size) {
  Index group = a.num_heads / a.num_kv_heads;
  State state(a, q, memory);
  for (Index r = 0; r < q.num_rows; ++r) {
    float* sums = state.sums + r * state.stride;
    for (Index i = 1; i < num_states; ++i) {
      State next(a, q, memory + i * state_size);
      Factors factors = state.rows[r].join(next.rows[r].best, next.rows[r].mass);
      for (Index d = 0; d < a.head_dim; d += kLanes) {
        factors.join(sums + d, load(next.sums + r * state.stride + d));
      }
    }
    Index offset = (q.first_row + r) / group, head = q.kv_head * group + (q.first_row + r) % group;
    float* output = a.output + ((q.first_token + offset) * a.num_heads + head) * a.head_dim;
    float kept = a.sinks ? state.rows[r].join(a.sinks[head], 1).earlier : 1;
    for (Index d = 0; d < a.head_dim; d += kLanes) {
      store(output + d, load(sums + d) * kept / state.rows[r].mass, a.head_dim - d);
    }
  }
}

}  // namespace ferrule::FERRULE_ISA
