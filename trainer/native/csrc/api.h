// What the bindings see of the kernels. Each instruction set implements `Kernels` once.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

namespace trainer {

using Index = std::int64_t;

enum class Function { none, relu, leaky_relu, sigmoid, tanh, gelu, dropout };
enum class OptimizerKind { sgd, adam, adagrad, adadelta, rmsprop };
enum class LossKind { cross_entropy, binary_cross_entropy, squared_error };

struct Elementwise {
  Function function = Function::none;
  double setting = 0;  // leaky_relu's slope, or dropout's p
};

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
  float* value = nullptr;     // null: a layer without a bias
  float* gradient = nullptr;  // null: frozen
  std::array<float*, kStates> state{};
  float* step = nullptr;
  Index size = 0;
  int group = 0;
};

// A dense layer and the elementwise layers up to the next one. Stage 0 is the input: no weight.
struct Stage {
  Index width = 0;
  Parameter weight, bias;
  std::vector<Elementwise> after;
};

template <class T>
struct Loss {
  LossKind kind = LossKind::cross_entropy;
  const T* weights = nullptr;  // per class; for binary_cross_entropy, of the positives
  double smoothing = 0;
  Index ignore = -100;
};

// Row-major samples, with either `labels` or `targets`.
template <class T>
struct Samples {
  const T* inputs = nullptr;
  const Index* labels = nullptr;
  const T* targets = nullptr;
  const Index* order = nullptr;  // null: rows 0, 1, 2, ...
  Index count = 0;
  Index row(Index i) const { return order ? order[i] : i; }
};

struct StepSettings {
  Loss<float> loss;
  std::vector<Group> groups;
  double clip_norm = 0, clip_value = 0;  // 0: off
  std::uint64_t seed = 0;
};

// Consecutive steps over `samples`, `batch` rows each.
struct StepRange {
  Samples<float> samples;
  Index batch = 0, first_step = 0, steps = 0;
  const double* rates = nullptr;    // [group]
  const double* factors = nullptr;  // [steps], or null for 1
  float* losses = nullptr;          // [steps], written
  double seconds = 0;
};

class Chain {
 public:
  virtual ~Chain() = default;
  // Returns the steps finished. It stops before one whose loss or gradients may not be finite.
  virtual Index train(const StepSettings&, const StepRange&, int threads) = 0;
  // The two halves of a split step.
  virtual float gradients(const StepSettings&, const Samples<float>&, Index step, int threads) = 0;
  virtual void apply(const StepSettings&, const double* rates, int threads) = 0;
  virtual void predict(const float* inputs, Index count, float* outputs, int threads) = 0;
  // The last batch's values after `layer` elementwise layers of a stage, row-major.
  virtual void read(Index stage, Index layer, Index count, float* out) = 0;
};

// y = activation(x weight' + bias), all row-major.
template <class T>
struct DenseCall {
  Index rows, inputs, outputs;
  Function activation;
  const T *x, *weight;
};

template <class T>
struct Ops {
  void (*dense_forward)(const DenseCall<T>&, const T* bias, T* y, int threads);
  void (*dense_backward)(const DenseCall<T>&, const T* y, const T* dy, T* dx, T* dweight, T* dbias,
                         int threads);
  // The mean loss. With `dlogits`, also its gradient times `scale`.
  double (*cross_entropy)(const Samples<T>&, Index classes, T scale, T* dlogits, int threads);
};

struct Span {
  const float* data;
  Index size;
};

struct Kernels {
  Ops<float> f32;
  Ops<double> f64;
  std::unique_ptr<Chain> (*chain)(std::vector<Stage>, Index capacity);
  bool (*all_finite)(const std::vector<Span>&, int threads);
  double (*peak_flops)(int threads);
  int (*dense_threads)(Index rows, Index inputs, Index outputs, int offered);
};

namespace portable { const Kernels& kernels(); }
namespace avx2 { const Kernels& kernels(); }
namespace avx512 { const Kernels& kernels(); }

}  // namespace trainer
