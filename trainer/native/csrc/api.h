// What the bindings see of the kernels. Each instruction set implements `Kernels` once.
#pragma once

#include <array>
#include <functional>
#include <memory>

#include "instruction.h"

namespace trainer {

enum class OptimizerKind { sgd, adam, adagrad, adadelta, rmsprop };

// One parameter group's settings, less its rate, under torch.optim's names.
struct Group {
  OptimizerKind kind = OptimizerKind::sgd;
  double weight_decay = 0, eps = 0, lr_decay = 0, momentum = 0, beta1 = 0, beta2 = 0, rho = 0, alpha = 0;
  bool nesterov = false, amsgrad = false, centered = false, decoupled_weight_decay = false;
};

// The tensors that torch.optim keeps for a parameter.
enum State { exp_avg, exp_avg_sq, max_exp_avg_sq, sum, square_avg, acc_delta, momentum_buffer, grad_avg, kStates };

// Those that a group has. Python makes, binds and checks optimizer state from this list alone.
inline std::vector<State> state_of(const Group& group) {
  std::vector<State> used;
  switch (group.kind) {
    case OptimizerKind::sgd: break;
    case OptimizerKind::adam: used = {exp_avg, exp_avg_sq}; break;
    case OptimizerKind::adagrad: used = {sum}; break;
    case OptimizerKind::adadelta: used = {square_avg, acc_delta}; break;
    case OptimizerKind::rmsprop: used = {square_avg}; break;
  }
  if (group.amsgrad) used.push_back(max_exp_avg_sq);
  if (group.momentum != 0) used.push_back(momentum_buffer);
  if (group.centered) used.push_back(grad_avg);
  return used;
}

// Its tensors are dense, and all laid out alike.
struct Parameter {
  float* value = nullptr;
  float* gradient = nullptr;  // null if it has none in this step
  Index size = 0;
  std::array<float*, kStates> state{};
  float* step = nullptr;
  int group = 0;
};

struct Optimizer {
  std::vector<Group> groups;
  std::vector<Parameter> parameters;
  double clip_norm = 0, clip_value = 0;  // 0: off
};

// What one pass through a program needs besides its instructions.
struct Pass {
  char* const* buffers = nullptr;
  Noise noise;
  int threads = 1;
  // Has torch run the instruction named "call" that has this place. False if the pass must end there.
  std::function<bool(Index)> call;
  // If it is given, each instruction's time is added to it. Two more places are for gathering and for the update.
  double* seconds = nullptr;
};

// An array of the data set, whose rows are gathered into one of the program's buffers.
struct Feed {
  const char* rows = nullptr;
  Index row_bytes = 0, stride_bytes = 0, buffer = 0;
};

// Consecutive steps, each of one batch.
struct Steps {
  const std::vector<Feed>& feeds;
  const Index* order;  // [step][row of the batch]
  Index rows;          // that the feeds have
  Index batch, count;
  Index end;              // the instruction at which a pass ends
  const float* loss;      // where a pass leaves its loss
  const double* rates;    // [group]
  const double* factors;  // [step], or null for 1
  float* losses;          // [step], written
  float* norms;           // [step], written: that of all the gradients, before clipping
  double seconds;         // no step is begun that would end later than this
};

struct StepsMade {
  Index count = 0;
  bool has_failed = false;  // whether the pass after them failed or was not finite; it has changed no weight
};

class Executor {
 public:
  virtual ~Executor() = default;
  // Runs the instructions [begin, end), and returns the place of the one that failed, or -1.
  virtual Index run(const Pass&, Index begin, Index end) = 0;
  virtual StepsMade train(Pass, const Optimizer&, const Steps&) = 0;
};

struct Span {
  const float* data;
  Index size;
};

struct Kernels {
  // The instructions must outlive the executor.
  std::unique_ptr<Executor> (*executor)(const std::vector<Instruction>&, bool keeps_subnormals);
  void (*update)(const Optimizer&, const double* rates, int threads);
  double (*squared_norm)(const std::vector<Span>&, int threads);
  double (*peak_flops)(int threads);
};

namespace portable { const Kernels& kernels(); }
namespace avx2 { const Kernels& kernels(); }
namespace avx512 { const Kernels& kernels(); }

}  // namespace trainer
