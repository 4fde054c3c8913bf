// What the kernels take, and the table of them that each instruction set fills in.
//
// This header is compiled with several sets of CPU flags, so it holds plain data alone: the
// linker would keep one copy of an inline function, perhaps one that this CPU cannot run.
// Kernels run on one thread and check nothing.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ferrule {

using Index = std::ptrdiff_t;

// clang-format off
enum class Format {
  float32, float16, bfloat16,
  q8_0, q4_0, q5_0, q4_k, q5_k, q6_k, q2_k, q3_k, iq4_nl, mxfp4,
  int4_g128, int4_g32, int8_g128, int8_g32, fp8_g128, fp8_g32, fp4_g16, table,
};
// clang-format on
enum class Activation { none, silu, gelu, gelu_tanh, relu, relu2, sigmoid };

constexpr Index kPanelWidth = 32;     // outputs whose weights lie together
constexpr Index kSliceDepth = 256;    // inputs summed in one run, before the run joins the total
constexpr Index kMaxBandRows = 128;   // rows that share one pass over the weights
constexpr Index kPageTokens = 16;     // tokens whose keys and values lie together
constexpr Index kSpanTokens = 256;    // tokens under one softmax, before it joins the others
constexpr Index kMaxQueryRows = 48;   // queries that share one pass over a context
constexpr Index kMaxLatentKey = 768;  // channels, for which attention has room on the stack

// A matrix as [num_panels, in_features, kPanelWidth], padded with zeros. In bfloat16, pairs of
// inputs lie together: [num_panels, in_features / 2, kPanelWidth, 2]. A gated panel has 16 gates
// and then their 16 values. `blocks.h` has the layout of the formats from q8_0 on.
struct Panels {
  const char* data;
  Format format;
  bool is_gated;
  Index in_features, width;  // `width` counts results, so a gate and its value count once
  Index num_panels, panel_bytes;
  int8_t table[16];  // what each digit stands for, in a format whose digits are indices
};

// [num_rows, width] finite values, in one of the floating-point formats.
struct PlainMatrix {
  const void* data;
  Format format;
  Index num_rows, width;
};

struct Norm {
  const float* gain;  // [size], or null for no norm at all
  const float* bias;  // [size], or null
  float eps;
  bool is_centred;
};

// What else a gated matmul does, as the core's `ExpertMLPSpec` defines it.
struct Gating {
  float limit, alpha, up_offset;
};

// output = residual + activation(norm(input) @ weight.T + bias)
struct Matmul {
  Panels weight;
  Norm norm;
  Activation activation;
  const float* bias;      // [width], or [2, width] if gated, or null
  const float* input;     // [num_rows, in_features]
  const float* residual;  // [num_rows, width], or null; may be `output`
  float* output;          // [num_rows, width]
  Index stride;           // between rows of `residual`, and of `output`
  bool quantizes_input;   // to 8 bits, if the weight is in blocks

  const Gating* gating = nullptr;
};

// Up to kMaxBandRows rows of a matmul's input, in the form that the weight's kernel reads.
struct Band {
  Index first_row, num_rows;
  void* operand;  // room for [num_rows, in_features rounded up to kSliceDepth] floats
};

// The cache is [num_pages, num_kv_heads, 2, kPageTokens * head_dim]. A head's values come first,
// as [kPageTokens, head_dim], and then its keys, as [head_dim, kPageTokens]. A latent cache has
// only keys, laid out like values.
struct Attention {
  Index num_heads, num_kv_heads, head_dim, rotary_dim;
  Index window;  // 0 is off
  float scale;
  float soft_cap;        // 0 is off
  const float* cos_sin;  // [num_positions, rotary_dim]
  Format format;
  Index block_size;
  void* cache;
  float* qkv;     // [num_tokens, num_heads + 2 * num_kv_heads, head_dim]
  float* output;  // [num_tokens, num_heads, head_dim]

  const float* bias = nullptr;  // [num_heads, 2 * radius + 1], by a key's place from its query's
  Index radius = 0;
  bool is_chunked = false;       // a window starts at a multiple of its size
  const float* sinks = nullptr;  // [num_heads]: a score with no value
  Index latent_dim = 0;  // if not 0, the values are this start of the keys, and not in `qkv`
  Index block_gap = 0;   // numbers between one block of the cache and the next
};

// Up to kMaxQueryRows queries of one sequence that read one KV head. With `g` query heads to a
// KV head, row `r` is head `r % g` of that group, for the sequence's token `r / g` of this step.
struct Queries {
  const int32_t* blocks;
  Index first_token, first_position;  // of row 0
  Index kv_head, first_row, num_rows;
  Index num_keys = 0;  // if not 0, a query sees later keys too, and a window reaches both ways

  const int32_t* horizons = nullptr;  // if not null, the last key that each token sees
};

// One sequence's tokens in a step, and its recurrent state before and after them.
struct Chunk {
  Index start, stop;
  const float* before;  // null stands for zeros; may be `after`
  float* after;
};

// A state is the last inputs: [kernel_size - 1, num_channels].
struct Convolution {
  Index num_channels, kernel_size;
  Activation activation;
  const float* weight;  // [kernel_size, num_channels]
  const float* bias;    // [num_channels], or null
  const float* input;   // [num_tokens, num_channels]
  float* output;        // [num_tokens, num_channels]
};

// One head's state takes in one token. It decays, and gains `gain * key * value`. Under the delta
// rule, the key and query are scaled first, and the value is less the state's answer to the key.
struct ScanToken {
  Index key_dim, value_dim;
  bool is_delta;
  float decay, gain, skip;
  const float *query, *key, *value;
  const float* before;  // [key_dim, value_dim]; may be `after`
  float *after, *output;
};

struct Penalties {
  float repetition, frequency, presence;
};

struct Kernels {
  void (*embed)(const Panels&, Index token_id, float* output);
  void (*normalize)(const Norm&, const float* input, Index size, float* output);
  // x * factor + y, where `y` may be null.
  void (*scale_and_add)(const float* x, float factor, const float* y, Index size, float* output);
  void (*soft_cap)(const float* x, float cap, Index size, float* output);

  void (*prepare)(const Matmul&, const Band&, Index row);  // counted within the band
  void (*multiply)(const Matmul&, const Band&, Index panel);
  // activation(gates) * values, where `values` may be null.
  void (*gate)(Activation, const float* gates, const float* values, Index width, float* output);
  // output += the matrix's rows from `first_row` on, times x
  void (*add_dots)(const PlainMatrix&, Index first_row, Index num_rows, const float* x,
                   float* output);

  void (*rotate)(float* head, const float* cos_sin, Index half);
  void (*rotate_and_store)(const Attention&, Index token, Index position, Index slot);
  // A `state` has room for [num_rows, 16 + 2 * head_dim rounded up to 16] floats. `conclude` writes
  // the output, from one state of the whole context or from one for each of its spans.
  void (*attend)(const Attention&, const Queries&, Index first_span, Index stop_span, float* state);
  void (*conclude)(const Attention&, const Queries&, float* states, Index count, Index state_size);

  void (*convolve)(const Convolution&, const Chunk&, Index first_channel, Index stop_channel);
  void (*scan)(const ScanToken&);

  // Passes over one row of logits.
  void (*add)(const float* x, const float* y, Index size, float* output);
  void (*penalize)(const float* x, const int32_t* history, Penalties, Index size, float* output);
  void (*temper)(const float* x, float best, float temperature, Index size, float* output);
  float (*maximum)(const float* x, Index size);                                  // NaN if any is
  Index (*find_at_least)(const float* x, Index start, Index size, float floor);  // or `size`
  Index (*count_above)(const float* x, Index size, float value);
  float (*mass_at_least)(const float* x, Index size, float floor, float best);  // of exp(x - best)
  Index (*draw_at_least)(const float* x, Index size, float floor, uint32_t key0, uint32_t key1);
};

}  // namespace ferrule
