// Kernels whose every row is made from the same row of their operands, one of which it may overwrite.
#pragma once

#include "functions.h"
#include "transfers.h"

namespace trainer::TRAINER_ISA {

// y = f(x), or f(x, z).
template <class T, class F>
void each_row(const Operation& op, const Frame<T>& frame, Piece piece, F f) {
  const Range rows = piece.of(op.writes[0].count);
  for (Index v = piece.first; v < piece.last; ++v) {
    const Vec<T>*x = frame.at(v, op.reads[0]), *z = frame.at(v, op.reads.back());
    Vec<T>* y = frame.at(v, op.writes[0]);
#pragma GCC unroll 2
    for (Index i = rows.begin; i < rows.end; ++i)
      if constexpr (std::is_invocable_v<F, Vec<T>>) y[i] = f(x[i]);
      else y[i] = f(x[i], z[i]);
  }
}

constexpr bool is_cheap(Function f) {
  return f == Function::relu || f == Function::leaky_relu || f == Function::affine || f == Function::abs;
}

constexpr float kGeluScale = 1.5957691216057308f, kGeluCubic = 0.044715f * kGeluScale;  // twice torch's, for a sigmoid

// tanh(softplus(x)), from e^x.
TRAINER_INLINE Floats mish_gate(Floats e) {
  const Floats n = e * (e + 2);
  return n / (n + 2);
}

template <class T>
struct Map final : Kernel<T> {
  using Kernel<T>::op;
  using V = Vec<T>;
  explicit Map(const Operation& operation) : Kernel<T>(operation) { this->work *= is_cheap(op.function) ? 1 : 4; }

  void run(const Frame<T>& frame, Piece piece, T*) const override {
    auto map = [&](auto f) { each_row(op, frame, piece, f); };
    const V a = splat(float(op.a)), b = splat(float(op.b));
    switch (op.function) {
      case Function::none: return map([](V x) { return x; });
      case Function::relu: return map([](V x) { return at_least(x, V{}); });
      case Function::sigmoid: return map([](V x) { return sigmoid(x); });
      case Function::tanh: return map([](V x) { return hyperbolic_tangent(x); });
      case Function::affine: return map([=](V x) { return multiply_add(x, a, b); });
      case Function::leaky_relu: return map([=](V x) { return x > 0 ? x : x * a; });
      case Function::gelu: return map([](V x) { V density; return x * normal_cdf(x, density); });
      case Function::gelu_tanh:
        return map([](V x) { return x * sigmoid(x * multiply_add(x * x, splat(kGeluCubic), splat(kGeluScale))); });
      case Function::silu: return map([](V x) { return x * sigmoid(x); });
      case Function::elu: return map([=](V x) { return b * (x > 0 ? x : a * exp_less_one(at_most(x, V{}))); });
      case Function::mish: return map([](V x) { return x * mish_gate(exp_nonpositive(at_most(x, splat(20.f)))); });
      case Function::softplus: return map([=](V x) { return x * a > b ? x : softplus(x * a) / a; });
      case Function::sin: return map([](V x) { return sine(x, 0); });
      case Function::cos: return map([](V x) { return sine(x, 1); });
      case Function::exp: return map([](V x) { return exponential(x); });
      case Function::log: return map([](V x) { return logarithm(x); });
      case Function::sqrt: return map([](V x) { return square_root(x); });
      case Function::reciprocal: return map([](V x) { return 1 / x; });
      case Function::abs: return map([](V x) { return magnitude(x); });
      case Function::erf:
        return map([](V x) {
          V density, series = splat(-1.f / 1320), square = x * x;
          for (float c : {1.f / 216, -1.f / 42, 0.1f, -1.f / 3, 1.f}) series = multiply_add(series, square, splat(c));
          return square < 0.2f ? 1.1283792f * x * series : 2 * normal_cdf(x * 1.41421356f, density) - 1;
        });
      case Function::clamp:
      case Function::hardtanh: return map([=](V x) { return at_most(at_least(x, a), b); });
      case Function::whole:
        for (Index v = piece.first; v < piece.last; ++v)
          each_row(op, frame, {v, v + 1, piece.part, piece.parts}, [&](V x) {
            const Mask<float> fits = magnitude(x) < kLargestWhole;
            if (any(!fits & frame.is_live(v))) frame.has_fault = true;
            return __builtin_convertvector(__builtin_convertvector(fits ? x : V{}, Mask<float>), V);
          });
        return;
      default: return;
    }
  }
};

template <class T>
struct MapBack final : Kernel<T> {
  using Kernel<T>::op;
  using V = Vec<T>;
  explicit MapBack(const Operation& operation) : Kernel<T>(operation) { this->work *= is_cheap(op.function) ? 1 : 3; }

  void run(const Frame<T>& frame, Piece piece, T*) const override {
    auto map = [&](auto f) { each_row(op, frame, piece, f); };
    const V a = splat(float(op.a)), b = splat(float(op.b));
    switch (op.function) {
      case Function::relu: return map([](V y, V g) { return y <= 0 ? V{} : g; });
      case Function::sigmoid: return map([](V y, V g) { return g * (1 - y) * y; });
      case Function::tanh: return map([](V y, V g) { return g * (1 - y * y); });
      case Function::leaky_relu: return map([=](V x, V g) { return x > 0 ? g : g * a; });
      case Function::gelu:
        return map([](V x, V g) {
          V density, cdf = normal_cdf(x, density);
          return g * multiply_add(x, density, cdf);
        });
      case Function::gelu_tanh:
        return map([](V x, V g) {
          const V square = x * x, s = sigmoid(x * multiply_add(square, splat(kGeluCubic), splat(kGeluScale)));
          return g * multiply_add(x * s * (1 - s), multiply_add(square, splat(3 * kGeluCubic), splat(kGeluScale)), s);
        });
      case Function::silu: return map([](V x, V g) { const V s = sigmoid(x); return g * s * multiply_add(x, 1 - s, splat(1.f)); });
      case Function::elu: return map([=](V x, V g) { return g * b * (x > 0 ? splat(1.f) : a * exp_nonpositive(at_most(x, V{}))); });
      case Function::mish:
        return map([](V x, V g) {
          const V e = exp_nonpositive(at_most(x, splat(20.f))), t = mish_gate(e);
          return g * multiply_add(x * e / (1 + e), 1 - t * t, t);
        });
      case Function::softplus: return map([=](V x, V g) { return x * a > b ? g : g * sigmoid(x * a); });
      case Function::sin: return map([](V x, V g) { return g * sine(x, 1); });
      case Function::cos: return map([](V x, V g) { return -g * sine(x, 0); });
      case Function::exp: return map([](V y, V g) { return g * y; });
      case Function::log: return map([](V x, V g) { return g / x; });
      case Function::sqrt: return map([](V y, V g) { return g / (2 * y); });
      case Function::reciprocal: return map([](V y, V g) { return -g * (y * y); });
      case Function::abs: return map([](V x, V g) { return g * (x > 0 ? splat(1.f) : x < 0 ? splat(-1.f) : V{}); });
      case Function::erf: return map([](V x, V g) { return g * 1.1283792f * exp_nonpositive(-x * x); });
      case Function::clamp: return map([=](V x, V g) { return (x >= a) & (x <= b) ? g : V{}; });
      case Function::hardtanh: return map([=](V x, V g) { return (x <= a) | (x >= b) ? V{} : g; });
      default: return;
    }
  }
};

struct Combine final : Kernel<float> {
  using Kernel::Kernel;
  void run(const Frame<float>& frame, Piece piece, float*) const override {
    using V = Floats;
    auto map = [&](auto f) { each_row(op, frame, piece, f); };
    switch (op.function) {
      case Function::add: return map([](V x, V z) { return x + z; });
      case Function::subtract: return map([](V x, V z) { return x - z; });
      case Function::multiply: return map([](V x, V z) { return x * z; });
      case Function::divide: return map([](V x, V z) { return x / z; });
      case Function::less: return map([](V x, V z) { return x < z ? splat(1.f) : V{}; });
      case Function::less_equal: return map([](V x, V z) { return x <= z ? splat(1.f) : V{}; });
      case Function::equal: return map([](V x, V z) { return x == z ? splat(1.f) : V{}; });
      default: return;
    }
  }
};

struct Select final : Kernel<float> {
  using Kernel::Kernel;
  void run(const Frame<float>& frame, Piece piece, float*) const override {
    const Range rows = piece.of(op.writes[0].count);
    const Floats a = splat(float(op.a)), b = splat(float(op.b));
    const bool has_x = bool(op.reads[1]), has_z = bool(op.reads[2]);
    for (Index v = piece.first; v < piece.last; ++v) {
      const Floats *condition = frame.at(v, op.reads[0]), *x = frame.at(v, op.reads[1]), *z = frame.at(v, op.reads[2]);
      Floats* y = frame.at(v, op.writes[0]);
      for (Index i = rows.begin; i < rows.end; ++i) {
        const Floats one = has_x ? x[i] : a, other = has_z ? z[i] : b;
        y[i] = condition[i] != 0 ? one : other;
      }
    }
  }
};

// A weight's gradient is a sum of products of such values, so it is finite if they are not huge. They are far
// fewer than the weights, and are known before the first update.
struct Check final : Kernel<float> {
  explicit Check(const Operation& operation) : Kernel(operation) { work /= 2; }
  void run(const Frame<float>& frame, Piece piece, float*) const override {
    const Range rows = piece.of(op.reads[0].count);
    for (Index v = piece.first; v < piece.last; ++v) {
      const Floats* x = frame.at(v, op.reads[0]) + rows.begin;
      if (any(!(sum_of(rows.size(), [&](Index i) { return x[i] * x[i]; }) < 1e30f) & frame.is_live(v))) frame.has_doubt = true;
    }
  }
};

}  // namespace trainer::TRAINER_ISA
