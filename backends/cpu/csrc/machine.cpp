#include "machine.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <set>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "isa.h"

namespace ferrule {
namespace {

constexpr Index kHugePageBytes = 2 << 20;
constexpr Index kArenaBytes = 256 << 20;

// The process's machines, so that a forked child can free them of the threads that it lacks. The
// fork does not wait for their calls to end: one may need the GIL, which the forking thread holds.
struct Machines {
  std::mutex mutex;
  std::set<Machine*> live;

  static Machines& all() {
    static Machines* all = new Machines;  // never destroyed, as a machine may outlive statics
    return *all;
  }

  Machines() {
    pthread_atfork([] { all().mutex.lock(); }, [] { all().mutex.unlock(); }, recover_in_child);
  }

  static void recover_in_child() {
    for (Machine* machine : all().live) {
      new (&machine->mutex) std::mutex;
      machine->team.recover_from_fork();
    }
    all().mutex.unlock();
  }
};

}  // namespace

std::shared_ptr<char> map_zeros(Index num_bytes, [[maybe_unused]] bool huge_pages) {
  require(num_bytes >= 0, "cannot map ", num_bytes, " bytes");
  size_t size = size_t(num_bytes) + kHugePageBytes;  // room to start on a huge page
  int flags = MAP_PRIVATE | MAP_ANONYMOUS;
#ifdef MAP_NORESERVE
  flags |= MAP_NORESERVE;
#endif
  void* mapping = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  char* start =
      static_cast<char*>(mapping) + -reinterpret_cast<uintptr_t>(mapping) % kHugePageBytes;
#ifdef MADV_HUGEPAGE  // not for the room to spare, or the last bytes would take a whole huge page
  madvise(start, num_bytes, huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  return {start, [=](char*) { munmap(mapping, size); }};
}

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

char* Workspace::reserve(Index num_bytes) {
  if (num_bytes > capacity_) {
    Index capacity = round_up(2 * num_bytes, kHugePageBytes);
    data_ = map_zeros(capacity, true);
    capacity_ = capacity;
  }
  return data_.get();
}

Machine::Machine(const std::string& isa, Index num_threads, bool quantizes_inputs)
    : kernels(kernels_for(isa)), quantizes_inputs(quantizes_inputs), team(num_threads) {
  std::lock_guard lock(Machines::all().mutex);
  Machines::all().live.insert(this);
}

Machine::~Machine() {
  std::lock_guard lock(Machines::all().mutex);
  Machines::all().live.erase(this);
}

std::shared_ptr<char> Machine::allocate_weights(Index num_bytes) {
  if (used_bytes_ + num_bytes > arena_bytes_) {
    Index size = std::max(kArenaBytes, num_bytes);
    arena_ = map_zeros(size, true);
    arena_bytes_ = size, used_bytes_ = 0;
  }
  std::shared_ptr<char> piece(arena_, arena_.get() + used_bytes_);
  used_bytes_ += round_up(num_bytes, 64);
  return piece;
}

Scratch Machine::scratch(Index bytes_per_thread) {
  Index stride = round_up(bytes_per_thread, 4096);
  return {scratch_.reserve(stride * team.size()), stride};
}

void Machine::close() {
  std::lock_guard lock(mutex);
  team.dismiss();
  activations_ = scratch_ = {};
  arena_.reset();
  arena_bytes_ = used_bytes_ = 0;
  trim_heap();
}

}  // namespace ferrule
