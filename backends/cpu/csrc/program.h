// A list of operations over numbered buffers, run in one call.
#pragma once

#include <memory>
#include <vector>

#include "machine.h"

namespace ferrule {

// One layer's keys and values: [num_blocks, block_size / kPageTokens] pages.
struct Cache {
  void* data;
  Format format;
  Index num_blocks, block_size, num_kv_heads, head_dim;
  bool is_latent = false;
  Index block_gap = 0;  // numbers between one block and the next
};

// Where a step's tokens lie. Sequences of no tokens, and tokens of no sequence, are padding.
struct Layout {
  View<const int32_t> positions;     // [num_tokens]
  View<const int32_t> query_starts;  // [num_seqs + 1]
  View<const int32_t> seq_lens;      // [num_seqs]
  View<const int32_t> slots;         // [num_groups, num_tokens]
  View<const int32_t> block_tables;  // [num_groups * num_seqs, width]
  View<const Cache> caches;          // [num_layers]
  std::shared_ptr<void> keep;        // what owns the arrays

  // Checks that the arrays agree with each other, and fills in the rest.
  void survey();
  Index max_position = 0, max_slot = 0, max_block = 0, max_seq_len = 0;

  View<const int32_t> horizons = {};  // [num_tokens], as the core's `Batch` defines them, or null

  // Only with recurrent layers:
  View<const View<float>> states = {};   // each [num_slots, the size of a state]
  View<const int32_t> state_table = {};  // [num_seqs, 4], as the core's `Batch` defines it
  std::shared_ptr<void> keep_states = {};
};

// All that one run reads. A program needs only the parts that its operations use.
struct Step {
  Index num_tokens = 0;
  View<const int32_t> token_ids;      // [num_tokens]
  View<const int32_t> logit_indices;  // [num_logits]
  const Layout* layout = nullptr;
  View<const int32_t> rotary_rows = {};    // [num_tokens]
  View<const int32_t> is_embedded = {};    // [num_tokens]
  View<const int32_t> adapter_slots = {};  // [num_tokens], -1 for none
};

struct Frame {
  Machine& machine;
  const Step& step;
  std::vector<View<float>> buffers;

  const View<float>& operator[](Index buffer) const {
    require(0 <= buffer && buffer < Index(buffers.size()), "there is no buffer ", buffer);
    return buffers[buffer];
  }
};

class Op {
 public:
  virtual ~Op() = default;
  // Throws unless `run` would stay within every array.
  virtual void check(const Frame&) const = 0;
  virtual void run(const Frame&) const = 0;
  virtual Index scratch_bytes() const { return 0; }  // for each thread, at most
};

// Buffers hold float32. The caller's inputs and outputs come first; the rest lie in the workspace.
class Program {
 public:
  Program(std::shared_ptr<Machine> machine, Index num_inputs, Index num_outputs)
      : machine_(std::move(machine)),
        num_inputs_(num_inputs),
        num_external_(num_inputs + num_outputs) {}
  Program(const Program&) = delete;

  // A buffer has a row for each token or, if `is_selected`, for each of `logit_indices`.
  Index add_buffer(Index width, bool is_selected);
  void add(std::unique_ptr<Op> op);
  Index num_ops() const { return ops_.size(); }

  Index workspace_bytes(Index num_tokens, Index num_logits) const;
  // `linger` keeps the threads spinning for a while, for when native code runs next.
  // `seconds`, if it is not empty, gets the time of each operation.
  void run(std::vector<View<float>> external, const Step& step, bool linger,
           View<double> seconds = {}) const;

 private:
  struct Buffer {
    Index width;
    bool is_selected;

    Index num_rows(Index num_tokens, Index num_logits) const {
      return is_selected ? num_logits : num_tokens;
    }
    Index num_bytes(Index num_rows) const { return round_up(num_rows * width * 4, 64); }
  };

  Index buffer_bytes(Index num_tokens, Index num_logits) const;

  std::shared_ptr<Machine> machine_;
  Index num_inputs_, num_external_;
  std::vector<Buffer> buffers_;
  std::vector<std::unique_ptr<Op>> ops_;
};

}  // namespace ferrule
