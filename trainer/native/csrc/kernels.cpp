// Compiled once for each instruction set, with TRAINER_ISA and TRAINER_BYTES set.
#include <chrono>

#include "weight_update.h"

namespace trainer::TRAINER_ISA {
namespace {

// Independent multiply-adds in registers: the rate that no kernel of this width can pass.
double peak_flops(int threads) {
  constexpr Index kSums = 12, kRounds = 200'000, kTasksEach = 32;
  std::vector<float> results(threads * kTasksEach);
  const auto began = std::chrono::steady_clock::now();
  Team::assemble(std::min(threads, Team::kMostThreads), Subnormals::flushed, [&](Team& team) {
    team.share(results.size(), Team::kWorthSharing, [&](Index task, int) {
      const Vec<float> keep = splat(0.5f + results[task]), add = splat(float(task));
      Vec<float> sums[kSums];
      for (Index i = 0; i < kSums; ++i) sums[i] = splat(float(i));
      for (Index round = 0; round < kRounds; ++round)
#pragma GCC unroll 16
        for (Index i = 0; i < kSums; ++i) sums[i] = multiply_add(sums[i], keep, add);
#pragma GCC unroll 16
      for (Index i = 1; i < kSums; ++i) sums[0] += sums[i];
      results[task] = total(sums[0]);
    });
  });
  const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - began;
  return 2.0 * kLanes<float> * kSums * kRounds * results.size() / spent.count();
}

void update(const Optimizer& optimizer, const double* rates, int threads) {
  WeightUpdate step(optimizer);
  Team::assemble(Team::threads_for(step.work(), threads), Subnormals::flushed, [&](Team& team) {
    step.apply(team, rates, Subnormals::flushed, optimizer.clip_norm > 0 ? std::sqrt(step.squared_norm(team)) : 0);
  });
}

}  // namespace

std::unique_ptr<Executor> make_executor(const std::vector<Instruction>&, bool keeps_subnormals);

const Kernels& kernels() {
  static const Kernels all{make_executor, update, squared_norm, peak_flops};
  return all;
}

}  // namespace trainer::TRAINER_ISA
