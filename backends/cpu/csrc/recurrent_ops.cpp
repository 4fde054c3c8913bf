// What the recurrent operations check, and how they divide their work.
#include <cmath>

#include "op_parts.h"

namespace ferrule {
namespace {

struct RecurrentOp : Op {
  Index index, state_size;

  RecurrentOp(Index index, Index state_size) : index(index), state_size(state_size) {}

  void check_states(const Step& step) const {
    require(step.layout && 0 <= index && index < step.layout->states.size(), "there are no states ",
            index);
    const View<float>& states = step.layout->states[index];
    View<const int32_t> table = step.layout->state_table;
    require_size("the size of a state", states.width, state_size);
    require_size("the width of state_table", table.width, 4);
    for (Index seq = 0; seq < table.num_rows; ++seq) {
      const int32_t* row = table.row(seq);
      require_within("a sequence's start and stop", {row, 2}, 0, step.num_tokens + 1);
      require_within("a slot to read", {row + 2, 1}, -1, states.num_rows);
      require_within("a slot to write", {row + 3, 1}, 0, states.num_rows);
    }
  }

  // Calls `body(chunk, part)` for each sequence that has tokens, and each part below `num_parts`.
  template <class Body>
  void each_chunk(const Frame& frame, Index num_parts, Body body) const {
    const View<float>& states = frame.step.layout->states[index];
    View<const int32_t> table = frame.step.layout->state_table;
    frame.machine.team.run(num_parts * table.num_rows, [&](Index task, Index) {
      const int32_t* row = table.row(task % table.num_rows);
      Chunk chunk = {row[0], row[1], row[2] < 0 ? nullptr : states.row(row[2]), states.row(row[3])};
      if (chunk.start < chunk.stop) body(chunk, task / table.num_rows);
    });
  }
};

struct ConvolutionOp : RecurrentOp {
  static constexpr Index kTaskChannels = 256;

  ConvolutionLayer layer;
  Index source, target;

  ConvolutionOp(ConvolutionLayer given, Index source, Index target)
      : RecurrentOp(given.index, (given.kernel_size - 1) * given.num_channels),
        layer(std::move(given)),
        source(source),
        target(target) {
    require(layer.kernel_size > 0 && layer.num_channels > 0, "a convolution cannot be empty");
    require_size("the size of a convolution's weight", layer.weight.size(),
                 layer.kernel_size * layer.num_channels);
    if (!layer.bias.empty()) {
      require_size("the size of a convolution's bias", layer.bias.size(), layer.num_channels);
    }
  }

  void check(const Frame& frame) const override {
    check_states(frame.step);
    require(source != target, "a convolution cannot work in place");
    for (Index buffer : {source, target}) {
      require_shape("convolved rows", frame[buffer], frame.step.num_tokens, layer.num_channels);
    }
  }

  void run(const Frame& frame) const override {
    Index width = layer.num_channels;
    Convolution convolution = {width,
                               layer.kernel_size,
                               layer.activation,
                               layer.weight.data(),
                               or_null(layer.bias),
                               frame[source].data,
                               frame[target].data};
    each_chunk(frame, ceil_div(width, kTaskChannels), [&](const Chunk& chunk, Index part) {
      Index first = part * kTaskChannels, stop = std::min(first + kTaskChannels, width);
      frame.machine.kernels.convolve(convolution, chunk, first, stop);
    });
  }
};

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

struct ScanOp : RecurrentOp {
  ScanLayer layer;
  ScanBuffers buffers;

  ScanOp(ScanLayer given, ScanBuffers buffers)
      : RecurrentOp(given.index, given.num_heads * given.key_dim * given.value_dim),
        layer(std::move(given)),
        buffers(buffers) {
    require(std::min({layer.num_heads, layer.num_key_heads, layer.key_dim, layer.value_dim}) > 0 &&
                layer.num_heads % layer.num_key_heads == 0,
            "a scan needs whole groups of heads");
    require_size("the number of rates", layer.rates.size(), layer.num_heads);
    require_size("the size of dt_bias", layer.dt_bias.size(), layer.num_heads);
    require_size("the size of skip", layer.skip.size(), buffers.beta ? 0 : layer.num_heads);
  }

  Index key_width() const { return layer.num_key_heads * layer.key_dim; }
  Index value_width() const { return layer.num_heads * layer.value_dim; }

  void check(const Frame& frame) const override {
    Index num_tokens = frame.step.num_tokens;
    check_states(frame.step);
    require_shape("a scan's input", frame[buffers.source], num_tokens,
                  2 * key_width() + value_width());
    require_shape("dt", frame[buffers.dt], num_tokens, layer.num_heads);
    if (buffers.beta) require_shape("beta", frame[*buffers.beta], num_tokens, layer.num_heads);
    require_shape("a scan's output", frame[buffers.target], num_tokens, value_width());
  }

  void run(const Frame& frame) const override {
    View<float> source = frame[buffers.source], dts = frame[buffers.dt];
    View<float> target = frame[buffers.target], betas = frame[buffers.beta.value_or(buffers.dt)];
    bool is_delta = buffers.beta.has_value();
    Index keys = is_delta ? key_width() : value_width(), size = layer.key_dim * layer.value_dim;
    Index queries = is_delta ? 0 : keys + key_width(), values = is_delta ? 2 * key_width() : 0;

    each_chunk(frame, layer.num_heads, [&](const Chunk& chunk, Index head) {
      Index key_at = head / (layer.num_heads / layer.num_key_heads) * layer.key_dim;
      Index value_at = head * layer.value_dim;
      ScanToken t = {};
      t.key_dim = layer.key_dim, t.value_dim = layer.value_dim, t.is_delta = is_delta;
      t.skip = is_delta ? 0 : layer.skip[head];
      t.after = chunk.after + head * size;
      t.before = chunk.before ? chunk.before + head * size : t.after;
      if (!chunk.before) std::fill_n(t.after, size, 0.f);
      for (Index token = chunk.start; token < chunk.stop; ++token, t.before = t.after) {
        float dt = softplus(dts.row(token)[head] + layer.dt_bias[head]);
        float log_decay = layer.rates[head] * dt;
        t.decay = log_decay < -60 ? 0 : std::exp(log_decay);  // subnormal products are slow
        t.gain = is_delta ? 1 / (1 + std::exp(-betas.row(token)[head])) : dt;
        const float* row = source.row(token);
        t.query = row + queries + key_at, t.key = row + keys + key_at;
        t.value = row + values + value_at, t.output = target.row(token) + value_at;
        frame.machine.kernels.scan(t);
      }
    });
  }
};

}  // namespace

std::unique_ptr<Op> convolution_op(ConvolutionLayer layer, Index source, Index target) {
  return std::make_unique<ConvolutionOp>(std::move(layer), source, target);
}

std::unique_ptr<Op> scan_op(ScanLayer layer, ScanBuffers buffers) {
  return std::make_unique<ScanOp>(std::move(layer), buffers);
}

}  // namespace ferrule
