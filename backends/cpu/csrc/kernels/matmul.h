// Matmuls with packed weights, fused with the norm before and the activation and residual after.
#pragma once

#include "block_matmul.h"
#include "dense_matmul.h"
#include "functions.h"

namespace ferrule::FERRULE_ISA {

inline void prepare(const Matmul& p, const Band& band, Index r) {
  Format format = p.weight.format;
  if (!has_blocks(format)) {
    with_type(format, [&](auto type) { prepare_dense<Dot<decltype(type)>>(p, band, r); });
  } else {
    with_blocks(format, [&](auto blocks) { prepare_quantized<decltype(blocks)>(p, band, r); });
  }
}

INLINE Vec gated(Activation activation, Gating gating, Vec gate, Vec value) {
  Vec limit = splat(gating.limit);
  gate = gate > limit ? limit : gate;
  value = value > limit ? limit : value < -limit ? -limit : value;
  return activate(activation, gating.alpha * gate) / gating.alpha * (value + gating.up_offset);
}

// The arguments are copies, so that the compiler knows that the stores leave them alone.
inline void finish_panel(const Matmul p, const Band band, Index panel, const float* totals) {
  Index width = p.weight.width, span = results_per_panel(p.weight);
  for (Index lane = 0; lane < span && panel * span + lane < width; lane += kLanes) {
    Index column = panel * span + lane, count = width - column;
    Vec bias = p.bias ? load(p.bias + column, count) : Vec{};
    Vec value_bias = p.bias && p.weight.is_gated ? load(p.bias + width + column, count) : Vec{};
    for (Index r = 0; r < band.num_rows; ++r) {
      const float* total = totals + r * kPanelWidth + lane;
      Index at = (band.first_row + r) * p.stride + column;
      Vec y = load(total) + bias;
      if (p.gating) {
        y = gated(p.activation, *p.gating, y, load(total + span) + value_bias);
      } else {
        y = activate(p.activation, y);
        if (p.weight.is_gated) y *= load(total + span) + value_bias;
      }
      if (p.residual) y += load(p.residual + at, count);
      store(p.output + at, y, count);
    }
  }
}

inline void multiply(const Matmul& p, const Band& band, Index panel) {
  alignas(64) float totals[kMaxBandRows * kPanelWidth];
  Format format = p.weight.format;
  if (!has_blocks(format)) {
    with_type(format, [&](auto t) { multiply_dense<Dot<decltype(t)>>(p, band, panel, totals); });
  } else {
    with_blocks(format, [&](auto b) { multiply_quantized<decltype(b)>(p, band, panel, totals); });
  }
  finish_panel(p, band, panel, totals);
}

// Reads a row back out of its panel, so that tied embeddings need no second copy.
inline void embed(const Panels& table, Index token_id, float* output) {
  if (has_blocks(table.format)) {
    with_blocks(table.format, [&](auto b) { embed_blocks<decltype(b)>(table, token_id, output); });
  } else {
    with_type(table.format, [&](auto t) { embed_dense<decltype(t)>(table, token_id, output); });
  }
}

inline void gate(Activation activation, const float* gates, const float* values, Index width,
                 float* output) {
  for (Index i = 0; i < width; i += kLanes) {
    Vec y = activate(activation, load(gates + i, width - i));
    store(output + i, values ? y * load(values + i, width - i) : y, width - i);
  }
}

}  // namespace ferrule::FERRULE_ISA
