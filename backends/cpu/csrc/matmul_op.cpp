// What a matmul checks, and how it divides its work. No division changes any result.
#include <utility>

#include "op_parts.h"

namespace ferrule {
namespace {

// A task is one panel of one band.
struct MatmulOp : Op {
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

  explicit MatmulOp(const std::vector<Matrix>& weights) {
    require(!weights.empty(), "a matmul needs a weight");
    in_features = weights[0].panels.in_features;
    for (const Matrix& weight : weights) {
      require_size("the inputs of a matmul's part", weight.panels.in_features, in_features);
      require(!weight.panels.is_gated || weights.size() == 1, "a gated matrix cannot be joined");
      num_operands += parts.empty() || parts.back().weight.panels.format != weight.panels.format;
      parts.push_back({weight, width, num_panels, num_operands - 1});
      width += weight.panels.width, num_panels += weight.panels.num_panels;
    }
  }

  Index operand_bytes(Index num_rows) const {
    return ferrule::operand_bytes(num_rows, in_features);
  }
  Index scratch_bytes() const override { return num_operands * operand_bytes(kMaxBandRows); }

  void check(const Frame& frame) const override {
    Index num_rows = frame[source].num_rows;
    require(source != target, "a matmul cannot overwrite its input");
    require_shape("a matmul's input", frame[source], num_rows, in_features);
    require_shape("a matmul's output", frame[target], num_rows, width);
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
      Matmul matmul = matmul_of(frame, part);
      for (Index row = start; row < stop; ++row) {
        frame.machine.kernels.prepare(matmul, band_of(band, part), row);
      }
      ++num_done;
    }
  }

  void multiply(const Frame& frame, const Band& band, Index panel) const {
    const Part* part = &parts.back();
    while (part->first_panel > panel) --part;
    frame.machine.kernels.multiply(matmul_of(frame, *part), band_of(band, *part),
                                   panel - part->first_panel);
  }

  Band band_of(Band band, const Part& part) const {
    band.operand = static_cast<char*>(band.operand) + part.operand * operand_bytes(band.num_rows);
    return band;
  }

  Matmul matmul_of(const Frame& frame, const Part& part) const {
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

struct ReorderOp : Op {
  Index source, target;
  std::vector<int32_t> order;

  void check(const Frame& frame) const override {
    require(source != target, "columns cannot be reordered in place");
    require_size("the number of columns to reorder", frame[source].width, order.size());
    require_shape("reordered rows", frame[target], frame[source].num_rows, order.size());
  }

  void run(const Frame& frame) const override {
    View<float> from = frame[source], to = frame[target];
    each_row(frame, to.num_rows, [&](Index row) {
      for (Index i = 0; i < to.width; ++i) to.row(row)[i] = from.row(row)[order[i]];
    });
  }
};

}  // namespace

std::unique_ptr<Op> reorder_op(Index source, std::vector<int32_t> order, Index target) {
  for (Index column : order) {
    require(0 <= column && column < Index(order.size()), "there is no column ", column);
  }
  auto op = std::make_unique<ReorderOp>();
  op->source = source, op->target = target, op->order = std::move(order);
  return op;
}

std::unique_ptr<Op> matmul_op(std::vector<Matrix> parts, std::vector<float> bias, NormWeights norm,
                              Activation activation, Index source, std::optional<Index> residual,
                              Index target) {
  auto op = std::make_unique<MatmulOp>(parts);
  op->bias = std::move(bias), op->norm = std::move(norm), op->activation = activation;
  op->source = source, op->residual = residual, op->target = target;
  return op;
}

}  // namespace ferrule
