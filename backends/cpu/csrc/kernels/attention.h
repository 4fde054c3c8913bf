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

INLINE Index num_stored(const Attention& a) { return a.latent_dim ? 1 : 2; }
INLINE Index value_dim(const Attention& a) { return a.latent_dim ? a.latent_dim : a.head_dim; }

template <class T>
INLINE T* page_of(const Attention& a, Index block, Index offset, Index kv_head) {
  Index head = (block * a.block_size + offset) / kPageTokens * a.num_kv_heads + kv_head;
  Index start = head * num_stored(a) * kPageTokens * a.head_dim;
  return static_cast<T*>(a.cache) + start + block * a.block_gap;
}

INLINE float* head_of(const Attention& a, Index token, Index head) {
  return a.qkv + (token * (a.num_heads + num_stored(a) * a.num_kv_heads) + head) * a.head_dim;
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
      const float* value = a.latent_dim ? key : key + a.num_kv_heads * a.head_dim;
      T* page = page_of<T>(a, slot / a.block_size, slot % a.block_size, head);
      T* values = page + slot % kPageTokens * a.head_dim;
      T* keys = page + kPageTokens * a.head_dim * (num_stored(a) - 1) + slot % kPageTokens;
      for (Index d = 0; d < a.head_dim; d += kLanes) {
        Index count = min(kLanes, a.head_dim - d);
        store(values + d, load(value + d, count), count);
        if (a.latent_dim) continue;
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
template <class T, int Rows, bool InCache = true>
void score(const Span<T>& span, const float* queries, Index stride, float* scores) {
  constexpr int kVecs = tile_vecs(Rows);
  constexpr Index kPagesAhead = (kVecs * kLanes + kPageTokens - 1) / kPageTokens;
  Index head_dim = span.head_dim, half_page = InCache ? kPageTokens * head_dim : 0;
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
        // Few rows wait on memory.
        if (InCache && Rows < kTileRows && v * kLanes % kPageTokens == 0) {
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

// From a tile's scores of one span to its sums.
template <class T, int Rows>
void take_in(const Attention& a, const Span<T>& span, Softmax* rows, float* scores, float* sums,
             Index stride) {
  Factors factors[Rows];
  for (int r = 0; r < Rows; ++r) {
    factors[r] = soften(a, rows[r], span.origin, span.start, span.stop, scores + r * kScoreStride);
  }
  constexpr int kVecs = tile_vecs(Rows);
  Index d = 0, width = value_dim(a);
  for (; d + kVecs * kLanes <= width; d += kVecs * kLanes) {
    mix<T, Rows, kVecs>(span, scores, factors, d, sums, stride);
  }
  for (; d < width; d += kLanes) mix<T, Rows, 1>(span, scores, factors, d, sums, stride);
}

// Calls `body` with the first row, the `Count` and the view of each tile that sees some of `whole`.
template <class T, class Body>
INLINE void each_tile(const Span<T>& whole, const Softmax* rows, Index num_rows, Body body) {
  for (Index r = 0; r < num_rows; r += kTileRows) {
    with_tile_rows(num_rows - r, [&](auto count) {
      Span<T> span = whole;
      span.start = max(rows[r].start - whole.origin, whole.start);
      span.stop = min(rows[r + count.value - 1].stop - whole.origin, whole.stop);
      if (span.start < span.stop) body(r, count, span);
    });
  }
}

template <class T>
void attend_span(const Attention& a, const Span<T>& whole, const State& state, Index num_rows) {
  alignas(64) float scores[kTileRows * kScoreStride];
  each_tile(whole, state.rows, num_rows, [&](Index r, auto count, const Span<T>& span) {
    Index at = r * state.stride;
    score<T, count.value>(span, state.queries + at, state.stride, scores);
    take_in<T, count.value>(a, span, state.rows + r, scores, state.sums + at, state.stride);
  });
}

// From a page of latents to [head_dim rounded up, kPageTokens], as `score` reads keys.
template <class T>
void transpose_page(const T* page, const T* next_page, Index head_dim, float* keys) {
  for (Index d = 0; d < head_dim; d += kLanes) {
    for (Index at = 0; at < kLanes * kPageTokens; at += 64 / sizeof(T)) {
      __builtin_prefetch(next_page + d * kPageTokens + at, 0, 2);
    }
    for (Index t = 0; t < kPageTokens; t += kLanes) {
      Vec rows[kLanes];
      UNROLLED
      for (int i = 0; i < kLanes; ++i) rows[i] = load(page + (t + i) * head_dim + d, head_dim - d);
      transpose(rows);
      UNROLLED
      for (int i = 0; i < kLanes; ++i) store(keys + (d + i) * kPageTokens + t, rows[i]);
    }
  }
}

// Every head reads the same latents, so a few pages at a time are transposed once for all rows.
template <class T>
NOINLINE void attend_latent_span(const Attention& a, const Span<T>& whole, const State& state,
                                 Index num_rows) {
  constexpr Index kRunPages = 4, kRunTokens = kRunPages * kPageTokens;
  alignas(64) float scores[kMaxQueryRows * kScoreStride], keys[kRunTokens * kMaxLatentKey];
  for (Index t = 0; t < whole.stop; t += kRunTokens) {
    const float* pages[2 * kRunPages];
    Span<float> run = {pages, whole.origin + t, 0, min(whole.stop - t, kRunTokens), a.head_dim};
    for (Index i = 0; i < 2 * kRunPages; ++i) {
      float* target = keys + min(i, (run.stop - 1) / kPageTokens) * kPageTokens * state.stride;
      const T* const* source = whole.pages + t / kPageTokens + i;
      if (i * kPageTokens < run.stop) transpose_page(source[0], source[1], a.head_dim, target);
      pages[i] = target;
    }
    each_tile(run, state.rows, num_rows, [&](Index r, auto count, const Span<float>& span) {
      score<float, count.value, false>(span, state.queries + r * state.stride, state.stride,
                                       scores + r * kScoreStride + t);
    });
  }
  each_tile(whole, state.rows, num_rows, [&](Index r, auto count, const Span<T>& span) {
    take_in<T, count.value>(a, span, state.rows + r, scores + r * kScoreStride,
                            state.sums + r * state.stride, state.stride);
  });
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
      pages[i] = page_of<T>(a, q.blocks[position / size], position % size, q.kv_head);
    }
    Span<T> span = {pages, origin, 0, min(stop - origin, kSpanTokens), a.head_dim};
    (a.latent_dim ? attend_latent_span<T> : attend_span<T>)(a, span, state, q.num_rows);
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
  Index group = a.num_heads / a.num_kv_heads, width = value_dim(a);
  State state(a, q, memory);
  for (Index r = 0; r < q.num_rows; ++r) {
    float* sums = state.sums + r * state.stride;
    for (Index i = 1; i < num_states; ++i) {
      State next(a, q, memory + i * state_size);
      Factors factors = state.rows[r].join(next.rows[r].best, next.rows[r].mass);
      for (Index d = 0; d < width; d += kLanes) {
        factors.join(sums + d, load(next.sums + r * state.stride + d));
      }
    }
    Index offset = (q.first_row + r) / group, head = q.kv_head * group + (q.first_row + r) % group;
    float* output = a.output + ((q.first_token + offset) * a.num_heads + head) * width;
    float kept = a.sinks ? state.rows[r].join(a.sinks[head], 1).earlier : 1;
    for (Index d = 0; d < width; d += kLanes) {
      store(output + d, load(sums + d) * kept / state.rows[r].mass, width - d);
    }
  }
}

}  // namespace ferrule::FERRULE_ISA
