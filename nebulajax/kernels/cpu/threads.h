// A fork-join pool for kernels that last tens of microseconds.
//
// Each thread has its own share of a kernel's items, so threads seldom meet on a cache line, and
// each streams through long runs of memory. One that runs out steals from the end of another's
// share. So a thread that is asleep, or slow, or whose core another worker has taken, delays nothing.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

class Threads {
 public:
  using Piece = std::function<void(int64_t first, int64_t end)>;

  explicit Threads(int count) : shares_(count) {
    for (int own = 1; own < count; ++own) std::thread([this, own] { Help(own); }).detach();
  }

  int count() const { return shares_.size(); }

  // Covers the items from 0 to `items` with calls of `piece`. The caller works too.
  void Share(int64_t items, const Piece& piece) {
    if (items <= 0) return;
    if (items == 1 || count() == 1) return piece(0, items);
    std::lock_guard<std::mutex> one_kernel(running_);
    piece_ = &piece;
    unfinished_ = items;
    const int64_t used = std::min<int64_t>(items, count());
    for (int64_t own = 0; own < used; ++own) {
      const Range range{uint32_t(own * items / used), uint32_t((own + 1) * items / used)};
      shares_[own].range.store(range, std::memory_order_release);
    }
    ++kernels_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
    Work(0);
    while (unfinished_ > 0) std::this_thread::yield();
  }

  // Runs task(0) to task(tasks - 1).
  void Run(int64_t tasks, const std::function<void(int64_t)>& task) {
    Share(tasks, [&](int64_t first, int64_t end) {
      for (; first < end; ++first) task(first);
    });
  }

 private:
  // Long enough to bridge the XLA operations between two kernels, and no longer: workers share
  // cores, so an idle one must sleep.
  static constexpr std::chrono::microseconds kPatience{200};

  struct alignas(8) Range { uint32_t first, end; };
  struct alignas(128) OwnShare { std::atomic<Range> range{Range{0, 0}}; };

  // Takes half of what is left of a share, so pieces shrink as they go, and even out the end.
  bool RunPiece(OwnShare& share, bool is_stolen) {
    Range left = share.range.load(std::memory_order_relaxed), taken, rest;
    do {
      if (left.first == left.end) return false;
      const uint32_t size = (left.end - left.first + 1) / 2;
      const uint32_t cut = is_stolen ? left.end - size : left.first + size;
      taken = {left.first, cut};
      rest = {cut, left.end};
      if (is_stolen) std::swap(taken, rest);
    } while (!share.range.compare_exchange_weak(left, rest));
    (*piece_)(taken.first, taken.end);
    unfinished_ -= taken.end - taken.first;
    return true;
  }

  void Work(int own) {
    for (int step = 0; step < count() && unfinished_ > 0; ++step) {
      while (RunPiece(shares_[(own + step) % count()], step > 0)) continue;
    }
  }

  void Help(int own) {
    for (uint64_t seen = 0;;) {
      const auto deadline = std::chrono::steady_clock::now() + kPatience;
      while (kernels_ == seen && std::chrono::steady_clock::now() < deadline) {
        std::this_thread::yield();
      }
      if (kernels_ == seen) {
        std::unique_lock<std::mutex> lock(mutex_);
        ++sleepers_;
        wake_.wait(lock, [&] { return kernels_ != seen; });
        --sleepers_;
      }
      seen = kernels_;
      Work(own);
    }
  }

  std::vector<OwnShare> shares_;
  const Piece* piece_ = nullptr;
  alignas(128) std::atomic<int64_t> unfinished_{0};
  alignas(128) std::atomic<uint64_t> kernels_{0};  // How many have been started.
  std::atomic<int> sleepers_{0};
  std::mutex running_, mutex_;
  std::condition_variable wake_;
};
