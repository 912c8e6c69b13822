// Runs a program's instructions in order: single passes, and whole training steps. Compiled once for each instruction set.
#include <chrono>

#include "operators/operator.h"
#include "weight_update.h"

namespace trainer::TRAINER_ISA {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point began) { return std::chrono::duration<double>(Clock::now() - began).count(); }

// Null for a call of torch.
std::unique_ptr<Operator> make_operator(const Instruction& instruction) {
#define TRAINER_MAKE(kind) \
  if (instruction.name == #kind) return make_##kind(instruction);
  TRAINER_OPERATORS(TRAINER_MAKE)
#undef TRAINER_MAKE
  expect(instruction.name == "call", "there is no such operator");
  return nullptr;
}

// The threads of a call. Torch needs them too, so a program that calls it assembles a team for each stretch between
// its calls. Any other keeps one team throughout.
class Threads {
 public:
  Threads(int count, Subnormals subnormals, Index floats) : count_(count), subnormals_(subnormals), floats_(floats) {}

  // Calls `job(team, working memory)`.
  template <class F>
  void with_team(F job) {
    if (team_) return job(*team_, memory_);
    static thread_local Buffer<float> memory;  // All the programs that one thread runs share it.
    memory_ = memory.reserve(floats_);
    Team::assemble(count_, subnormals_, [&](Team& team) {
      team_ = &team;
      job(team, memory_);
      team_ = nullptr;
    });
  }

 private:
  int count_;
  Subnormals subnormals_;
  Index floats_;
  Team* team_ = nullptr;
  float* memory_ = nullptr;
};

void gather_rows(Team& team, const Feed& feed, const Index* rows, Index count, char* to) {
  const Index parts = std::min<Index>(team.size(), count);
  team.share(parts, 2 * count * feed.row_bytes, [&](Index part, int) {
    const Index end = count * (part + 1) / parts;
    for (Index i = count * part / parts; i < end; ++i) {
      if (i + 4 < end) __builtin_prefetch(feed.rows + rows[i + 4] * feed.stride_bytes);
      std::memcpy(to + i * feed.row_bytes, feed.rows + rows[i] * feed.stride_bytes, feed.row_bytes);
    }
  });
}

class OrderedExecutor final : public Executor {
 public:
  OrderedExecutor(const std::vector<Instruction>& instructions, Subnormals subnormals) : subnormals_(subnormals) {
    for (const Instruction& instruction : instructions) {
      const auto& op = operators_.emplace_back(make_operator(instruction));
      calls_torch_ |= !op;
      if (!op) continue;
      work_ += op->work;
      scratch_stride_ = std::max(scratch_stride_, round_up(op->scratch, 1024) + 9 * 16);
      shared_size_ = std::max(shared_size_, round_up(op->shared, 16));
    }
  }

  Index run(const Pass& pass, Index begin, Index end) override {
    Threads threads = threads_for(work_, pass);
    return run(threads, pass, begin, end);
  }

  StepsMade train(Pass pass, const Optimizer& optimizer, const Steps& steps) override {
    WeightUpdate update(optimizer);
    Threads threads = threads_for(work_ + update.work(), pass);
    std::vector<double> rates(optimizer.groups.size());
    StepsMade made;
    auto make_steps = [&] {
      const auto began = Clock::now();
      while (made.count < steps.count) {
        const Index* rows = steps.order + made.count * steps.batch;
        if (std::any_of(rows, rows + steps.batch, [&](Index row) { return row < 0 || row >= steps.rows; })) return;
        const double factor = steps.factors ? steps.factors[made.count] : 1;
        for (std::size_t group = 0; group < rates.size(); ++group) rates[group] = steps.rates[group] * factor;
        made.has_failed = !step(threads, pass, update, steps, made.count, rates.data());
        if (made.has_failed) return;
        ++pass.noise.step;
        ++made.count;
        const double spent = seconds_since(began);
        if (spent + spent / made.count > steps.seconds) return;
      }
    };
    if (calls_torch_) make_steps();
    else threads.with_team([&](Team&, float*) { make_steps(); });
    return made;
  }

 private:
  Threads threads_for(Index work, const Pass& pass) const {
    const int count = Team::threads_for(work, pass.threads);
    return {count, subnormals_, shared_size_ + count * scratch_stride_};
  }

  // False if the step is out of the ordinary, in which case no weight has changed.
  bool step(Threads& threads, const Pass& pass, WeightUpdate& update, const Steps& steps, Index number, const double* rates) {
    const Index* rows = steps.order + number * steps.batch;
    threads.with_team([&](Team& team, float*) {
      timed(pass, operators_.size(), [&] {
        for (const Feed& feed : steps.feeds) gather_rows(team, feed, rows, steps.batch, pass.buffers[feed.buffer]);
      });
    });
    if (run(threads, pass, 0, steps.end) >= 0) return false;
    steps.losses[number] = *steps.loss;
    bool is_finite = std::isfinite(*steps.loss);
    threads.with_team([&](Team& team, float*) {
      timed(pass, operators_.size() + 1, [&] {
        const double norm = std::sqrt(update.squared_norm(team));
        steps.norms[number] = norm;
        is_finite = is_finite && std::isfinite(norm);
        if (is_finite) update.apply(team, rates, subnormals_, norm);
      });
    });
    return is_finite;
  }

  Index run(Threads& threads, const Pass& pass, Index at, Index end) const {
    std::atomic<bool> has_failed{false};
    while (at < end) {
      if (!operators_[at]) {
        timed(pass, at, [&] { has_failed = !pass.call(at); });
        if (has_failed) return at;
        ++at;
        continue;
      }
      threads.with_team([&](Team& team, float* memory) {
        const Context context{team, pass.buffers, pass.noise, memory, memory + shared_size_, scratch_stride_, has_failed};
        for (; at < end && operators_[at]; ++at) {
          timed(pass, at, [&] { operators_[at]->run(context); });
          if (has_failed.load(std::memory_order_relaxed)) return;
        }
      });
      if (has_failed) return at;
    }
    return -1;
  }

  template <class F>
  static void timed(const Pass& pass, Index at, F run) {
    if (!pass.seconds) return run();
    const auto began = Clock::now();
    run();
    pass.seconds[at] += seconds_since(began);
  }

  std::vector<std::unique_ptr<Operator>> operators_;
  Index work_ = 0, scratch_stride_ = 0, shared_size_ = 0;
  Subnormals subnormals_;
  bool calls_torch_ = false;
};

}  // namespace

std::unique_ptr<Executor> make_executor(const std::vector<Instruction>& instructions, bool keeps_subnormals) {
  return std::make_unique<OrderedExecutor>(instructions, keeps_subnormals ? Subnormals::kept : Subnormals::flushed);
}

}  // namespace trainer::TRAINER_ISA
