// Runs kernels in order, on a team of threads.
#pragma once

#include "team.h"
#include "tile.h"

namespace trainer::TRAINER_ISA {

// Working memory for each thread.
template <class T>
class Scratch {
 public:
  void reserve(int threads, Index size) {
    stride_ = round_up(size, 1024) + 9 * 16;
    memory_.reserve(threads * stride_);
  }
  T* of(int thread) const { return memory_.data() + thread * stride_; }

 private:
  Buffer<T> memory_;
  Index stride_ = 0;
};

template <class T>
class Stage {
 public:
  void add(std::unique_ptr<Kernel<T>> kernel) {
    work += kernel->work, weights += kernel->weights, scratch = std::max(scratch, kernel->scratch);
    kernels.push_back(std::move(kernel));
  }

  void run(Team& team, const Frame<T>& frame, const Scratch<T>& memory) const {
    if (kernels.empty()) return;
    if (is_across_samples(kernels[0]->op.kind)) return side_by_side(team, frame, memory);
    const Index vectors = frame.vectors();
    if (const Index chunks = chunks_of(vectors, team.size()))
      return team.share(chunks, work * vectors * kLanes<T>, [&](Index chunk, int thread) {
        const Range own = Piece{0, 0, chunk, chunks}.of(vectors, vectors >= chunks * kTileVectors ? kTileVectors : 1);
        for (const auto& kernel : kernels) kernel->run(frame, {own.begin, own.end}, memory.of(thread));
      });
    for (const auto& kernel : kernels) {
      const Index own = kernel->work * vectors * kLanes<T>;
      const Index parts = own < Team::kWorthSharing ? 1 : team.size() * std::clamp<Index>(own / (kLongTask * team.size()), 1, 4);
      team.share(parts, own, [&](Index part, int thread) { kernel->run(frame, {0, vectors, part, parts}, memory.of(thread)); });
    }
  }

  std::vector<std::unique_ptr<Kernel<T>>> kernels;
  Index work = 0, weights = 0, scratch = 0;

 private:
  static constexpr Index kLongTask = 2'000'000;  // in multiply-adds

  // It is best for a thread to take a few samples through the whole stage: they stay in its caches, and it waits
  // for nobody. But it then reads all the weights, which must meet enough columns to be worth it. 0 if they would not.
  Index chunks_of(Index vectors, Index threads) const {
    const Index uses = std::max<Index>(1, work / std::max<Index>(weights, 1));
    const bool are_near = weights * Index(sizeof(T)) <= Caches::get().far;
    auto vectors_for = [&](Index columns) { return ceil_div(columns, uses * kLanes<T>); };
    const Index fewest = vectors_for(are_near ? kTileVectors * kLanes<T> : 96), best = vectors_for(are_near ? 128 : 256);
    const Index each = ceil_div(vectors, threads);
    if (threads > 1 && (each < fewest || 8 * each * threads > 9 * vectors)) return 0;
    return threads * std::max<Index>(1, vectors / threads / best);
  }

  // Kernels across samples do not depend on each other, so all their parts are one job.
  void side_by_side(Team& team, const Frame<T>& frame, const Scratch<T>& memory) const {
    const Index vectors = frame.vectors(), threads = team.size(), all = work * vectors * kLanes<T>;
    auto parts_of = [&](const Kernel<T>& kernel) -> Index {
      if (threads == 1 || all < Team::kWorthSharing) return 1;
      Index parts = 1;
      while (parts * work < 2 * threads * kernel.work && (parts < threads || kernel.work * vectors * kLanes<T> > parts * kLongTask)) parts *= 2;
      return parts;
    };
    Index tasks = 0;
    for (const auto& kernel : kernels) tasks += parts_of(*kernel);
    team.share(tasks, all, [&](Index task, int thread) {
      auto kernel = kernels.begin();
      for (; task >= parts_of(**kernel); ++kernel) task -= parts_of(**kernel);
      (*kernel)->run(frame, {0, vectors, task, parts_of(**kernel)}, memory.of(thread));
    });
  }
};

}  // namespace trainer::TRAINER_ISA
