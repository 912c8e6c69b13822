// Runs a program's instructions in order. Compiled once for each instruction set.
#include "executor.h"

#include <chrono>

#include "operators/operator.h"

namespace trainer::TRAINER_ISA {
namespace {

// Null for a call of torch.
std::unique_ptr<Operator> make_operator(const Instruction& instruction) {
#define TRAINER_MAKE(kind) \
  if (instruction.name == #kind) return make_##kind(instruction);
  TRAINER_OPERATORS(TRAINER_MAKE)
#undef TRAINER_MAKE
  expect(instruction.name == "call", "there is no such operator");
  return nullptr;
}

class SerialExecutor final : public Executor {
 public:
  explicit SerialExecutor(const std::vector<Instruction>& instructions) {
    for (const Instruction& instruction : instructions) {
      const auto& op = operators_.emplace_back(make_operator(instruction));
      if (!op) continue;
      work_ += op->work;
      scratch_stride_ = std::max(scratch_stride_, round_up(op->scratch, 1024) + 9 * 16);
      shared_size_ = std::max(shared_size_, round_up(op->shared, 16));
      if (op->magnifies_subnormals) subnormals_ = Subnormals::kept;
    }
  }

  Index run(const Pass& pass, Index begin, Index end) override {
    const int threads = Team::threads_for(work_, pass.threads);
    while (begin < end) {
      if (!operators_[begin]) {
        if (!timed(pass, begin, [&] { return pass.call(begin); })) return begin;
        ++begin;
        continue;
      }
      Index last = begin, failed = -1;
      while (last < end && operators_[last]) ++last;
      float* memory = working_memory(threads);
      Team::assemble(threads, subnormals_, [&](Team& team) { failed = run_operators(team, memory, pass, begin, last); });
      if (failed >= 0) return failed;
      begin = last;
    }
    return -1;
  }

 private:
  // All the programs that one thread runs share it.
  float* working_memory(int threads) const {
    static thread_local Buffer<float> memory;
    return memory.reserve(shared_size_ + threads * scratch_stride_);
  }

  Index run_operators(Team& team, float* memory, const Pass& pass, Index begin, Index end) const {
    std::atomic<bool> has_failed{false};
    const Context context{team, pass.buffers, pass.seed, memory, memory + shared_size_, scratch_stride_, has_failed};
    for (Index at = begin; at < end; ++at)
      if (!timed(pass, at, [&] { return operators_[at]->run(context), !has_failed.load(std::memory_order_relaxed); })) return at;
    return -1;
  }

  template <class F>
  static bool timed(const Pass& pass, Index at, F run) {
    if (!pass.seconds) return run();
    const auto began = std::chrono::steady_clock::now();
    const bool result = run();
    pass.seconds[at] += std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
    return result;
  }

  std::vector<std::unique_ptr<Operator>> operators_;
  Index work_ = 0, scratch_stride_ = 0, shared_size_ = 0;
  Subnormals subnormals_ = Subnormals::flushed;
};

}  // namespace

std::unique_ptr<Executor> make_executor(const std::vector<Instruction>& instructions) {
  return std::make_unique<SerialExecutor>(instructions);
}

}  // namespace trainer::TRAINER_ISA
