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

struct RotaryTable {
  View<const float> cos_sin;   // [num_positions, rotary_dim], or null
  std::shared_ptr<void> keep;  // what owns it
  bool reads_rotary_rows;      // and not the rows of the positions
};

struct AttentionLayer {
  Index num_heads, num_kv_heads, head_dim, window;
  float scale, soft_cap;
  Index index, group;  // into the layout's caches and block tables
  RotaryTable rotary;
  NormWeights query_norm, key_norm;  // of each head, before it is rotated
  bool is_chunked;                   // a window starts at a multiple of its size
  std::vector<float> sinks;          // [num_heads], or empty
  NormWeights value_norm;
  Index latent_dim;  // if not 0, the values are this start of the keys, and not in the source
  bool sees_ahead = false;  // up to the layout's horizons
};

struct ConvolutionLayer {
  Index num_channels, kernel_size;
  Activation activation;
  std::vector<float> weight, bias;  // the bias may be empty
  Index index;                      // into the layout's states
};

// As the core's `ScanSpec`, `GatedDelta` and `SSMScan` define them.
struct ScanLayer {
  Index num_heads, num_key_heads, key_dim, value_dim;
  std::vector<float> rates, dt_bias, skip;  // the delta rule has no skip
  Index index;                              // into the layout's states
};

struct ScanBuffers {
  Index source, dt;
  std::optional<Index> beta;  // with it, the scan is by the delta rule
  Index target;
};

struct Lookup {
  bool is_by_position = false;  // and not by token id
  float scale = 1;
  std::optional<Index> first_id;  // of a table that is a shard: ids outside it give zeros
};

// As the core's `RouteSpec` defines them. With `given`, the scores are the shares already.
enum class Routing { softmax, normalised, sigmoid, normalised_sigmoid, sparse_mixer, given };

// As the core's `ElementwiseSpec` defines them.
enum class Function { scale, shift, soft_cap, at_most, at_least };

struct Router {
  Index num_active;
  Routing routing;
  float jitter = 0;
  std::vector<float> bias;  // may be empty
  Index num_groups = 1, num_active_groups = 1;
  std::vector<float> scales = {};  // may be empty
};

struct Mixture {
  std::vector<Matrix> ups, downs;  // one of each for an expert; the first may be gated
  Activation activation;
  Router router;
  std::vector<float> up_bias = {}, down_bias = {};  // each expert's in turn, or empty
  std::optional<Gating> gating = {};
  bool scales_input = false;
};

struct MixtureBuffers {
  Index source, target;
  Index scores;               // the router's, which are overwritten
  Index inner, partial_sums;  // room for both matmuls' results, `num_active` times for each token
};

// As the core's `Adapt` holds them. They are read in place, as the core rewrites slots.
struct Adapters {
  PlainMatrix down;  // [num_slots * widths.size() * rank, in_features]
  PlainMatrix up;    // [num_slots * out_features, rank]
  Index num_slots;
  std::vector<Index> widths;
  std::shared_ptr<void> keep;  // what owns the two
};

struct AdapterBuffers {
  Index source, target;
  Index low;         // room for `rank` values for each of `widths`
  bool is_selected;  // their rows are those of `logit_indices`
  // For an embedding, in place of `source`: each token id less this is a one-hot row, or zeros.
  std::optional<Index> first_id = {};
};

// target = table[ids] * scale
std::unique_ptr<Op> embed_op(Matrix table, Index target, Lookup lookup = {});

// target = source, in the rows where `is_embedded`
std::unique_ptr<Op> overlay_op(Index source, Index target);

// target = source, with `before` zeros on its left and the rest on its right
std::unique_ptr<Op> pad_op(Index source, Index before, Index target);

// target[:, i] = source[:, order[i]]
std::unique_ptr<Op> reorder_op(Index source, std::vector<int32_t> order, Index target);

// target = residual + source
std::unique_ptr<Op> add_op(Index source, Index residual, Index target);

// target = source * factors, which are as wide or one column wide
std::unique_ptr<Op> multiply_op(Index source, Index factors, Index target);

// target = source * factors, of which there is one for each column, or one for all
std::unique_ptr<Op> gain_op(std::vector<float> factors, Index source, Index target);

// target = function(source, constant)
std::unique_ptr<Op> map_op(Function function, float constant, Index source, Index target);

// Copies `width` columns of source, from `start` on, to those of target from `at` on.
std::unique_ptr<Op> copy_op(Index source, Index start, Index width, Index target, Index at);

// target = source[logit_indices]
std::unique_ptr<Op> select_op(Index source, Index target);

// target = norm(source * activation(gates)), for each run of columns that is as wide as the norm.
// Its weights are those of `num_groups` norms, at which the runs take turns.
std::unique_ptr<Op> norm_op(NormWeights norm, Index num_groups, Index source,
                            std::optional<Index> gates, Activation activation, Index target);

// target = residual + activation(norm(source) @ weight.T + bias), where the weight's rows are those
// of its `parts`, one after another.
std::unique_ptr<Op> matmul_op(std::vector<Matrix> parts, std::vector<float> bias, NormWeights norm,
                              Activation activation, Index source, std::optional<Index> residual,
                              Index target);

// target = activation(the left half of source) * its right half, or if the two are equally
// wide, activation(source)
std::unique_ptr<Op> gate_op(Activation activation, Index source, Index target);

// target += source @ down.T @ up.T, of each row's slot in `adapter_slots`
std::unique_ptr<Op> adapter_op(Adapters adapters, AdapterBuffers buffers);

// Replaces a router's scores in target by each expert's share of the token.
std::unique_ptr<Op> route_op(Router router, Index target);

// target = the sum over each token's experts of their shares times their MLPs of source
std::unique_ptr<Op> experts_op(Mixture mixture, MixtureBuffers buffers);

// Rotates each head of target, in place.
std::unique_ptr<Op> rotary_op(RotaryTable table, Index head_dim, Index target);

// Rotates the queries and keys of `source` in place, stores keys and values, and attends.
std::unique_ptr<Op> attention_op(AttentionLayer layer, Index source, Index target);

// Each head of target = that of source @ its own matrix.T, and then that of `tails`. Target may
// have more columns, which are left alone.
std::unique_ptr<Op> heads_matmul_op(std::vector<Matrix> matrices, Index source,
                                    std::optional<Index> tails, Index target);

// target = activation(each channel of source, convolved along its sequence)
std::unique_ptr<Op> convolution_op(ConvolutionLayer layer, Index source, Index target);

// target = what each head's state answers to each token's query, once it has taken the token in
std::unique_ptr<Op> scan_op(ScanLayer layer, ScanBuffers buffers);

}  // namespace ferrule
