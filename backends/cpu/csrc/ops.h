// The operations of a program. `source`, `target` and `residual` are buffers' numbers.
#pragma once

#include <optional>

#include "matrix.h"
#include "program.h"

namespace ferrule {

struct NormWeights {
  std::vector<float> gain, bias;  // either may be empty
  float eps = 0;
  bool is_centred = false;
};

struct AttentionLayer {
  Index num_heads, num_kv_heads, head_dim, window;
  float scale, soft_cap;
  Index index, group;          // into the layout's caches and block tables
  View<const float> cos_sin;   // [num_positions, rotary_dim], or null
  std::shared_ptr<void> keep;  // what owns `cos_sin`
};

// target = table[token_ids]
std::unique_ptr<Op> embed_op(Matrix table, Index target);

// target = source[logit_indices]
std::unique_ptr<Op> select_op(Index source, Index target);

std::unique_ptr<Op> norm_op(NormWeights norm, Index source, Index target);

// target = residual + activation(norm(source) @ weight.T + bias), where the weight's rows are those
// of its `parts`, one after another.
std::unique_ptr<Op> product_op(std::vector<Matrix> parts, std::vector<float> bias, NormWeights norm,
                               Activation activation, Index source, std::optional<Index> residual,
                               Index target);

// target = activation(the left half of source) * its right half
std::unique_ptr<Op> gate_op(Activation activation, Index source, Index target);

// Turns the queries and keys of `source` in place, stores keys and values, and attends.
std::unique_ptr<Op> attention_op(AttentionLayer layer, Index source, Index target);

}  // namespace ferrule
