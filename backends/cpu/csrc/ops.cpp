// What each operation checks, and how it divides its work. No division changes any result.
#include "ops.h"

#include <algorithm>

namespace ferrule {
namespace {

constexpr Index kRowsPerTask = 16;

template <class Body>
void each_row(const Frame& frame, Index num_rows, Body body) {
  frame.machine.team.run(ceil_div(num_rows, kRowsPerTask), [&](Index task, Index) {
    Index stop = std::min((task + 1) * kRowsPerTask, num_rows);
    for (Index row = task * kRowsPerTask; row < stop; ++row) body(row);
  });
}

void require_shape(const char* name, const View<float>& buffer, Index num_rows, Index width) {
  require(buffer.num_rows == num_rows && buffer.width == width, name, " must be [", num_rows, ", ",
          width, "], not [", buffer.num_rows, ", ", buffer.width, "]");
}

const float* or_null(const std::vector<float>& values) {
  return values.empty() ? nullptr : values.data();
}

Norm as_norm(const NormWeights& norm) {
  return {or_null(norm.gain), or_null(norm.bias), norm.eps, norm.is_centred};
}

struct EmbedOp : Op {
  Matrix table;
  Index target;

  EmbedOp(Matrix table, Index target) : table(std::move(table)), target(target) {}

  void check(const Frame& frame) const override {
    require(!table.panels.is_gated, "an embedding cannot be gated");
    require_shape("embeddings", frame[target], frame.step.token_ids.size(),
                  table.panels.in_features);
    require_within("token_ids", frame.step.token_ids, 0, table.panels.width);
  }

  void run(const Frame& frame) const override {
    each_row(frame, frame[target].num_rows, [&](Index row) {
      frame.machine.kernels.embed(table.panels, frame.step.token_ids[row], frame[target].row(row));
    });
  }
};

struct SelectOp : Op {
  Index source, target;

  SelectOp(Index source, Index target) : source(source), target(target) {}

  void check(const Frame& frame) const override {
    require(source != target, "rows cannot be selected in place");
    require_shape("a selection", frame[target], frame.step.logit_indices.size(),
                  frame[source].width);
    require_within("logit_indices", frame.step.logit_indices, 0, frame[source].num_rows);
  }

  void run(const Frame& frame) const override {
    View<float> from = frame[source], to = frame[target];
    each_row(frame, to.num_rows, [&](Index row) {
      std::copy_n(from.row(frame.step.logit_indices[row]), from.width, to.row(row));
    });
  }
};

struct NormOp : Op {
  NormWeights norm;
  Index source, target;

  NormOp(NormWeights norm, Index source, Index target)
      : norm(std::move(norm)), source(source), target(target) {}

  void check(const Frame& frame) const override {
    require_shape("a norm's input", frame[source], frame[source].num_rows, norm.gain.size());
    require_shape("a norm's output", frame[target], frame[source].num_rows, norm.gain.size());
  }

  void run(const Frame& frame) const override {
    View<float> from = frame[source], to = frame[target];
    each_row(frame, to.num_rows, [&](Index row) {
      frame.machine.kernels.normalize(as_norm(norm), from.row(row), from.width, to.row(row));
    });
  }
};

// A task is one panel of one band. Each thread prepares the bands that it meets for itself, which
// saves a barrier and leaves the operand in its own cache.
struct ProductOp : Op {
  Matrix weight;
  std::vector<float> bias;
  NormWeights norm;
  Activation activation;
  Index source, target;
  std::optional<Index> residual;

  explicit ProductOp(Matrix weight) : weight(std::move(weight)) {}

  Index operand_bytes(Index num_rows) const {
    return num_rows * round_up(weight.panels.in_features, kSliceDepth) * sizeof(float);
  }
  Index scratch_bytes() const override { return operand_bytes(kMaxBandRows); }

  void check(const Frame& frame) const override {
    const Panels& w = weight.panels;
    Index num_rows = frame[source].num_rows;
    require(source != target, "a product cannot overwrite its input");
    require_shape("a product's input", frame[source], num_rows, w.in_features);
    require_shape("a product's output", frame[target], num_rows, w.width);
    if (residual) require_shape("a residual", frame[*residual], num_rows, w.width);
    if (!bias.empty()) require_size("a bias's size", bias.size(), w.width * (1 + w.is_gated));
    if (!norm.gain.empty()) require_size("a norm's size", norm.gain.size(), w.in_features);
  }

  void run(const Frame& frame) const override {
    Machine& machine = frame.machine;
    Index num_rows = frame[source].num_rows, num_panels = weight.panels.num_panels;
    if (!num_rows) return;
    Product product = {weight.panels,      as_norm(norm),
                       activation,         or_null(bias),
                       frame[source].data, residual ? frame[*residual].data : nullptr,
                       frame[target].data};
    Index band_rows = round_up(ceil_div(num_rows, ceil_div(num_rows, kMaxBandRows)), 8);
    Scratch scratch = machine.scratch(operand_bytes(band_rows));
    struct alignas(128) Prepared {
      Index first_row = -1;
    };
    std::vector<Prepared> prepared(machine.team.size());

    machine.team.run(ceil_div(num_rows, band_rows) * num_panels, [&](Index task, Index thread) {
      Index first_row = task / num_panels * band_rows;
      Band band = {first_row, std::min(band_rows, num_rows - first_row), scratch.of<void>(thread)};
      if (prepared[thread].first_row != first_row) machine.kernels.prepare(product, band);
      prepared[thread].first_row = first_row;
      machine.kernels.multiply(product, band, task % num_panels);
    });
  }
};

struct AttentionOp : Op {
  AttentionLayer layer;
  Index source, target;

  AttentionOp(AttentionLayer layer, Index source, Index target)
      : layer(std::move(layer)), source(source), target(target) {}

  Index rotary_dim() const { return layer.cos_sin.data ? layer.cos_sin.width : 0; }
  Index scratch_bytes() const override {
    return 2 * kMaxQueryRows * round_up(layer.head_dim, 16) * sizeof(float);
  }

  void check(const Frame& frame) const override {
    require(frame.step.layout, "attention needs a layout");
    const Layout& layout = *frame.step.layout;
    Index num_tokens = layout.positions.size(), q_size = layer.num_heads * layer.head_dim;
    require_shape("qkv", frame[source], num_tokens,
                  q_size + 2 * layer.num_kv_heads * layer.head_dim);
    require_shape("attention's output", frame[target], num_tokens, q_size);
    require(layer.index < layout.caches.size(), "there is no cache for layer ", layer.index);
    require(layer.group < layout.slots.num_rows, "there are no slots for group ", layer.group);
    require(!rotary_dim() || layout.max_position < layer.cos_sin.num_rows, "position ",
            layout.max_position, " is past the rotary table of ", layer.cos_sin.num_rows);

    const Cache& cache = layout.caches[layer.index];
    require_size("a cache's number of heads", cache.num_kv_heads, layer.num_kv_heads);
    require_size("a cache's head size", cache.head_dim, layer.head_dim);
    Index max_block = std::max(layout.max_block, layout.max_slot / cache.block_size);
    require(max_block < cache.num_blocks, "block ", max_block, " is past the cache's ",
            cache.num_blocks, " blocks");
    require(layout.max_seq_len <= layout.block_tables.width * cache.block_size, "a context of ",
            layout.max_seq_len, " tokens is past its table of ", layout.block_tables.width,
            " blocks");
  }

  void run(const Frame& frame) const override {
    Machine& machine = frame.machine;
    const Layout& layout = *frame.step.layout;
    const Cache& cache = layout.caches[layer.index];
    View<float> output = frame[target];
    Attention attention = {layer.num_heads, layer.num_kv_heads, layer.head_dim, rotary_dim(),
                           layer.window,    layer.scale,        layer.soft_cap, layer.cos_sin.data,
                           cache.format,    cache.block_size,   cache.data,     frame[source].data,
                           output.data};

    Index num_tokens = layout.query_starts[layout.seq_lens.size()];
    const int32_t* slots = layout.slots.row(layer.group);
    each_row(frame, num_tokens, [&](Index token) {
      machine.kernels.rotate_and_store(attention, token, layout.positions[token], slots[token]);
    });

    std::vector<Queries> tasks = divide(layout, num_tokens, machine.team.size());
    Scratch scratch = machine.scratch(scratch_bytes());
    machine.team.run(tasks.size(), [&](Index task, Index thread) {
      machine.kernels.attend(attention, tasks[task], scratch.of<float>(thread));
    });
    std::fill(output.row(num_tokens), output.row(output.num_rows), 0.f);
  }

  // The queries of a head group share their loads, unless that would leave threads idle.
  std::vector<Queries> divide(const Layout& layout, Index num_tokens, Index num_threads) const {
    Index most = std::clamp<Index>(num_tokens * layer.num_heads / num_threads, 1, kMaxQueryRows);
    Index num_seqs = layout.seq_lens.size();
    std::vector<Queries> tasks;
    for (Index s = 0; s < num_seqs; ++s) {
      const int32_t* blocks = layout.block_tables.row(layer.group * num_seqs + s);
      Index first_token = layout.query_starts[s],
            query_len = layout.query_starts[s + 1] - first_token;
      Index num_rows = query_len * (layer.num_heads / layer.num_kv_heads);
      for (Index head = 0; head < layer.num_kv_heads; ++head) {
        for (Index row = 0; row < num_rows; row += most) {
          tasks.push_back({blocks, first_token, layout.seq_lens[s] - query_len, head, row,
                           std::min(most, num_rows - row)});
        }
      }
    }
    return tasks;
  }
};

}  // namespace

std::unique_ptr<Op> embed_op(Matrix table, Index target) {
  return std::make_unique<EmbedOp>(std::move(table), target);
}

std::unique_ptr<Op> select_op(Index source, Index target) {
  return std::make_unique<SelectOp>(source, target);
}

std::unique_ptr<Op> norm_op(NormWeights norm, Index source, Index target) {
  return std::make_unique<NormOp>(std::move(norm), source, target);
}

std::unique_ptr<Op> product_op(Matrix weight, std::vector<float> bias, NormWeights norm,
                               Activation activation, Index source, std::optional<Index> residual,
                               Index target) {
  auto op = std::make_unique<ProductOp>(std::move(weight));
  op->bias = std::move(bias), op->norm = std::move(norm), op->activation = activation;
  op->source = source, op->residual = residual, op->target = target;
  return op;
}

std::unique_ptr<Op> attention_op(AttentionLayer layer, Index source, Index target) {
  require(
      layer.num_heads > 0 && layer.num_kv_heads > 0 && layer.num_heads % layer.num_kv_heads == 0,
      layer.num_heads, " query heads cannot share ", layer.num_kv_heads, " KV heads");
  require(layer.head_dim > 0 && layer.window >= 0 && layer.index >= 0 && layer.group >= 0,
          "head_dim must be positive, and window, index and group not negative");
  Index rotary_dim = layer.cos_sin.data ? layer.cos_sin.width : 0;
  require(rotary_dim % 2 == 0 && rotary_dim <= layer.head_dim, "a rotary size of ", rotary_dim,
          " must be even and at most ", layer.head_dim);
  return std::make_unique<AttentionOp>(std::move(layer), source, target);
}

}  // namespace ferrule
