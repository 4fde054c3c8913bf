#include "pooling_ops.h"

#include <cmath>
#include <numeric>

#include "op_parts.h"

namespace ferrule {
namespace {

const Layout& whole_sequences(const Step& step) {
  require(step.layout, "a pooling model needs a layout");
  const Layout& layout = *step.layout;
  Index num_seqs = layout.seq_lens.size();
  require_size("the last of query_starts", layout.query_starts[num_seqs], layout.positions.size());
  for (Index s = 0; s < num_seqs; ++s) {
    Index query_len = layout.query_starts[s + 1] - layout.query_starts[s];
    require_size("a sequence's number of queries", query_len, layout.seq_lens[s]);
  }
  return layout;
}

// The paged kernels, on pages that last for one layer of one step. Each sequence starts a page.
struct RaggedAttentionOp : Op {
  static constexpr Index kMinSeqsPerThread = 3;

  RaggedLayer layer;
  Index source, target;

  RaggedAttentionOp(RaggedLayer layer, Index source, Index target)
      : layer(std::move(layer)), source(source), target(target) {}

  View<const int32_t> rotary_rows(const Step& step) const {
    return layer.rotary.reads_rotary_rows ? step.rotary_rows : step.layout->positions;
  }

  void check(const Frame& frame) const override {
    const Layout& layout = whole_sequences(frame.step);
    Index num_tokens = layout.positions.size(), q_size = layer.num_heads * layer.head_dim;
    require_shape("qkv", frame[source], num_tokens,
                  q_size + 2 * layer.num_kv_heads * layer.head_dim);
    require_shape("attention's output", frame[target], num_tokens, q_size);
    require(!layer.bias.data || layout.max_seq_len <= layer.bias.width / 2 + 1, "a sequence of ",
            layout.max_seq_len, " tokens is past the bias's radius of ", layer.bias.width / 2);
    if (layer.rotary.cos_sin.data) {
      require_size("the number of rotary rows", rotary_rows(frame.step).size(), num_tokens);
      require_within("the rotary rows", rotary_rows(frame.step), 0, layer.rotary.cos_sin.num_rows);
    }
  }

  void run(const Frame& frame) const override {
    const Layout& layout = *frame.step.layout;
    Index fair_share = layout.positions.size() / frame.machine.team.size();
    if (layout.max_seq_len * kMinSeqsPerThread <= fair_share) return run_apart(frame);
    run_together(frame);
  }

  // A thread takes a whole sequence, whose pages then stay in its cache.
  void run_apart(const Frame& frame) const {
    const Layout& layout = *frame.step.layout;
    std::vector<int32_t> pages = first_pages(ceil_div(layout.max_seq_len, kPageTokens));
    Scratch scratch = frame.machine.scratch((state_size() + size_of(pages)) * sizeof(float));
    frame.machine.team.run(layout.seq_lens.size(), [&](Index s, Index thread) {
      float* state = scratch.of<float>(thread);
      Attention attention = attention_of(frame, state + state_size());
      for (Index i = 0; i < layout.seq_lens[s]; ++i) {
        store(frame, attention, layout.query_starts[s] + i, i);
      }
      divide(layout, s, pages.data(), [&](Queries q) { attend(frame, attention, q, state); });
    });
  }

  void run_together(const Frame& frame) const {
    const Layout& layout = *frame.step.layout;
    Team& team = frame.machine.team;
    std::vector<int32_t> slots;
    Index num_pages = 0;
    for (Index s = 0; s < layout.seq_lens.size(); ++s) {
      for (Index i = 0; i < layout.seq_lens[s]; ++i) slots.push_back(num_pages * kPageTokens + i);
      num_pages += ceil_div(layout.seq_lens[s], kPageTokens);
    }
    std::vector<int32_t> pages = first_pages(num_pages);
    Index thread_size = state_size() + ceil_div(size_of(pages), team.size());
    float* states = frame.machine.scratch(thread_size * sizeof(float)).of<float>(0);
    Attention attention = attention_of(frame, states + team.size() * state_size());
    each_row(frame, slots.size(), [&](Index t) { store(frame, attention, t, slots[t]); });

    std::vector<Queries> tasks;
    const int32_t* own = pages.data();
    for (Index s = 0; s < layout.seq_lens.size(); ++s) {
      divide(layout, s, own, [&](Queries q) { tasks.push_back(q); });
      own += ceil_div(layout.seq_lens[s], kPageTokens);
    }
    team.run(tasks.size(), [&](Index task, Index thread) {
      attend(frame, attention, tasks[task], states + thread * state_size());
    });
  }

  Index state_size() const { return kMaxQueryRows * (16 + 2 * round_up(layer.head_dim, 16)); }

  Index size_of(const std::vector<int32_t>& pages) const {
    return pages.size() * layer.num_kv_heads * 2 * kPageTokens * layer.head_dim;
  }

  static std::vector<int32_t> first_pages(Index count) {
    std::vector<int32_t> pages(count);
    std::iota(pages.begin(), pages.end(), 0);
    return pages;
  }

  Attention attention_of(const Frame& frame, float* cache) const {
    View<const float> cos_sin = layer.rotary.cos_sin;
    return {layer.num_heads,
            layer.num_kv_heads,
            layer.head_dim,
            cos_sin.data ? cos_sin.width : 0,
            layer.window,
            layer.scale,
            layer.soft_cap,
            cos_sin.data,
            Format::float32,
            kPageTokens,
            cache,
            frame[source].data,
            frame[target].data,
            layer.bias.data,
            layer.bias.width / 2};
  }

  void store(const Frame& frame, const Attention& attention, Index token, Index slot) const {
    if (!layer.query_norm.gain.empty()) normalize_heads(frame.machine, frame[source].row(token));
    Index row = attention.cos_sin ? rotary_rows(frame.step)[token] : 0;
    frame.machine.kernels.rotate_and_store(attention, token, row, slot);
  }

  static void attend(const Frame& frame, const Attention& a, const Queries& queries, float* state) {
    Index num_spans = ceil_div(frame.step.layout->max_seq_len, kSpanTokens);
    frame.machine.kernels.attend(a, queries, 0, num_spans, state);
    frame.machine.kernels.conclude(a, queries, state, 1, 0);
  }

  void normalize_heads(Machine& machine, float* head) const {
    for (Index i = 0; i < layer.num_heads + layer.num_kv_heads; ++i, head += layer.head_dim) {
      const NormWeights& norm = i < layer.num_heads ? layer.query_norm : layer.key_norm;
      machine.kernels.normalize(as_norm(norm), head, layer.head_dim, head);
    }
  }

  template <class Take>
  void divide(const Layout& layout, Index s, const int32_t* pages, Take take) const {
    Index length = layout.seq_lens[s], num_rows = length * (layer.num_heads / layer.num_kv_heads);
    for (Index head = 0; head < layer.num_kv_heads; ++head) {
      for (Index row = 0; row < num_rows; row += kMaxQueryRows) {
        take({pages, layout.query_starts[s], 0, head, row, std::min(kMaxQueryRows, num_rows - row),
              layer.is_causal ? 0 : length});
      }
    }
  }
};

struct PoolOp : Op {
  PoolMode mode;
  Index source, target;

  PoolOp(PoolMode mode, Index source, Index target) : mode(mode), source(source), target(target) {}

  void check(const Frame& frame) const override {
    const Layout& layout = whole_sequences(frame.step);
    View<const int32_t> firsts = frame.step.logit_indices;
    require_size("the length of logit_indices", firsts.size(), layout.seq_lens.size());
    require_shape("the rows to pool", frame[source], layout.positions.size(), frame[target].width);
    require_shape("the pooled rows", frame[target], firsts.size(), frame[source].width);
    for (Index s = 0; s < firsts.size(); ++s) {
      require(layout.query_starts[s] <= firsts[s] && firsts[s] < layout.query_starts[s + 1],
              "token ", firsts[s], " is outside sequence ", s);
    }
  }

  void run(const Frame& frame) const override {
    View<const int32_t> starts = frame.step.layout->query_starts;
    frame.machine.team.run(frame[target].num_rows, [&](Index s, Index) {
      pool(frame, starts[s], frame.step.logit_indices[s], starts[s + 1], frame[target].row(s));
    });
  }

  void pool(const Frame& frame, Index start, Index first, Index stop, float* out) const {
    const Kernels& kernels = frame.machine.kernels;
    View<float> x = frame[source];
    if (mode == PoolMode::first || mode == PoolMode::last || mode == PoolMode::max) {
      std::copy_n(x.row(mode == PoolMode::last ? stop - 1 : first), x.width, out);
      for (Index token = first + 1; mode == PoolMode::max && token < stop; ++token) {
        std::transform(out, out + x.width, x.row(token), out,
                       [](float a, float b) { return a > b || std::isnan(a) ? a : b; });
      }
      return;
    }
    double total = 0;
    for (Index token = first; token < stop; ++token) {
      float weight = mode == PoolMode::weighted_mean ? token - start + 1 : 1;
      kernels.scale_and_add(x.row(token), weight, token == first ? nullptr : out, x.width, out);
      total += weight;
    }
    double divisor = mode == PoolMode::mean_sqrt_len ? std::sqrt(total) : total;
    kernels.scale_and_add(out, 1 / divisor, nullptr, x.width, out);
  }
};

}  // namespace

std::unique_ptr<Op> ragged_attention_op(RaggedLayer layer, Index source, Index target) {
  require(
      layer.num_heads > 0 && layer.num_kv_heads > 0 && layer.num_heads % layer.num_kv_heads == 0,
      layer.num_heads, " query heads cannot share ", layer.num_kv_heads, " KV heads");
  require(layer.head_dim > 0 && layer.window >= 0 && layer.scale > 0,
          "head_dim and scale must be positive, and window not negative");
  Index rotary_dim = layer.rotary.cos_sin.data ? layer.rotary.cos_sin.width : 0;
  require(rotary_dim % 2 == 0 && rotary_dim <= layer.head_dim, "a rotary size of ", rotary_dim,
          " must be even and at most ", layer.head_dim);
  require(!layer.bias.data || (layer.bias.num_rows == layer.num_heads && layer.bias.width % 2),
          "a bias needs a row for each head, of an odd width");
  require_size("the keys' norm", layer.key_norm.gain.size(), layer.query_norm.gain.size());
  if (!layer.query_norm.gain.empty()) {
    require_size("a head norm's size", layer.query_norm.gain.size(), layer.head_dim);
  }
  return std::make_unique<RaggedAttentionOp>(std::move(layer), source, target);
}

std::unique_ptr<Op> pool_op(PoolMode mode, Index source, Index target) {
  return std::make_unique<PoolOp>(mode, source, target);
}

}  // namespace ferrule
