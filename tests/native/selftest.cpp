// The portable kernels against plain double-precision loops, without Python: for other processors.
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "api.h"

using namespace trainer;
using Floats = std::vector<float>;

static Floats drawn(Index count) {
  static std::mt19937 random(0);
  Floats values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(-0.3f, 0.3f)(random);
  return values;
}

static int failures = 0;
static void expect(const char* what, double found, double wanted) {
  if (!(std::abs(found - wanted) <= 2e-5) && failures++ < 10) std::printf("%s: %g, not %g\n", what, found, wanted);
}

// One Adam step of a tanh layer under cross-entropy, with its output and the gradient at its input.
static void check(Index rows, Index inputs, Index outputs, int threads) {
  const Floats x = drawn(rows * inputs), w = drawn(outputs * inputs), b = drawn(outputs);
  std::vector<Index> labels(rows), order(rows);
  std::iota(order.begin(), order.end(), 0);
  std::vector<double> y(rows * outputs), dw(w.size()), dx(x.size());
  double loss = 0;
  for (Index r = 0; r < rows; ++r) {
    double sum = 0, *row = &y[r * outputs];
    for (Index o = 0; o < outputs; ++o)
      sum += std::exp(row[o] = std::tanh(std::inner_product(&x[r * inputs], &x[r * inputs] + inputs, &w[o * inputs], double(b[o]))));
    loss += (std::log(sum) - row[labels[r] = r % outputs]) / rows;
    for (Index o = 0; o < outputs; ++o) {
      const double slope = (std::exp(row[o]) / sum - (o == labels[r])) / rows * (1 - row[o] * row[o]);
      for (Index i = 0; i < inputs; ++i) {
        dw[o * inputs + i] += slope * x[r * inputs + i];
        dx[r * inputs + i] += slope * w[o * inputs + i];
      }
    }
  }

  Floats trained = w, bias = b, dweight(w.size()), mean(w.size()), square(w.size());
  float step = 0, step_loss = 0;
  const double rate = 0.1, eps = 0.01;
  const Rows in{0, inputs}, z{inputs, outputs}, dz{inputs + outputs, outputs}, losses{inputs + 2 * outputs, 1};
  const Rows din{losses.start + 1, inputs};
  Operation gather{Kind::gather, {}, {}, {in}}, product{Kind::product, {}, {in}, {z}, {{0}, {1}}};
  Operation cost{Kind::loss, Function::cross_entropy, {z}, {losses, dz}};
  gather.source = 0, cost.source = 1, cost.outputs = product.outputs = outputs;
  product.inputs = product.output_stride = inputs, product.input_stride = 1;
  Operation gradient = product;
  gradient.kind = Kind::weight_gradient, gradient.reads = {in, dz}, gradient.writes = {}, gradient.tensors = {{2}};
  const Operation squash{Kind::map, Function::tanh, {z}, {z}}, back{Kind::map_back, Function::tanh, {z, dz}, {dz}};
  Operation to_input{Kind::product, {}, {dz}, {din}, {{0}}};
  to_input.outputs = to_input.input_stride = inputs, to_input.inputs = outputs, to_input.output_stride = 1;
  const Plan plan{{}, {{gather, product, squash, cost, back, to_input}}, {gradient}, din.start + inputs};
  const Index size = w.size();
  const std::vector<Tensor> tensors{{trained.data(), size}, {bias.data(), outputs}, {dweight.data(), size, Role::gradient}};
  const Optimizer adam{{{OptimizerKind::adam, 0, eps, 0, 0, 0.9, 0.999}}, {{0, 2, {mean.data(), square.data()}, &step}}};
  const Source sources[] = {{x.data(), Type::floating, inputs}, {labels.data(), Type::int64, 1}};
  const auto program = portable::kernels().program(plan, tensors);
  program->train(adam, {{sources, order.data(), 0, rows}, rows, 1, 1, {}, &rate, nullptr, &step_loss, 1}, threads);
  expect("the step's loss", step_loss, loss);
  Floats out(y.size()), dinput(x.size());
  program->read(z, rows, out.data());
  program->read(din, rows, dinput.data());
  for (std::size_t i = 0; i < y.size(); ++i) expect("output", out[i], y[i]);
  for (std::size_t i = 0; i < x.size(); ++i) expect("input gradient", dinput[i], dx[i]);
  for (std::size_t i = 0; i < w.size(); ++i) expect("weight", trained[i], w[i] - rate * dw[i] / (std::abs(dw[i]) + eps));
}

int main() {
  for (Index rows : {1, 7, 67})
    for (Index inputs : {3, 130, 1100})
      for (Index outputs : {2, 45}) check(rows, inputs, outputs, 1 + rows % 3);
  volatile float tiny = 1e-30f;
  expect("denormals are back", tiny * 1e-10f > 0, 1);
  std::puts(failures ? "FAILED" : "the portable kernels are right");
  return failures > 0;
}
