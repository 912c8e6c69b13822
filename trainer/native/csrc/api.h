// What the bindings see of the kernels. Each instruction set implements `Kernels` once.
#pragma once

#include <array>
#include <memory>

#include "instruction.h"
#include "operation.h"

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

struct Parameter {
  Index value = 0, gradient = 0;  // among the program's tensors
  std::array<float*, kStates> state{};
  float* step = nullptr;
  int group = 0;
};

struct Optimizer {
  std::vector<Group> groups;
  std::vector<Parameter> parameters;
  double clip_norm = 0, clip_value = 0;  // 0: off
};

enum class Role {
  plain,
  statistic,         // changed by the forward pass
  gradient,          // its first writer overwrites it
  cleared_gradient,  // all its writers add to it
};

struct Tensor {
  float* data = nullptr;
  Index size = 0;
  Role role = Role::plain;
};

// Stages run in order. One holds operations across samples, which do not depend on each other, or none such.
struct Plan {
  using Stages = std::vector<std::vector<Operation>>;
  Stages forward, backward;
  std::vector<Operation> last;  // weight gradients whose pieces can update their weights at once
  Index rows = 0;
};

enum class Type { floating, int64, int32, uint8 };

// A row for each sample.
struct Source {
  const void* data = nullptr;
  Type type = Type::floating;
  Index width = 0;
  Index gap = 0;  // elements between one row's end and the next one's start, as in some columns of a table
  Index start(Index row) const { return row * (width + gap); }
};

struct Batch {
  const Source* sources = nullptr;
  const Index* order = nullptr;  // null: rows from `first` on
  Index first = 0, count = 0;    // with `order`, a place in it
  Index row(Index i) const { return order ? order[first + i] : first + i; }
};

// What dropout's masks are made from.
struct Noise {
  std::uint64_t seed = 0;
  Index step = 0, first_sample = 0;
};

// Consecutive steps over `samples`, each of `accumulate` batches of `batch` rows.
struct StepRange {
  Batch samples;
  Index batch = 0, accumulate = 1, steps = 0;
  Noise noise;
  const double* rates = nullptr;    // [group]
  const double* factors = nullptr;  // [steps], or null for 1
  float* losses = nullptr;          // [steps], written
  double seconds = 0;
};

// A fault is an index or a label out of range, or a whole number too large for a float. A pass that meets one
// leaves the statistics as they were.
class Program {
 public:
  virtual ~Program() = default;
  // False after a fault. `results` has row-major room for each scatter.
  virtual bool forward(const Batch&, const Noise&, float* const* results, bool keeps_statistics, int threads) = 0;
  virtual void backward(const Batch&, const Noise&, int threads) = 0;
  // Both passes of a program with a loss, whose gradients count `share` times. False after a fault.
  virtual bool gradients(const Batch&, const Noise&, double share, bool adds, float* loss, int threads) = 0;
  virtual void apply(const Optimizer&, const double* rates, int threads) = 0;
  // Returns the steps finished. It stops before one with a fault, or whose loss or gradients may not be finite.
  virtual Index train(const Optimizer&, const StepRange&, int threads) = 0;
  // Of the last batch: its mean loss, and values, row-major.
  virtual float last_loss() const = 0;
  virtual void read(Rows, Index count, float* out) = 0;
};

struct Span {
  const float* data;
  Index size;
};

class Executor;

struct Kernels {
  // The instructions must outlive the executor.
  std::unique_ptr<Executor> (*executor)(const std::vector<Instruction>&);
  // The plan and the tensors must outlive the program. The tensors' addresses may change between calls.
  std::unique_ptr<Program> (*program)(const Plan&, const std::vector<Tensor>&);
  void (*dropout_mask)(const Noise&, Index layer, double p, Index samples, Index rows, float* out);
  bool (*all_finite)(const std::vector<Span>&, int threads);
  double (*peak_flops)(int threads);
  Index lanes;
};

namespace portable { const Kernels& kernels(); }
namespace avx2 { const Kernels& kernels(); }
namespace avx512 { const Kernels& kernels(); }

}  // namespace trainer
