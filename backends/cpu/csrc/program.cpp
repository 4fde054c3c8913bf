#include "program.h"

#include <algorithm>
#include <chrono>

namespace ferrule {
namespace {

Index largest(const char* name, View<const int32_t> values) {
  require_within(name, values, 0, INT32_MAX);
  return values.size() ? *std::max_element(values.data, values.data + values.size()) : 0;
}

}  // namespace

void Layout::survey() {
  Index num_tokens = positions.size(), num_seqs = seq_lens.size();
  require_size("the length of query_starts", query_starts.size(), num_seqs + 1);
  require_size("the first of query_starts", query_starts[0], 0);
  require_size("the width of slots", slots.width, num_tokens);
  require_size("the number of block tables", block_tables.num_rows, slots.num_rows * num_seqs);
  if (horizons.data) require_size("the length of horizons", horizons.size(), num_tokens);
  require_within("query_starts", query_starts, 0, num_tokens + 1);
  for (Index s = 0; s < num_seqs; ++s) {
    Index query_len = query_starts[s + 1] - query_starts[s];
    require(0 <= query_len && query_len <= seq_lens[s], "sequence ", s, " has ", query_len,
            " queries in a context of ", seq_lens[s]);
    Index least = 0;
    for (Index i = 0; horizons.data && i < query_len; ++i) {
      Index horizon = horizons[query_starts[s] + i];
      least = std::max(least, seq_lens[s] - query_len + i);
      require(least <= horizon && horizon < seq_lens[s], "a horizon of sequence ", s, " is ",
              horizon, ", and must be from ", least, " to ", seq_lens[s] - 1);
      least = horizon;
    }
  }
  max_position = largest("positions", positions);
  max_slot = largest("slots", slots);
  max_block = largest("block_tables", block_tables);
  max_seq_len = largest("seq_lens", seq_lens);
}

Index Program::add_buffer(Index width, bool is_selected) {
  require(0 < width && width <= INT32_MAX, "a buffer cannot have a width of ", width);
  std::lock_guard lock(machine_->mutex);
  buffers_.push_back({width, is_selected});
  return num_external_ + Index(buffers_.size()) - 1;
}

void Program::add(std::unique_ptr<Op> op) {
  std::lock_guard lock(machine_->mutex);
  ops_.push_back(std::move(op));
}

Index Program::buffer_bytes(Index num_tokens, Index num_logits) const {
  Index total = 0;
  for (Buffer buffer : buffers_) total += buffer.num_bytes(buffer.num_rows(num_tokens, num_logits));
  return total;
}

Index Program::workspace_bytes(Index num_tokens, Index num_logits) const {
  Index scratch_bytes = 0;
  for (auto& op : ops_) scratch_bytes = std::max(scratch_bytes, op->scratch_bytes());
  return buffer_bytes(num_tokens, num_logits) + scratch_bytes * machine_->team.size();
}

void Program::run(std::vector<View<float>> external, const Step& step, bool linger,
                  View<double> seconds) const {
  std::lock_guard lock(machine_->mutex);
  Index num_tokens = step.num_tokens, num_logits = step.logit_indices.size();
  require_size("the number of external buffers", external.size(), num_external_);
  require(num_tokens >= 0, "a step cannot have ", num_tokens, " tokens");
  if (seconds.data) require_size("the length of seconds", seconds.size(), num_ops());

  // Buffers are cut to this step's size, so small steps touch little memory.
  Frame frame = {*machine_, step, std::move(external)};
  char* next = machine_->activations(buffer_bytes(num_tokens, num_logits));
  for (Buffer buffer : buffers_) {
    Index num_rows = buffer.num_rows(num_tokens, num_logits);
    frame.buffers.push_back({reinterpret_cast<float*>(next), num_rows, buffer.width});
    next += buffer.num_bytes(num_rows);
  }
  for (auto& op : ops_) op->check(frame);
  if (machine_->is_dry) {
    machine_->dry_bytes = std::max(machine_->dry_bytes, workspace_bytes(num_tokens, num_logits));
    for (Index i = num_inputs_; i < num_external_; ++i) {
      std::fill_n(frame[i].data, frame[i].size(), 0.f);
    }
    return;
  }
  using Clock = std::chrono::steady_clock;
  for (Index i = 0; i < num_ops(); ++i) {
    Clock::time_point start = seconds.data ? Clock::now() : Clock::time_point();
    ops_[i]->run(frame);
    if (seconds.data) seconds[i] = std::chrono::duration<double>(Clock::now() - start).count();
  }
  if (!linger) machine_->team.rest();
}

}  // namespace ferrule
