// The threads of one engine.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "common.h"

namespace ferrule {

// The caller is thread 0. Each thread starts on its own run of consecutive tasks, which keeps its
// reads sequential, and then takes tasks from the far end of the others' runs. A job ends when
// its tasks do, so a thread that is asleep or has lost its core holds nobody up.
class Team {
 public:
  explicit Team(Index size);
  ~Team() { dismiss(); }

  Index size() const { return Index(members_.size()); }

  // Calls `body(task, thread)` for each task. It must not throw.
  template <class Body>
  void run(Index num_tasks, Body body) {
    if (num_tasks == 1) return body(0, 0);
    Call call = [](void* b, Index task, Index thread) { (*static_cast<Body*>(b))(task, thread); };
    run_job(num_tasks, call, &body);
  }

  // Sends the threads to sleep now, not after their spin: other threads want the cores.
  void rest() { is_resting_ = true; }

  // Ends the threads. The caller does any later job alone.
  void dismiss();

  // For a forked child, which has none of the threads. Its next job starts new ones.
  void recover_from_fork();

 private:
  using Call = void (*)(void* body, Index task, Index thread);

  struct alignas(128) Member {
    std::atomic<uint64_t> tasks{0};  // the first in the low half, and the end in the high half
    std::atomic<bool> is_in_job{false};
  };

  void start();
  void run_job(Index num_tasks, Call call, void* body);
  void work(Index thread);
  void serve(Index thread);
  void await_change(uint64_t phase);

  std::vector<Member> members_;
  std::vector<std::thread> threads_;
  std::mutex mutex_;
  std::condition_variable wake_;

  alignas(128) std::atomic<uint64_t> phase_{0};  // odd while a job is open
  Call call_ = nullptr;
  void* body_ = nullptr;
  Index num_working_ = 0;
  std::atomic<int> num_asleep_{0};
  std::atomic<bool> is_resting_{true}, is_dismissed_{false};
};

}  // namespace ferrule
