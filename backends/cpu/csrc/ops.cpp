// What each operation checks, and how it divides its work. No division changes any result.
#include "ops.h"

#include <algorithm>
#include <utility>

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

struct GateOp : Op {
  Activation activation;
  Index source, target;

  GateOp(Activation activation, Index source, Index target)
      : activation(activation), source(source), target(target) {}

  void check(const Frame& frame) const override {
    require_shape("a gate's input", frame[source], frame[target].num_rows, 2 * frame[target].width);
  }

  void run(const Frame& frame) const override {
    View<float> from = frame[source], to = frame[target];
    each_row(frame, to.num_rows, [&](Index row) {
      frame.machine.kernels.gate(activation, from.row(row), to.width, to.row(row));
    });
  }
};

// A task is one panel of one band.
struct ProductOp : Op {
  static constexpr Index kMaxPrivateRows = 4;  // that each thread prepares, to save a barrier
  static constexpr Index kMinBandRows = 16;

  struct Part {
    Matrix weight;
    Index first_column, first_panel;
    Index operand;  // neighbours of one format read the same
  };

  std::vector<Part> parts;
  Index in_features, width = 0, num_panels = 0, num_operands = 0;
  std::vector<float> bias;
  NormWeights norm;
  Activation activation;
  Index source, target;
  std::optional<Index> residual;

  explicit ProductOp(const std::vector<Matrix>& weights) {
    require(!weights.empty(), "a product needs a weight");
    in_features = weights[0].panels.in_features;
    for (const Matrix& weight : weights) {
      require_size("the inputs of a product's part", weight.panels.in_features, in_features);
      require(!weight.panels.is_gated || weights.size() == 1, "a gated matrix cannot be joined");
      num_operands += parts.empty() || parts.back().weight.panels.format != weight.panels.format;
      parts.push_back({weight, width, num_panels, num_operands - 1});
      width += weight.panels.width, num_panels += weight.panels.num_panels;
    }
  }

  Index operand_bytes(Index num_rows) const {
    return num_rows * round_up(in_features, kSliceDepth) * sizeof(float);
  }
  Index scratch_bytes() const override { return num_operands * operand_bytes(kMaxBandRows); }

  void check(const Frame& frame) const override {
    Index num_rows = frame[source].num_rows;
    require(source != target, "a product cannot overwrite its input");
    require_shape("a product's input", frame[source], num_rows, in_features);
    require_shape("a product's output", frame[target], num_rows, width);
    if (residual) require_shape("a residual", frame[*residual], num_rows, width);
    if (!bias.empty()) {
      require_size("a bias's size", bias.size(), width * (1 + parts[0].weight.panels.is_gated));
    }
    if (!norm.gain.empty()) require_size("a norm's size", norm.gain.size(), in_features);
  }

  void run(const Frame& frame) const override {
    Index num_rows = frame[source].num_rows;
    if (num_rows > kMaxPrivateRows) return run_in_bands(frame, num_rows);
    if (!num_rows) return;

    Scratch scratch = frame.machine.scratch(num_operands * operand_bytes(num_rows));
    struct alignas(128) Flag {
      bool is_set = false;
    };
    std::vector<Flag> is_prepared(frame.machine.team.size());
    frame.machine.team.run(num_panels, [&](Index panel, Index thread) {
      Band band = {0, num_rows, scratch.of<void>(thread)};
      if (!std::exchange(is_prepared[thread].is_set, true)) prepare(frame, band, 0, num_rows);
      multiply(frame, band, panel);
    });
  }

  // Bands go in waves of one for each thread. In a full wave a thread multiplies the band that it
  // prepared, which is still in its cache.
  void run_in_bands(const Frame& frame, Index num_rows) const {
    Team& team = frame.machine.team;
    Index enough_bands = std::min(ceil_div(2 * team.size(), num_panels), num_rows / kMinBandRows);
    Index num_bands = std::max(ceil_div(num_rows, kMaxBandRows), enough_bands);
    Index band_rows = round_up(ceil_div(num_rows, num_bands), 8);
    Scratch scratch = frame.machine.scratch(num_operands * operand_bytes(band_rows));

    for (Index start = 0; start < num_rows; start += team.size() * band_rows) {
      Index wave_rows = std::min(team.size() * band_rows, num_rows - start);
      auto band_at = [&](Index i) {
        Index first_row = start + i * band_rows;
        return Band{first_row, std::min(band_rows, num_rows - first_row), scratch.of<void>(i)};
      };
      team.run(ceil_div(wave_rows, kMaxPrivateRows), [&](Index task, Index) {
        Index row = task * kMaxPrivateRows;
        Band band = band_at(row / band_rows);
        row %= band_rows;
        prepare(frame, band, row, std::min(row + kMaxPrivateRows, band.num_rows));
      });
      team.run(ceil_div(wave_rows, band_rows) * num_panels, [&](Index task, Index) {
        multiply(frame, band_at(task / num_panels), task % num_panels);
      });
    }
  }

  void prepare(const Frame& frame, const Band& band, Index start, Index stop) const {
    Index num_done = 0;
    for (const Part& part : parts) {
      if (part.operand < num_done) continue;
      Product product = product_of(frame, part);
      for (Index row = start; row < stop; ++row) {
        frame.machine.kernels.prepare(product, band_of(band, part), row);
      }
      ++num_done;
    }
  }

  void multiply(const Frame& frame, const Band& band, Index panel) const {
    const Part* part = &parts.back();
    while (part->first_panel > panel) --part;
    frame.machine.kernels.multiply(product_of(frame, *part), band_of(band, *part),
                                   panel - part->first_panel);
  }

  Band band_of(Band band, const Part& part) const {
    band.operand = static_cast<char*>(band.operand) + part.operand * operand_bytes(band.num_rows);
    return band;
  }

  Product product_of(const Frame& frame, const Part& part) const {
    return {part.weight.panels,
            as_norm(norm),
            activation,
            bias.empty() ? nullptr : bias.data() + part.first_column,
            frame[source].data,
            residual ? frame[*residual].data + part.first_column : nullptr,
            frame[target].data + part.first_column,
            width,
            frame.machine.quantizes_inputs};
  }
};

struct AttentionOp : Op {
  static constexpr Index kTasksPerThread = 4;   // with fewer, threads take single spans
  static constexpr Index kSpanBytes = 1 << 20;  // for each thread, of those spans' states

  AttentionLayer layer;
  Index source, target;

  AttentionOp(AttentionLayer layer, Index source, Index target)
      : layer(std::move(layer)), source(source), target(target) {}

  Index rotary_dim() const { return layer.cos_sin.data ? layer.cos_sin.width : 0; }
  Index state_size(Index num_rows) const {
    return num_rows * (16 + 2 * round_up(layer.head_dim, 16));
  }
  Index state_bytes(Index num_rows) const { return state_size(num_rows) * sizeof(float); }
  Index scratch_bytes() const override { return std::max(state_bytes(kMaxQueryRows), kSpanBytes); }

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

    if (!attend_by_span(machine, attention, layout, num_tokens)) {
      std::vector<Queries> tasks = divide(layout, rows_per_task(machine, num_tokens, 1));
      Scratch scratch = machine.scratch(state_bytes(kMaxQueryRows));
      machine.team.run(tasks.size(), [&](Index task, Index thread) {
        float* state = scratch.of<float>(thread);
        machine.kernels.attend(attention, tasks[task], 0, stop_span(tasks[task]), state);
        machine.kernels.conclude(attention, tasks[task], state, 1, 0);
      });
    }
    std::fill(output.row(num_tokens), output.row(output.num_rows), 0.f);
  }

  // A few queries with long contexts keep all threads busy only if those divide the contexts.
  // Returns whether this step is such a one.
  bool attend_by_span(Machine& machine, const Attention& attention, const Layout& layout,
                      Index num_tokens) const {
    Index num_threads = machine.team.size(), enough = kTasksPerThread * num_threads;
    Index longest = layer.window ? std::min(layer.window, layout.max_seq_len) : layout.max_seq_len;
    if (num_threads == 1 || longest <= kSpanTokens) return false;
    if (num_tokens * layer.num_heads >= enough * kMaxQueryRows) return false;
    std::vector<Queries> tasks =
        divide(layout, rows_per_task(machine, num_tokens, longest / kSpanTokens));
    if (Index(tasks.size()) >= enough) return false;

    std::vector<Index> starts = {0};  // of each task's spans, among those of all tasks
    Index num_rows = 0;
    for (const Queries& task : tasks) {
      starts.push_back(starts.back() + stop_span(task) - first_span(task));
      num_rows = std::max(num_rows, task.num_rows);
    }
    Index thread_bytes = ceil_div(starts.back() * state_bytes(num_rows), num_threads);
    if (thread_bytes > kSpanBytes) return false;

    float* states = machine.scratch(thread_bytes).of<float>(0);
    Index size = state_size(num_rows);
    machine.team.run(starts.back(), [&](Index i, Index) {
      Index task = std::upper_bound(starts.begin(), starts.end(), i) - starts.begin() - 1;
      Index span = first_span(tasks[task]) + i - starts[task];
      machine.kernels.attend(attention, tasks[task], span, span + 1, states + i * size);
    });
    machine.team.run(tasks.size(), [&](Index task, Index) {
      machine.kernels.conclude(attention, tasks[task], states + starts[task] * size,
                               starts[task + 1] - starts[task], size);
    });
    return true;
  }

  Index position_of(const Queries& q, Index row) const {
    return q.first_position + (q.first_row + row) / (layer.num_heads / layer.num_kv_heads);
  }
  Index first_span(const Queries& q) const {
    return layer.window ? std::max<Index>(position_of(q, 0) + 1 - layer.window, 0) / kSpanTokens
                        : 0;
  }
  Index stop_span(const Queries& q) const {
    return position_of(q, q.num_rows - 1) / kSpanTokens + 1;
  }

  // The queries of a head group share their loads, unless that would leave threads idle.
  Index rows_per_task(const Machine& machine, Index num_tokens, Index num_spans) const {
    Index share = num_tokens * layer.num_heads * num_spans / machine.team.size();
    return std::clamp<Index>(share, 1, kMaxQueryRows);
  }

  std::vector<Queries> divide(const Layout& layout, Index most) const {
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

std::unique_ptr<Op> product_op(std::vector<Matrix> parts, std::vector<float> bias, NormWeights norm,
                               Activation activation, Index source, std::optional<Index> residual,
                               Index target) {
  auto op = std::make_unique<ProductOp>(parts);
  op->bias = std::move(bias), op->norm = std::move(norm), op->activation = activation;
  op->source = source, op->residual = residual, op->target = target;
  return op;
}

std::unique_ptr<Op> gate_op(Activation activation, Index source, Index target) {
  return std::make_unique<GateOp>(activation, source, target);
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
