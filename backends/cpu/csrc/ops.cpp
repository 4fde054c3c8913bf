// The operations that take one row at a time.
#include "op_parts.h"

namespace ferrule {
namespace {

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

std::unique_ptr<Op> gate_op(Activation activation, Index source, Index target) {
  return std::make_unique<GateOp>(activation, source, target);
}

}  // namespace ferrule
