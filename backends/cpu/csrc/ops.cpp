// The operations that take one row at a time.
#include "op_parts.h"

namespace ferrule {
namespace {

struct EmbedOp : Op {
  Matrix table;
  Index target;
  Lookup lookup;

  EmbedOp(Matrix table, Index target, Lookup lookup)
      : table(std::move(table)), target(target), lookup(lookup) {}

  View<const int32_t> ids(const Step& step) const {
    return lookup.is_by_position ? step.layout->positions : step.token_ids;
  }

  void check(const Frame& frame) const override {
    require(!table.panels.is_gated, "an embedding cannot be gated");
    require(!lookup.is_by_position || frame.step.layout, "learned positions need a layout");
    require_shape("embeddings", frame[target], ids(frame.step).size(), table.panels.in_features);
    require_within(lookup.is_by_position ? "positions" : "token_ids", ids(frame.step), 0,
                   lookup.first_id ? INT32_MAX : table.panels.width);
  }

  void run(const Frame& frame) const override {
    const Kernels& kernels = frame.machine.kernels;
    View<float> to = frame[target];
    each_row(frame, to.num_rows, [&](Index row) {
      Index id = ids(frame.step)[row] - lookup.first_id.value_or(0);
      float* x = to.row(row);
      if (id < 0 || id >= table.panels.width) return std::fill(x, x + to.width, 0.f);
      kernels.embed(table.panels, id, x);
      if (lookup.scale != 1) kernels.scale_and_add(x, lookup.scale, nullptr, to.width, x);
    });
  }
};

struct OverlayOp : Op {
  Index source, target;

  OverlayOp(Index source, Index target) : source(source), target(target) {}

  void check(const Frame& frame) const override {
    View<float> to = frame[target];
    require(source != target, "rows cannot overlay themselves");
    require_shape("the given embeddings", frame[source], to.num_rows, to.width);
    require_size("the length of is_embedded", frame.step.is_embedded.size(), to.num_rows);
  }

  void run(const Frame& frame) const override {
    View<float> from = frame[source], to = frame[target];
    each_row(frame, to.num_rows, [&](Index row) {
      if (frame.step.is_embedded[row]) std::copy_n(from.row(row), to.width, to.row(row));
    });
  }
};

struct PadOp : Op {
  Index source, before, target;

  PadOp(Index source, Index before, Index target)
      : source(source), before(before), target(target) {}

  void check(const Frame& frame) const override {
    View<float> from = frame[source], to = frame[target];
    require(source != target, "rows cannot be padded in place");
    require_size("the number of padded rows", to.num_rows, from.num_rows);
    require(0 <= before && before <= to.width - from.width, before, " zeros and ", from.width,
            " values do not fit a row of ", to.width);
  }

  void run(const Frame& frame) const override {
    View<float> from = frame[source], to = frame[target];
    each_row(frame, to.num_rows, [&](Index row) {
      std::fill_n(to.row(row), to.width, 0.f);
      std::copy_n(from.row(row), from.width, to.row(row) + before);
    });
  }
};

struct AddOp : Op {
  Index source, residual, target;

  AddOp(Index source, Index residual, Index target)
      : source(source), residual(residual), target(target) {}

  void check(const Frame& frame) const override {
    View<float> to = frame[target];
    require_shape("a term", frame[source], to.num_rows, to.width);
    require_shape("a residual", frame[residual], to.num_rows, to.width);
  }

  void run(const Frame& frame) const override {
    View<float> x = frame[source], y = frame[residual], to = frame[target];
    each_row(frame, to.num_rows, [&](Index row) {
      frame.machine.kernels.scale_and_add(x.row(row), 1, y.row(row), to.width, to.row(row));
    });
  }
};

struct MultiplyOp : Op {
  Index source, factors, target;

  MultiplyOp(Index source, Index factors, Index target)
      : source(source), factors(factors), target(target) {}

  void check(const Frame& frame) const override {
    View<float> to = frame[target];
    require_shape("what is multiplied", frame[source], to.num_rows, to.width);
    require_shape("factors", frame[factors], to.num_rows, frame[factors].width == 1 ? 1 : to.width);
  }

  void run(const Frame& frame) const override {
    const Kernels& kernels = frame.machine.kernels;
    View<float> x = frame[source], y = frame[factors], to = frame[target];
    each_row(frame, to.num_rows, [&](Index row) {
      if (y.width == 1)
        return kernels.scale_and_add(x.row(row), y[row], nullptr, to.width, to.row(row));
      kernels.gate(Activation::none, x.row(row), y.row(row), to.width, to.row(row));
    });
  }
};

struct GainOp : Op {
  std::vector<float> factors;
  Index source, target;

  GainOp(std::vector<float> factors, Index source, Index target)
      : factors(std::move(factors)), source(source), target(target) {}

  void check(const Frame& frame) const override {
    View<float> to = frame[target];
    require_shape("what is multiplied", frame[source], to.num_rows, to.width);
    if (factors.size() != 1) require_size("the number of factors", factors.size(), to.width);
  }

  void run(const Frame& frame) const override {
    const Kernels& kernels = frame.machine.kernels;
    View<float> x = frame[source], to = frame[target];
    each_row(frame, to.num_rows, [&](Index row) {
      if (factors.size() == 1)
        return kernels.scale_and_add(x.row(row), factors[0], nullptr, to.width, to.row(row));
      kernels.gate(Activation::none, x.row(row), factors.data(), to.width, to.row(row));
    });
  }
};

struct MapOp : Op {
  static constexpr Index kTaskSize = 8192;  // one row of logits is work for many threads

  Function function;
  float constant;
  Index source, target;

  MapOp(Function function, float constant, Index source, Index target)
      : function(function), constant(constant), source(source), target(target) {}

  void check(const Frame& frame) const override {
    require_shape("a function's input", frame[source], frame[target].num_rows, frame[target].width);
  }

  void run(const Frame& frame) const override {
    View<float> from = frame[source], to = frame[target];
    frame.machine.team.run(ceil_div(to.size(), kTaskSize), [&](Index task, Index) {
      Index start = task * kTaskSize;
      apply(frame.machine.kernels, from.data + start, std::min(kTaskSize, to.size() - start),
            to.data + start);
    });
  }

  // std::min and std::max return their first argument if that is NaN.
  void apply(const Kernels& kernels, const float* x, Index size, float* y) const {
    auto each = [&](auto map) { std::transform(x, x + size, y, map); };
    switch (function) {
      case Function::scale:
        return kernels.scale_and_add(x, constant, nullptr, size, y);
      case Function::soft_cap:
        return kernels.soft_cap(x, constant, size, y);
      case Function::shift:
        return each([&](float value) { return value + constant; });
      case Function::at_most:
        return each([&](float value) { return std::min(value, constant); });
      case Function::at_least:
        return each([&](float value) { return std::max(value, constant); });
    }
  }
};

struct CopyOp : Op {
  Index source, start, width, target, at;

  CopyOp(Index source, Index start, Index width, Index target, Index at)
      : source(source), start(start), width(width), target(target), at(at) {}

  void check(const Frame& frame) const override {
    View<float> from = frame[source], to = frame[target];
    require(source != target, "columns cannot be copied in place");
    require_size("the number of copied rows", to.num_rows, from.num_rows);
    require(0 <= width && 0 <= start && start <= from.width - width && 0 <= at &&
                at <= to.width - width,
            width, " columns do not fit rows of ", from.width, " and ", to.width);
  }

  void run(const Frame& frame) const override {
    View<float> from = frame[source], to = frame[target];
    each_row(frame, to.num_rows,
             [&](Index row) { std::copy_n(from.row(row) + start, width, to.row(row) + at); });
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
  Index num_groups, source, target;
  std::optional<Index> gates;
  Activation activation;

  void check(const Frame& frame) const override {
    View<float> from = frame[source];
    Index size = norm.gain.size();
    require(size && from.width % size == 0, "a norm of ", size, " cannot take rows of ",
            from.width);
    if (gates) require_shape("a norm's gates", frame[*gates], from.num_rows, from.width);
    require_shape("a norm's output", frame[target], from.num_rows, from.width);
  }

  void run(const Frame& frame) const override {
    View<float> from = frame[source], to = frame[target];
    const auto& kernels = frame.machine.kernels;
    Index size = norm.gain.size() / num_groups;
    each_row(frame, to.size() / size, [&](Index run) {
      const float* input = from.data + run * size;
      float* output = to.data + run * size;
      if (gates) {
        kernels.gate(activation, frame[*gates].data + run * size, input, size, output);
        input = output;
      }
      Norm own = as_norm(norm);
      own.gain += run % num_groups * size;
      if (own.bias) own.bias += run % num_groups * size;
      kernels.normalize(own, input, size, output);
    });
  }
};

struct GateOp : Op {
  Activation activation;
  Index source, target;

  GateOp(Activation activation, Index source, Index target)
      : activation(activation), source(source), target(target) {}

  bool has_values(const Frame& frame) const { return frame[source].width != frame[target].width; }

  void check(const Frame& frame) const override {
    View<float> to = frame[target];
    require_shape("a gate's input", frame[source], to.num_rows, (1 + has_values(frame)) * to.width);
  }

  void run(const Frame& frame) const override {
    View<float> from = frame[source], to = frame[target];
    each_row(frame, to.num_rows, [&](Index row) {
      const float* values = has_values(frame) ? from.row(row) + to.width : nullptr;
      frame.machine.kernels.gate(activation, from.row(row), values, to.width, to.row(row));
    });
  }
};

}  // namespace

std::unique_ptr<Op> embed_op(Matrix table, Index target, Lookup lookup) {
  return std::make_unique<EmbedOp>(std::move(table), target, lookup);
}

std::unique_ptr<Op> overlay_op(Index source, Index target) {
  return std::make_unique<OverlayOp>(source, target);
}

std::unique_ptr<Op> pad_op(Index source, Index before, Index target) {
  return std::make_unique<PadOp>(source, before, target);
}

std::unique_ptr<Op> add_op(Index source, Index residual, Index target) {
  return std::make_unique<AddOp>(source, residual, target);
}

std::unique_ptr<Op> multiply_op(Index source, Index factors, Index target) {
  return std::make_unique<MultiplyOp>(source, factors, target);
}

std::unique_ptr<Op> gain_op(std::vector<float> factors, Index source, Index target) {
  return std::make_unique<GainOp>(std::move(factors), source, target);
}

std::unique_ptr<Op> map_op(Function function, float constant, Index source, Index target) {
  return std::make_unique<MapOp>(function, constant, source, target);
}

std::unique_ptr<Op> copy_op(Index source, Index start, Index width, Index target, Index at) {
  return std::make_unique<CopyOp>(source, start, width, target, at);
}

std::unique_ptr<Op> select_op(Index source, Index target) {
  return std::make_unique<SelectOp>(source, target);
}

std::unique_ptr<Op> norm_op(NormWeights norm, Index num_groups, Index source,
                            std::optional<Index> gates, Activation activation, Index target) {
  require(num_groups > 0 && norm.gain.size() % num_groups == 0, "a norm of ", norm.gain.size(),
          " cannot have ", num_groups, " groups");
  auto op = std::make_unique<NormOp>();
  op->norm = std::move(norm), op->num_groups = num_groups, op->activation = activation;
  op->source = source, op->gates = gates, op->target = target;
  return op;
}

std::unique_ptr<Op> gate_op(Activation activation, Index source, Index target) {
  return std::make_unique<GateOp>(activation, source, target);
}

}  // namespace ferrule
