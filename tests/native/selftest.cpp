// The portable kernels against plain double-precision loops, without Python: for other processors.
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "api.h"
#include "operators/opcodes.h"

using namespace trainer;
using Floats = std::vector<float>;

static Floats drawn(Index count) {
  static std::mt19937 random(0);
  Floats values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(-0.3f, 0.3f)(random);
  return values;
}

static int failures = 0;
static void compare(const char* what, double found, double wanted) {
  if (!(std::abs(found - wanted) <= 2e-5) && failures++ < 10) std::printf("%s: %g, not %g\n", what, found, wanted);
}

// One Adam step of a tanh layer under the summed squared error, which takes a product, a loop and the update.
static void check(Index rows, Index inputs, Index outputs, int threads) {
  const Floats x = drawn(rows * inputs), w = drawn(outputs * inputs), b = drawn(outputs);
  std::vector<double> slopes(rows * outputs), dw(w.size());
  double loss = 0;
  for (Index r = 0; r < rows; ++r)
    for (Index o = 0; o < outputs; ++o) {
      const double y = std::tanh(std::inner_product(&x[r * inputs], &x[r * inputs] + inputs, &w[o * inputs], double(b[o])));
      loss += y * y / 2;
      slopes[r * outputs + o] = y * (1 - y * y);
      for (Index i = 0; i < inputs; ++i) dw[o * inputs + i] += slopes[r * outputs + o] * x[r * inputs + i];
    }

  enum { kInput, kWeight, kBias, kHidden, kSlope, kGradient, kLoss };
  std::vector<Floats> memory{Floats(x.size()), w, b, Floats(slopes.size()), Floats(slopes.size()), Floats(w.size()), Floats(1)};
  std::vector<char*> buffers;
  for (Floats& each : memory) buffers.push_back(reinterpret_cast<char*>(each.data()));
  auto view = [](Index buffer, std::vector<Index> sizes, std::vector<Index> strides) {
    return View{buffer, DType::float32, 0, sizes, strides};
  };
  std::vector<Index> loop{rows * outputs, 1};
  auto step = [&loop](Opcode op, Index first, Index second = 0, Index level = 0) {
    loop.insert(loop.end(), {Index(op), level, first, second, 0});
    return Index(loop.size() - 2) / 5 - 1;
  };
  const Index y = step(Opcode::tanh, step(Opcode::load, 0)), square = step(Opcode::multiply, y, y);
  const Index half = step(Opcode::number, 0, 0, 2), one = step(Opcode::number, 1, 0, 2);
  step(Opcode::column_sum, step(Opcode::multiply, square, half), 0);
  step(Opcode::store, step(Opcode::multiply, y, step(Opcode::subtract, one, square)), 1);
  const View input = view(kInput, {rows, inputs}, {inputs, 1});
  const std::vector<Instruction> instructions{
      {"matmul", {input, view(kWeight, {inputs, outputs}, {1, inputs}), view(kBias, {rows, outputs}, {0, 1}), {}},
       {view(kHidden, {rows, outputs}, {outputs, 1})}, {0}},
      {"loop", {view(kHidden, {rows * outputs}, {1})}, {view(kLoss, {1}, {1}), view(kSlope, {rows * outputs}, {1})}, loop, {0.5, 1}},
      {"matmul", {view(kSlope, {outputs, rows}, {1, outputs}), input, {}, {}}, {view(kGradient, {outputs, inputs}, {inputs, 1})}, {0}}};

  Floats mean(w.size()), squares(w.size());
  float count = 0, step_loss = 0;
  const double rate = 0.1, eps = 0.1;
  const Parameter weight{memory[kWeight].data(), memory[kGradient].data(), Index(w.size()), {mean.data(), squares.data()}, &count};
  const Optimizer adam{{{OptimizerKind::adam, 0, eps, 0, 0, 0.9, 0.999}}, {weight}};
  const std::vector<Feed> feeds{{reinterpret_cast<const char*>(x.data()), 4 * inputs, 4 * inputs, kInput}};
  std::vector<Index> order(rows);
  std::iota(order.begin(), order.end(), 0);
  const Steps steps{feeds, order.data(), rows, rows, 1, 3, memory[kLoss].data(), &rate, nullptr, &step_loss, 1};
  portable::kernels().executor(instructions, false)->train({buffers.data(), {}, threads}, adam, steps);
  compare("the step's loss", step_loss / loss, 1);
  for (std::size_t i = 0; i < slopes.size(); ++i) compare("slope", memory[kSlope][i], slopes[i]);
  for (std::size_t i = 0; i < w.size(); ++i) compare("weight", memory[kWeight][i], w[i] - rate * dw[i] / (std::abs(dw[i]) + eps));
}

int main() {
  for (Index rows : {1, 7, 67})
    for (Index inputs : {3, 130, 1100})
      for (Index outputs : {2, 45}) check(rows, inputs, outputs, 1 + rows % 3);
  volatile float tiny = 1e-30f;
  compare("denormals are back", tiny * 1e-10f > 0, 1);
  std::puts(failures ? "FAILED" : "the portable kernels are right");
  return failures > 0;
}
