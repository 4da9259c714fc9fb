// A fork-join pool for kernels that last tens of microseconds.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>

class Threads {
 public:
  explicit Threads(int count) : count_(count) {
    for (int i = 1; i < count; ++i) std::thread([this] { Help(); }).detach();
  }

  int count() const { return count_; }

  // Runs task(0) to task(tasks - 1). The caller works too and tasks are claimed one at a time,
  // so a helper that is asleep, or whose core another worker has taken, delays nothing.
  void Run(int64_t tasks, const std::function<void(int64_t)>& task) {
    if (tasks == 1) return task(0);
    std::lock_guard<std::mutex> one_kernel(running_);
    task_ = &task;
    tasks_ = tasks;
    unfinished_ = tasks;
    unclaimed_ = tasks;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
    Work();
    while (unfinished_ > 0) std::this_thread::yield();
  }

 private:
  // Long enough to bridge the XLA operations between two kernels, and no longer: workers share
  // cores, so an idle one must sleep.
  static constexpr std::chrono::microseconds kPatience{200};

  void Work() {
    int64_t left = unclaimed_;
    while (left > 0) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      (*task_)(tasks_ - left);
      --unfinished_;
      left = unclaimed_;
    }
  }

  void Help() {
    for (;;) {
      Work();
      const auto deadline = std::chrono::steady_clock::now() + kPatience;
      while (unclaimed_ == 0 && std::chrono::steady_clock::now() < deadline) {
        std::this_thread::yield();
      }
      if (unclaimed_ > 0) continue;
      std::unique_lock<std::mutex> lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, [this] { return unclaimed_ > 0; });
      --sleepers_;
    }
  }

  const int count_;
  const std::function<void(int64_t)>* task_ = nullptr;
  int64_t tasks_ = 0;
  std::atomic<int64_t> unclaimed_{0}, unfinished_{0};
  std::atomic<int> sleepers_{0};
  std::mutex running_, mutex_;
  std::condition_variable wake_;
};
