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
    if (const Index chunks = chunks_of(frame, team.size()))
      return team.share(chunks, work * vectors * kLanes<T>, [&](Index chunk, int thread) {
        const Range own = Piece{0, 0, chunk, chunks}.of(vectors, vectors >= chunks * kTileVectors ? kTileVectors : 1);
        for (const auto& kernel : kernels) kernel->run(frame, {own.begin, own.end}, memory.of(thread));
      });
    for (const auto& kernel : kernels) {
      const Index own = kernel->work * vectors * kLanes<T>;
      const bool repacks = kernel->weights && kernel->op.positions > 1;  // its weights, for each part
      const Index parts = own < Team::kWorthSharing || team.size() == 1 ? 1 : team.size() * turns(repacks ? own / 32 : own, team.size());
      team.share(parts, own, [&](Index part, int thread) { kernel->run(frame, {0, vectors, part, parts}, memory.of(thread)); });
    }
  }

  std::vector<std::unique_ptr<Kernel<T>>> kernels;
  Index work = 0, weights = 0, scratch = 0;

 private:
  static constexpr Index kLongTask = 2'000'000;  // in multiply-adds

  // It is best for a thread to take a few samples through the whole stage: they stay in its caches, and it waits
  // for nobody. But it then reads all the weights, which must meet enough columns to be worth it. 0 if they would not.
  Index chunks_of(const Frame<T>& frame, Index threads) const {
    const Index vectors = frame.vectors();
    const Index uses = std::max<Index>(1, work / std::max<Index>(weights, 1));
    const bool are_near = weights * Index(sizeof(T)) <= Caches::get().far;
    auto vectors_for = [&](Index columns) { return ceil_div(columns, uses * kLanes<T>); };
    const Index fewest = vectors_for(are_near ? kTileVectors * kLanes<T> : 96), best = vectors_for(are_near ? 128 : 256);
    const Index each = ceil_div(vectors, threads);
    if (threads > 1 && (each < fewest || 8 * each * threads > 9 * vectors)) return 0;
    if (threads > 1 && each < 3 && uses >= 8 && frame.is_sparse(vectors - 1)) return 0;  // the last has less to do
    return threads * std::max<Index>(1, vectors / threads / best);
  }

  // Kernels across samples do not depend on each other, so they are one job. Each thread's queue has the same
  // share of every large one, and every so many of the small ones.
  void side_by_side(Team& team, const Frame<T>& frame, const Scratch<T>& memory) const {
    const Index vectors = frame.vectors(), all = work * vectors * kLanes<T>, threads = all < Team::kWorthSharing ? 1 : team.size();
    auto is_small = [&](const Kernel<T>& kernel) { return threads == 1 || 3 * threads * kernel.work < work; };
    auto turns_of = [&](const Kernel<T>& kernel) { return is_small(kernel) ? 1 : turns(kernel.work * vectors * kLanes<T> / 8, threads); };
    Index each = 0;
    for (const auto& kernel : kernels) each += turns_of(*kernel);
    team.share(each * threads, all, [&](Index task, int thread) {
      const Index queue = task / each;
      Index turn = task % each, k = 0, small = 0;
      for (; turn >= turns_of(*kernels[k]); ++k) turn -= turns_of(*kernels[k]), small += is_small(*kernels[k]);
      const Index own = turns_of(*kernels[k]);
      if (!is_small(*kernels[k])) kernels[k]->run(frame, {0, vectors, queue * own + turn, threads * own}, memory.of(thread));
      else if (small % threads == queue) kernels[k]->run(frame, {0, vectors}, memory.of(thread));
    });
  }

  // Tasks for each thread: several, if they are long, so that one which is held up can be helped.
  static Index turns(Index work, Index threads) { return work >= 4 * kLongTask * threads ? 4 : work >= 2 * kLongTask * threads ? 2 : 1; }
};

}  // namespace trainer::TRAINER_ISA
