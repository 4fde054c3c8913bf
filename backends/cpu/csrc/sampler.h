// The core's sampling rule. The names are those of `ferrule.backend.Sampling` and `Samples`.
#pragma once

#include "machine.h"

namespace ferrule {

struct Sampling {  // each is [num_seqs]
  View<const int32_t> rows, targets, key0, key1, num_logprobs, has_bias, has_penalties, top_k;
  View<const float> temperature, top_p, min_p;
  View<const float> repetition_penalty, frequency_penalty, presence_penalty;
};

struct SamplerState {
  View<int32_t> last_token_ids;  // [num_rows]
  View<const float> bias;        // [num_rows, vocab_size]
  View<int32_t> history;         // [num_rows, vocab_size]
};

struct Samples {
  View<int32_t> token_ids;   // [num_seqs]
  View<float> logprobs;      // [num_seqs]
  View<int32_t> ranks;       // [num_seqs]
  View<int32_t> top_ids;     // [num_seqs, max_logprobs]
  View<float> top_logprobs;  // [num_seqs, max_logprobs]
};

void sample(Machine& machine, View<const float> logits, const Sampling& sampling,
            const SamplerState& state, const Samples& samples);

}  // namespace ferrule
