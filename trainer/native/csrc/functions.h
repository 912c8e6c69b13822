// Elementwise layers and their derivatives, on vectors.
#pragma once

#include "panels.h"

namespace trainer::TRAINER_ISA {

// Writes e^x as power * (1 + rest), with `power` a power of two. Needs x <= 0.
template <class V>
TRAINER_INLINE void split_exponential(V x, V& power, V& rest) {
  using T = Lane<V>;
  using Bits = Vec<std::make_unsigned_t<Int<T>>>;
  constexpr bool single = sizeof(T) == 4;
  constexpr int mantissa = single ? 23 : 52, bias = single ? 127 : 1023, degree = single ? 7 : 13;
  constexpr T rounder = T(1.5) * T(Index{1} << mantissa);
  constexpr double ln2_high = 355.0 / 512, ln2_low = -2.1219444005469058e-4;
  // At the floor the exponent field is 0, so `power` is exactly 0.
  x = at_least(x, splat(T(-bias * 0.6931471805599453)));
  V shifted = multiply_add(x, splat(T(1.4426950408889634)), splat(rounder));
  V n = shifted - rounder;
  V r = multiply_add(n, splat(T(-ln2_low)), multiply_add(n, splat(T(-ln2_high)), x));
  double coefficient = 1;
  for (int k = 2; k <= degree; ++k) coefficient /= k;
  V series = splat(T(coefficient));
#pragma GCC unroll 16
  for (int k = degree; k > 1; --k) series = multiply_add(series, r, splat(T(coefficient *= k)));
  rest = series * r;
  power = (V)(((Bits)shifted + bias) << mantissa);
}

template <class V>
TRAINER_INLINE V exp_nonpositive(V x) {
  V power, rest;
  split_exponential(x, power, rest);
  return multiply_add(power, rest, power);
}

template <class V>
TRAINER_INLINE V sigmoid(V x) {
  V e = exp_nonpositive(-magnitude(x));
  return (x > 0 ? V{} + 1 : e) / (e + 1);
}

template <class V>
TRAINER_INLINE V hyperbolic_tangent(V x) {
  V power, rest;
  split_exponential(-2 * magnitude(x), power, rest);
  V less_one = multiply_add(power, rest, power - 1);  // keeps its precision near 0
  V t = less_one / (less_one + 2);
  return x > 0 ? -t : t;
}

// The normal distribution function and its density, to 1e-7 (Abramowitz and Stegun 26.2.17).
template <class V>
TRAINER_INLINE V normal_cdf(V x, V& density) {
  using T = Lane<V>;
  density = exp_nonpositive(x * x * T(-0.5)) * T(0.3989422804014327);
  V t = 1 / multiply_add(magnitude(x), splat(T(0.2316419)), splat(T(1)));
  V series = splat(T(1.330274429));
  for (double c : {-1.821255978, 1.781477937, -0.356563782, 0.319381530})
    series = multiply_add(series, t, splat(T(c)));
  V tail = density * series * t;
  return x > 0 ? 1 - tail : tail;
}

template <class U>
TRAINER_INLINE U scramble(U x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

// Dropout's mask is a hash of (key, feature, sample), so nothing is stored or shared.
struct MaskKey {
  std::uint32_t features = 0, samples = 0;
  MaskKey() = default;
  MaskKey(std::uint64_t seed, Index step, Index layer) {
    std::uint64_t x = seed;
    for (std::uint64_t part : {std::uint64_t(step), std::uint64_t(layer), std::uint64_t(0)}) {
      x = (x ^ (x >> 31)) * 0x9e3779b97f4a7c15ull + part;
      x = (x ^ (x >> 29)) * 0xbf58476d1ce4e5b9ull;
    }
    features = std::uint32_t(x >> 32);
    samples = std::uint32_t(x ^ (x >> 29));
  }
};

inline void drop(double p, MaskKey key, Panels<float> from, Panels<float> to, Block block) {
  using Bits = Vec<std::uint32_t>;
  const auto threshold = std::int32_t(std::lround(p * (1 << 24)));
  const Vec<float> kept = splat(p < 1 ? float(1 / (1 - p)) : 0.f);
  Bits lanes;
  for (Index i = 0; i < kLanes<float>; ++i) lanes[i] = i;
  for (Index column = block.left; column < block.right; column += kLanes<float>) {
    const Bits samples = scramble(lanes + std::uint32_t(column + key.samples));
    for (Index row = block.top; row < block.bottom; ++row) {
      Bits bits = scramble(samples + scramble(std::uint32_t(row + key.features)));
      Vec<float> scale = (Vec<std::int32_t>)(bits >> 8) < threshold ? Vec<float>{} : kept;
      store(to.at(row, column), load(from.at(row, column)) * scale);
    }
  }
}

template <class T>
void activate(Elementwise layer, Panels<T> from, Panels<T> to, Block block) {
  using V = Vec<T>;
  const T slope = T(layer.setting);
  auto map = [&](auto f) {
    from.each(block, [&](Index at) { store(to.data + at, f(load(from.data + at))); });
  };
  switch (layer.function) {
    case Function::relu: return map([](V x) { return at_least(x, V{}); });
    case Function::leaky_relu: return map([=](V x) { return x > 0 ? x : x * slope; });
    case Function::sigmoid: return map([](V x) { return sigmoid(x); });
    case Function::tanh: return map([](V x) { return hyperbolic_tangent(x); });
    case Function::gelu: return map([](V x) { V density; return x * normal_cdf(x, density); });
    default: return map([](V x) { return x; });
  }
}

// Turns the gradient at an activation's output into the gradient at its input, in place.
template <class T>
void pull_back(Elementwise layer, Panels<T> input, Panels<T> output, Panels<T> gradient,
               Block block) {
  using V = Vec<T>;
  const T slope = T(layer.setting);
  auto map = [&](Panels<T> seen, auto f) {
    gradient.each(block, [&](Index at) {
      store(gradient.data + at, f(load(seen.data + at), load(gradient.data + at)));
    });
  };
  switch (layer.function) {
    case Function::relu: return map(output, [](V y, V g) { return y <= 0 ? V{} : g; });
    case Function::leaky_relu: return map(input, [=](V x, V g) { return x > 0 ? g : g * slope; });
    case Function::sigmoid: return map(output, [](V y, V g) { return g * (1 - y) * y; });
    case Function::tanh: return map(output, [](V y, V g) { return g * (1 - y * y); });
    case Function::gelu:
      return map(input, [](V x, V g) {
        V density, cdf = normal_cdf(x, density);
        return g * multiply_add(x, density, cdf);
      });
    default: return;
  }
}

}  // namespace trainer::TRAINER_ISA
