// What one engine's native code shares: kernels, threads and memory.
#pragma once

#include <memory>
#include <mutex>

#include "team.h"

namespace ferrule {

// Zeroed memory that costs nothing until it is touched, and goes back to the system when freed.
// Huge pages suit memory that fills from its start; elsewhere one write would cost 2 MiB.
std::shared_ptr<char> map_zeros(Index num_bytes, bool huge_pages);

// Hands the C allocator's free memory back to the system.
void trim_heap();

// Temporary memory that grows as needed. Growing loses the contents.
class Workspace {
 public:
  char* reserve(Index num_bytes);

 private:
  std::shared_ptr<char> data_;
  Index capacity_ = 0;
};

// A private piece of a workspace for each thread.
struct Scratch {
  char* data;
  Index stride;

  template <class T>
  T* of(Index thread) const {
    return reinterpret_cast<T*>(data + thread * stride);
  }
};

class Machine {
 public:
  Machine(const std::string& isa, Index num_threads, bool quantizes_inputs);
  ~Machine();

  // Matrices lie end to end in the order of their making, so that small ones share huge pages.
  std::shared_ptr<char> allocate_weights(Index num_bytes);
  char* activations(Index num_bytes) { return activations_.reserve(num_bytes); }
  Scratch scratch(Index bytes_per_thread);
  void close();

  const Kernels& kernels;
  const bool quantizes_inputs;  // of matmuls with weights in blocks
  Team team;
  std::mutex mutex;  // held for the whole of any call that uses the machine

  // In a dry run, programs give zeros and only note the most workspace that they would have used.
  bool is_dry = false;
  Index dry_bytes = 0;

 private:
  Workspace activations_, scratch_;
  std::shared_ptr<char> arena_;
  Index arena_bytes_ = 0, used_bytes_ = 0;
};

}  // namespace ferrule
