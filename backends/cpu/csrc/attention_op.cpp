// What attention checks, and how it divides its work. No division changes any result.
#include "op_parts.h"

namespace ferrule {
namespace {

View<const int32_t> rows_of(const RotaryTable& table, const Step& step) {
  return table.reads_rotary_rows ? step.rotary_rows : step.layout->positions;
}

void check_rows(const RotaryTable& table, const Step& step) {
  const Layout& layout = *step.layout;
  if (table.reads_rotary_rows) {
    require_size("the length of rotary_rows", step.rotary_rows.size(), layout.positions.size());
    require_within("rotary_rows", step.rotary_rows, 0, table.cos_sin.num_rows);
  } else {
    require(layout.max_position < table.cos_sin.num_rows, "position ", layout.max_position,
            " is past the rotary table of ", table.cos_sin.num_rows);
  }
}

struct RotaryOp : Op {
  RotaryTable table;
  Index head_dim, target;

  RotaryOp(RotaryTable table, Index head_dim, Index target)
      : table(std::move(table)), head_dim(head_dim), target(target) {}

  void check(const Frame& frame) const override {
    require(frame.step.layout, "a rotation needs a layout");
    require_shape("rotated heads", frame[target], frame.step.layout->positions.size(),
                  round_up(frame[target].width, head_dim));
    check_rows(table, frame.step);
  }

  void run(const Frame& frame) const override {
    View<float> heads = frame[target];
    View<const int32_t> rows = rows_of(table, frame.step);
    each_row(frame, heads.num_rows, [&](Index token) {
      for (Index at = 0; at < heads.width; at += head_dim) {
        frame.machine.kernels.rotate(heads.row(token) + at, table.cos_sin.row(rows[token]),
                                     table.cos_sin.width / 2);
      }
    });
  }
};

struct AttentionOp : Op {
  static constexpr Index kTasksPerThread = 4;   // with fewer, threads take single spans
  static constexpr Index kSpanBytes = 1 << 20;  // for each thread, of those spans' states

  AttentionLayer layer;
  Index source, target;

  AttentionOp(AttentionLayer layer, Index source, Index target)
      : layer(std::move(layer)), source(source), target(target) {}

  Index rotary_dim() const { return layer.rotary.cos_sin.data ? layer.rotary.cos_sin.width : 0; }
  Index state_size(Index num_rows) const {
    return num_rows * (16 + 2 * round_up(layer.head_dim, 16));
  }
  Index state_bytes(Index num_rows) const { return state_size(num_rows) * sizeof(float); }
  Index scratch_bytes() const override { return std::max(state_bytes(kMaxQueryRows), kSpanBytes); }

  void check(const Frame& frame) const override {
    require(frame.step.layout, "attention needs a layout");
    const Layout& layout = *frame.step.layout;
    Index num_tokens = layout.positions.size(), q_size = layer.num_heads * layer.head_dim;
    Index kv_size = (layer.latent_dim ? 1 : 2) * layer.num_kv_heads * layer.head_dim;
    require_shape("qkv", frame[source], num_tokens, q_size + kv_size);
    require_shape("attention's output", frame[target], num_tokens,
                  layer.latent_dim ? layer.num_heads * layer.latent_dim : q_size);
    require(layer.index < layout.caches.size(), "there is no cache for layer ", layer.index);
    require(layer.group < layout.slots.num_rows, "there are no slots for group ", layer.group);
    if (rotary_dim()) check_rows(layer.rotary, frame.step);
    require(layout.horizons.data || !layer.sees_ahead, "this attention needs horizons");

    const Cache& cache = layout.caches[layer.index];
    require_size("a cache's number of heads", cache.num_kv_heads, layer.num_kv_heads);
    require_size("a cache's head size", cache.head_dim, layer.head_dim);
    require(cache.is_latent == (layer.latent_dim > 0),
            "only latent attention takes a latent cache");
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
    Attention attention = {
        layer.num_heads, layer.num_kv_heads, layer.head_dim, rotary_dim(),
        layer.window,    layer.scale,        layer.soft_cap, layer.rotary.cos_sin.data,
        cache.format,    cache.block_size,   cache.data,     frame[source].data,
        output.data};
    attention.is_chunked = layer.is_chunked, attention.sinks = or_null(layer.sinks);
    attention.latent_dim = layer.latent_dim, attention.block_gap = cache.block_gap;

    Index num_tokens = layout.query_starts[layout.seq_lens.size()];
    const int32_t* slots = layout.slots.row(layer.group);
    View<const int32_t> rows = rotary_dim() ? rows_of(layer.rotary, frame.step) : layout.positions;
    each_row(frame, num_tokens, [&](Index token) {
      float* queries = frame[source].row(token);
      normalize(machine, layer.query_norm, queries, layer.num_heads);
      float* keys = queries + layer.num_heads * layer.head_dim;
      normalize(machine, layer.key_norm, keys, layer.num_kv_heads);
      normalize(machine, layer.value_norm, keys + layer.num_kv_heads * layer.head_dim,
                layer.num_kv_heads);
      machine.kernels.rotate_and_store(attention, token, rows[token], slots[token]);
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

  void normalize(Machine& machine, const NormWeights& norm, float* heads, Index count) const {
    for (Index i = 0; !norm.gain.empty() && i < count; ++i, heads += layer.head_dim) {
      machine.kernels.normalize(as_norm(norm), heads, layer.head_dim, heads);
    }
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
    if (!layer.window) return 0;
    Index position = position_of(q, 0);
    Index reach = layer.is_chunked ? position % layer.window : layer.window - 1;
    return std::max<Index>(position - reach, 0) / kSpanTokens;
  }
  Index stop_span(const Queries& q) const {
    Index last = position_of(q, q.num_rows - 1);
    return (q.horizons ? q.horizons[last - q.first_position] : last) / kSpanTokens + 1;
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
          if (layer.sees_ahead) tasks.back().horizons = layout.horizons.data + first_token;
        }
      }
    }
    return tasks;
  }
};

// A task is one head of one band of rows.
struct HeadsMatmulOp : Op {
  std::vector<Matrix> matrices;
  Index source;
  std::optional<Index> tails;
  Index target, num_heads, depth, width;

  HeadsMatmulOp(std::vector<Matrix> all, Index source, std::optional<Index> tails, Index target)
      : matrices(std::move(all)), source(source), tails(tails), target(target) {
    require(!matrices.empty(), "a matmul needs a weight");
    num_heads = matrices.size();
    depth = matrices[0].panels.in_features, width = matrices[0].panels.width;
    for (const Matrix& each : matrices) {
      require(each.panels.in_features == depth && each.panels.width == width,
              "the heads' matrices must be of one shape");
    }
  }

  Index scratch_bytes() const override { return operand_bytes(kMaxBandRows, depth); }
  Index tail_dim(const Frame& frame) const { return tails ? frame[*tails].width / num_heads : 0; }

  void check(const Frame& frame) const override {
    Index num_rows = frame[target].num_rows, needed = num_heads * (width + tail_dim(frame));
    require(source != target && tails != target, "a matmul cannot overwrite its input");
    require_shape("the heads", frame[source], num_rows, num_heads * depth);
    if (tails) require_shape("the tails", frame[*tails], num_rows, num_heads * tail_dim(frame));
    require(needed <= frame[target].width, "the heads' results need ", needed, " columns");
  }

  void run(const Frame& frame) const override {
    Machine& machine = frame.machine;
    View<float> from = frame[source], to = frame[target];
    Index num_bands = ceil_div(to.num_rows, kMaxBandRows), tail = tail_dim(frame);
    Scratch scratch = machine.scratch(operand_bytes(std::min(to.num_rows, kMaxBandRows), depth));
    machine.team.run(num_heads * num_bands, [&](Index task, Index thread) {
      Index head = task / num_bands, first = task % num_bands * kMaxBandRows;
      Band band = {0, std::min(kMaxBandRows, to.num_rows - first), scratch.of<void>(thread)};
      Matmul matmul = {};
      matmul.weight = matrices[head].panels, matmul.stride = to.width;
      matmul.output = to.row(first) + head * (width + tail);
      for (Index r = 0; r < band.num_rows; ++r) {
        matmul.input = from.row(first + r) + (head - r) * depth;  // `prepare` adds `r` rows
        machine.kernels.prepare(matmul, band, r);
        if (!tails) continue;
        std::copy_n(frame[*tails].row(first + r) + head * tail, tail,
                    matmul.output + r * to.width + width);
      }
      for (Index panel = 0; panel < matmul.weight.num_panels; ++panel) {
        machine.kernels.multiply(matmul, band, panel);
      }
    });
  }
};

void check_latent(const AttentionLayer& layer) {
  require(layer.num_kv_heads == 1 && !layer.window && layer.value_norm.gain.empty(),
          "latent attention has one KV head, and no window or norm of values");
  Index least = round_up(layer.latent_dim, 16);  // values are read in whole vectors
  bool is_short = layer.head_dim < least;
  require(least > 0 && !is_short && layer.head_dim <= kMaxLatentKey, "a latent of ",
          layer.latent_dim, " channels with its rotary key has ", layer.head_dim,
          ", and the CPU's kernel ", is_short ? "needs at least " : "takes at most ",
          is_short ? least : kMaxLatentKey, "; pass model_impl='transformers'");
}

}  // namespace

std::unique_ptr<Op> heads_matmul_op(std::vector<Matrix> matrices, Index source,
                                    std::optional<Index> tails, Index target) {
  return std::make_unique<HeadsMatmulOp>(std::move(matrices), source, tails, target);
}

std::unique_ptr<Op> rotary_op(RotaryTable table, Index head_dim, Index target) {
  Index dim = table.cos_sin.width;
  require(table.cos_sin.data && 0 < dim && dim <= head_dim && dim % 2 == 0, "a rotary size of ",
          dim, " does not fit heads of ", head_dim);
  return std::make_unique<RotaryOp>(std::move(table), head_dim, target);
}

std::unique_ptr<Op> attention_op(AttentionLayer layer, Index source, Index target) {
  require(
      layer.num_heads > 0 && layer.num_kv_heads > 0 && layer.num_heads % layer.num_kv_heads == 0,
      layer.num_heads, " query heads cannot share ", layer.num_kv_heads, " KV heads");
  require(layer.head_dim > 0 && layer.window >= 0 && layer.index >= 0 && layer.group >= 0,
          "head_dim must be positive, and window, index and group not negative");
  require(layer.window || !layer.is_chunked, "chunks need a window");
  if (layer.latent_dim) check_latent(layer);
  if (!layer.sinks.empty())
    require_size("the number of sinks", layer.sinks.size(), layer.num_heads);
  Index rotary_dim = layer.rotary.cos_sin.data ? layer.rotary.cos_sin.width : 0;
  require(rotary_dim % 2 == 0 && rotary_dim <= layer.head_dim, "a rotary size of ", rotary_dim,
          " must be even and at most ", layer.head_dim);
  for (const NormWeights* norm : {&layer.query_norm, &layer.key_norm, &layer.value_norm}) {
    if (!norm->gain.empty()) require_size("a head norm's size", norm->gain.size(), layer.head_dim);
  }
  return std::make_unique<AttentionOp>(std::move(layer), source, target);
}

}  // namespace ferrule
