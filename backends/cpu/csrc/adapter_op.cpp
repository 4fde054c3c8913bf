// Adds each row's LoRA matmul. A row reads only its own slot, and no other row changes its result.
#include "op_parts.h"

namespace ferrule {
namespace {

struct AdapterOp : Op {
  static constexpr Index kTaskOutputs = 1024;  // so that one row is work for several threads

  struct Run {
    Index part, first_output, num_outputs;
  };

  Adapters adapters;
  AdapterBuffers buffers;
  std::vector<Run> runs;
  Index num_parts, width = 0;

  AdapterOp(Adapters given, AdapterBuffers buffers)
      : adapters(std::move(given)), buffers(buffers), num_parts(adapters.widths.size()) {
    for (Index part = 0; part < num_parts; ++part) {
      Index size = adapters.widths[part];
      require(size > 0, "an adapted part cannot have a width of ", size);
      for (Index start = 0; start < size; start += kTaskOutputs) {
        runs.push_back({part, width + start, std::min(kTaskOutputs, size - start)});
      }
      width += size;
    }
    require_size("the rows of adapters' down", adapters.down.num_rows,
                 adapters.num_slots * num_parts * rank());
    require_size("the rows of adapters' up", adapters.up.num_rows, adapters.num_slots * width);
  }

  Index rank() const { return adapters.up.width; }

  Index slot_of(const Step& step, Index row) const {
    return step.adapter_slots[buffers.is_selected ? step.logit_indices[row] : row];
  }

  void check(const Frame& frame) const override {
    const Step& step = frame.step;
    Index num_rows = (buffers.is_selected ? step.logit_indices : step.adapter_slots).size();
    require(buffers.low != buffers.source && buffers.low != buffers.target,
            "an adapter needs a buffer of its own");
    if (buffers.first_id) {
      require_size("the length of token_ids", step.token_ids.size(), num_rows);
    } else {
      require_shape("an adapter's input", frame[buffers.source], num_rows, adapters.down.width);
    }
    require_shape("an adapter's own buffer", frame[buffers.low], num_rows, num_parts * rank());
    require_shape("an adapter's output", frame[buffers.target], num_rows, width);
    require_within("adapter_slots", step.adapter_slots, -1, adapters.num_slots);
    if (buffers.is_selected) {
      require_within("logit_indices", step.logit_indices, 0, step.adapter_slots.size());
    }
  }

  void run(const Frame& frame) const override {
    auto add_dots = frame.machine.kernels.add_dots;
    View<float> from = frame[buffers.source], low = frame[buffers.low], to = frame[buffers.target];
    each_adapted(frame, num_parts, [&](Index row, Index slot, Index part) {
      float* sums = low.row(row) + part * rank();
      std::fill_n(sums, rank(), 0.f);
      Index first = (slot * num_parts + part) * rank();
      if (!buffers.first_id) return add_dots(adapters.down, first, rank(), from.row(row), sums);
      Index id = frame.step.token_ids[row] - *buffers.first_id, width = adapters.down.width;
      if (id < 0 || id >= width) return;
      PlainMatrix entries = adapters.down;  // each as a row of its own, to be multiplied by one
      entries.num_rows *= width, entries.width = 1;
      float one = 1;
      for (Index r = 0; r < rank(); ++r)
        add_dots(entries, (first + r) * width + id, 1, &one, sums + r);
    });
    each_adapted(frame, runs.size(), [&](Index row, Index slot, Index index) {
      auto [part, first, count] = runs[index];
      add_dots(adapters.up, slot * width + first, count, low.row(row) + part * rank(),
               to.row(row) + first);
    });
  }

  // Calls `body(row, slot, index)` for each row that has a slot, and each index below `count`.
  template <class Body>
  void each_adapted(const Frame& frame, Index count, Body body) const {
    View<const int32_t> slots = frame.step.adapter_slots;
    if (std::none_of(slots.data, slots.data + slots.size(), [](int32_t s) { return s >= 0; })) {
      return;
    }
    Index num_rows = frame[buffers.target].num_rows;
    Index band = std::clamp<Index>(num_rows / frame.machine.team.size(), 1, kRowsPerTask);
    frame.machine.team.run(ceil_div(num_rows, band) * count, [&](Index task, Index) {
      Index start = task / count * band, stop = std::min(start + band, num_rows);
      for (Index row = start; row < stop; ++row) {
        if (Index slot = slot_of(frame.step, row); slot >= 0) body(row, slot, task % count);
      }
    });
  }
};

}  // namespace

std::unique_ptr<Op> adapter_op(Adapters adapters, AdapterBuffers buffers) {
  return std::make_unique<AdapterOp>(std::move(adapters), buffers);
}

}  // namespace ferrule
