#include "matrix.h"

#include <algorithm>
#include <cstring>

namespace ferrule {
namespace {

// Deals each row of one panel out in words, the unit that a lane of the kernel loads.
template <Index WordBytes>
void pack_panel(const Panels& p, const char* source, Index panel, char* target) {
  constexpr Index kRunBytes = 256;  // what is written from this much of each row stays in cache
  Index row_bytes = p.in_features * item_bytes(p.format);
  Index span = p.is_gated ? kPanelWidth / 2 : kPanelWidth;
  for (Index start = 0; start < row_bytes; start += kRunBytes) {
    for (Index column = 0; column < kPanelWidth; ++column) {
      Index result = panel * span + column % span;
      if (result >= p.width) continue;
      const char* row = source + (column / span * p.width + result) * row_bytes;
      char* lane = target + column * WordBytes;
      Index at = start, stop = std::min(start + kRunBytes, row_bytes);
      for (; at + WordBytes <= stop; at += WordBytes) {
        std::memcpy(lane + at * kPanelWidth, row + at, WordBytes);
      }
      if (at < stop) std::memcpy(lane + at * kPanelWidth, row + at, stop - at);
    }
  }
}

}  // namespace

Matrix::Matrix(Machine& machine, const void* source, Format format, Index out_features,
               Index in_features, bool is_gated) {
  require(out_features > 0 && in_features > 0, "a matrix cannot be empty");
  require(!is_gated || out_features % 2 == 0, "a gated matrix cannot have ", out_features, " rows");
  Index word_bytes = format == Format::float16 ? 2 : 4;
  Index panel_bytes = round_up(in_features * item_bytes(format), word_bytes) * kPanelWidth;
  Index num_panels = ceil_div(out_features, kPanelWidth);
  Index width = is_gated ? out_features / 2 : out_features;

  std::lock_guard lock(machine.mutex);
  storage = machine.allocate_weights(num_panels * panel_bytes);
  panels = {storage.get(), format, is_gated, in_features, width, num_panels, panel_bytes};
  auto pack = word_bytes == 2 ? pack_panel<2> : pack_panel<4>;
  machine.team.run(num_panels, [&](Index panel, Index) {
    pack(panels, static_cast<const char*>(source), panel, storage.get() + panel * panel_bytes);
  });
  machine.team.rest();
}

}  // namespace ferrule
