// The operations of pooling models, whose steps hold whole sequences and no padding.
#pragma once

#include "ops.h"

namespace ferrule {

// As the core's `RaggedAttend` defines it. A window or a cap of 0 is off.
struct RaggedLayer {
  Index num_heads, num_kv_heads, head_dim, window;
  float scale, soft_cap;
  bool is_causal;
  View<const float> bias;      // [num_heads, 2 * radius + 1], or null
  std::shared_ptr<void> keep;  // what owns it
  RotaryTable rotary;
  NormWeights query_norm, key_norm;  // of each head, before it is rotated
};

// As the core's `PoolSpec` defines them.
enum class PoolMode { first, last, max, mean, mean_sqrt_len, weighted_mean };

// Rotates the queries and keys of `source` in place, and attends within each sequence.
std::unique_ptr<Op> ragged_attention_op(RaggedLayer layer, Index source, Index target);

// target = a row for each sequence of source, from its tokens from `logit_indices` on
std::unique_ptr<Op> pool_op(PoolMode mode, Index source, Index target);

}  // namespace ferrule
