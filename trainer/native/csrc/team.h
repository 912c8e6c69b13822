// Shares tasks among threads inside one long parallel region.
//
// One thread runs the sequential code and posts jobs; the others help. Within a call, a job waits only
// for tasks that were begun, and a waiting thread soon yields. So a thread that another process has pushed off its
// core holds up little. All threads meet once, at OpenMP's barrier, when the call ends.
#pragma once

#include <atomic>
#include <thread>

#include "simd.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace trainer::TRAINER_ISA {

class Team {
 public:
  static constexpr int kMostThreads = 64;
  static constexpr Index kWorthSharing = 200'000;  // in multiply-adds: a few microseconds
  static constexpr Index kWorthAThread = 1'000'000;

  // How many of `offered` threads a step of this many multiply-adds can keep busy.
  static int threads_for(Index work, int offered) {
    return int(std::clamp<Index>(work / kWorthAThread, 1, std::clamp(offered, 1, kMostThreads)));
  }

  // Runs `lead(team)`, which must not throw, with every thread treating subnormal numbers alike.
  template <class F>
  static void assemble(int threads, Subnormals subnormals, F lead) {
#ifdef _OPENMP
    if (threads > 1) {
      Team team(threads);
#pragma omp parallel num_threads(threads)
      {
        const SubnormalMode mode(subnormals);
        if (const int me = omp_get_thread_num()) {
          wait([&] { team.take_tasks(me); return team.dismissed_.load(std::memory_order_acquire); });
        } else {
          lead(team);
          team.dismissed_.store(true, std::memory_order_release);
        }
      }
      return;
    }
#endif
    Team team(1);
    const SubnormalMode mode(subnormals);
    lead(team);
  }

  int size() const { return size_; }

  // Calls `run(task, thread)` for each task. Results must not depend on which thread runs which.
  template <class F>
  void share(Index tasks, Index work, F run) {
    if (size_ == 1 || tasks < 2 || work < kWorthSharing) {
      for (Index task = 0; task < tasks; ++task) run(task, 0);
      return;
    }
    job_ = &run;
    call_ = [](void* job, Index task, int thread) { (*static_cast<F*>(job))(task, thread); };
    unfinished_.store(tasks, std::memory_order_relaxed);
    for (int i = 0; i < size_; ++i) {
      const std::uint64_t begin = tasks * i / size_, end = tasks * (i + 1) / size_;
      queues_[i].range.store(end << 32 | begin, std::memory_order_release);
    }
    take_tasks(0);
    wait([&] { return unfinished_.load(std::memory_order_acquire) == 0; });
  }

 private:
  explicit Team(int size) : size_(size) {
    for (int i = 0; i < size; ++i) queues_[i].range.store(0, std::memory_order_relaxed);
  }

  template <class F>
  static void wait(F done) {
    for (std::uint64_t spins = 0; !done(); ++spins) {
      if (spins % 256 == 255) std::this_thread::yield();
#if defined(__x86_64__)
      _mm_pause();
#endif
    }
  }

  // A thread takes its own tasks from the front, so that the same weights meet the same cache on
  // every step, and then the others' from the back.
  void take_tasks(int me) {
    Index finished = 0;
    for (int i = 0; i < size_; ++i) {
      auto& range = queues_[(me + i) % size_].range;
      for (auto seen = range.load(std::memory_order_relaxed);;) {
        const Index begin = seen & 0xffffffff, end = seen >> 32;
        if (begin >= end) break;
        const auto rest = i == 0 ? seen + 1 : seen - (std::uint64_t{1} << 32);
        if (!range.compare_exchange_weak(seen, rest, std::memory_order_acquire)) continue;
        call_(job_, i == 0 ? begin : end - 1, me);
        ++finished;
        seen = rest;
      }
    }
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
  }

  struct alignas(64) Queue { std::atomic<std::uint64_t> range; };  // end << 32 | begin
  Queue queues_[kMostThreads];
  alignas(64) std::atomic<Index> unfinished_{0};
  alignas(64) std::atomic<bool> dismissed_{false};
  void* job_ = nullptr;
  void (*call_)(void*, Index, int) = nullptr;
  int size_;
};

}  // namespace trainer::TRAINER_ISA
