#include "team.h"

#include <algorithm>
#include <chrono>
#include <new>

namespace ferrule {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the host takes between two steps, so a busy engine never pays for a wake-up.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr Index kMaxThreads = 4096;
constexpr Index kNumNeighbours = 8;  // whom a thread helps; thread 0 helps everyone
constexpr uint64_t kEnd = uint64_t(1) << 32;

// Spins for some tens of microseconds, then offers the core to whoever else wants it.
template <class Condition>
bool spin_until(Condition holds) {
  for (int i = 0; i < 2048; ++i) {
    if (holds()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

// The first or last of `tasks`, or -1 if none is left.
Index take(std::atomic<uint64_t>& tasks, bool first) {
  for (uint64_t seen = tasks; seen % kEnd < seen / kEnd;) {
    if (tasks.compare_exchange_weak(seen, first ? seen + 1 : seen - kEnd)) {
      return Index(first ? seen % kEnd : seen / kEnd - 1);
    }
  }
  return -1;
}

}  // namespace

Team::Team(Index size) : members_(std::clamp<Index>(size, 1, kMaxThreads)) {
  require(size == this->size(), "a team has from 1 to ", kMaxThreads, " threads, not ", size);
  try {
    start();
  } catch (...) {
    dismiss();
    throw;
  }
}

void Team::start() {
  for (Index thread = 1; thread < size(); ++thread)
    threads_.emplace_back(&Team::serve, this, thread);
}

// To join or destroy what the threads left would wait for ever, so it is built over.
void Team::recover_from_fork() {
  new (&threads_) std::vector<std::thread>;
  new (&mutex_) std::mutex;
  new (&wake_) std::condition_variable;
  num_asleep_ = 0;
  for (Member& member : members_) member.is_in_job = false;
  phase_ += phase_ % 2;  // closes any job that was open
}

void Team::dismiss() {
  {
    std::lock_guard lock(mutex_);
    is_dismissed_ = true;
    phase_ += 2;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

void Team::run_job(Index num_tasks, Call call, void* body) {
  if (threads_.empty() && !is_dismissed_) start();
  call_ = call, body_ = body, num_working_ = std::min(size(), num_tasks);
  for (Index i = 0; i < num_working_; ++i) {
    uint64_t first = num_tasks * i / num_working_, end = num_tasks * (i + 1) / num_working_;
    members_[i].tasks.store(first + end * kEnd, std::memory_order_relaxed);
  }
  is_resting_.store(false, std::memory_order_relaxed);
  ++phase_;
  if (num_asleep_) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  work(0);
  // A thread says that it is in the job before it checks the phase. So it either sees this change
  // and stays out, or is seen below.
  ++phase_;
  for (Member& member : members_) {
    while (!spin_until([&] { return !member.is_in_job; })) continue;
  }
}

void Team::work(Index thread) {
  if (thread >= num_working_) return;
  Index reach = thread ? std::min(num_working_, 1 + kNumNeighbours) : num_working_;
  for (Index i = 0; i < reach; ++i) {
    std::atomic<uint64_t>& tasks = members_[(thread + i) % num_working_].tasks;
    for (Index task; (task = take(tasks, i == 0)) >= 0;) call_(body_, task, thread);
  }
}

void Team::serve(Index thread) {
  for (uint64_t phase = phase_; !is_dismissed_; phase = phase_) {
    if (phase % 2) {
      members_[thread].is_in_job = true;
      if (phase_ == phase) work(thread);
      members_[thread].is_in_job = false;
    }
    await_change(phase);
  }
}

void Team::await_change(uint64_t phase) {
  for (auto deadline = Clock::now() + kSpinTime; Clock::now() < deadline;) {
    if (spin_until([&] { return phase_ != phase || is_resting_; })) break;
  }
  if (phase_ != phase) return;
  std::unique_lock lock(mutex_);
  ++num_asleep_;
  wake_.wait(lock, [&] { return phase_ != phase; });
  --num_asleep_;
}

}  // namespace ferrule
