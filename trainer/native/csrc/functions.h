// Elementary functions on vectors.
#pragma once

#include "simd.h"

namespace trainer::TRAINER_ISA {

// Writes e^x * 2^Shift as power * (1 + rest), with `power` a power of two. Needs x <= 80, or less with a shift.
template <int Shift = 0>
TRAINER_INLINE void split_exponential(Floats x, Floats& power, Floats& rest) {
  using Bits = Vec<std::uint32_t>;
  constexpr int mantissa = 23, bias = 127 + Shift, degree = 7;
  constexpr float rounder = float(1.5) * float(Index{1} << mantissa);
  constexpr double ln2_high = 355.0 / 512, ln2_low = -2.1219444005469058e-4;
  // At the floor the exponent field is 0, so `power` is exactly 0.
  x = at_least(x, splat(float(-bias * 0.6931471805599453)));
  Floats shifted = multiply_add(x, splat(float(1.4426950408889634)), splat(rounder));
  Floats n = shifted - rounder;
  Floats r = multiply_add(n, splat(float(-ln2_low)), multiply_add(n, splat(float(-ln2_high)), x));
  double coefficient = 1;
  for (int k = 2; k <= degree; ++k) coefficient /= k;
  Floats series = splat(float(coefficient));
#pragma GCC unroll 16
  for (int k = degree; k > 1; --k) series = multiply_add(series, r, splat(float(coefficient *= k)));
  rest = series * r;
  power = (Floats)(((Bits)shifted + bias) << mantissa);
}

TRAINER_INLINE Floats exp_nonpositive(Floats x) {
  Floats power, rest;
  split_exponential(x, power, rest);
  return multiply_add(power, rest, power);
}

TRAINER_INLINE Floats sigmoid(Floats x) {
  Floats e = exp_nonpositive(-magnitude(x));
  return (x > 0 ? Floats{} + 1 : e) / (e + 1);
}

TRAINER_INLINE Floats hyperbolic_tangent(Floats x) {
  Floats power, rest;
  split_exponential(-2 * magnitude(x), power, rest);
  Floats less_one = multiply_add(power, rest, power - 1);  // keeps its precision near 0
  Floats t = less_one / (less_one + 2);
  return x > 0 ? -t : t;
}

// The normal distribution function and its density, to 1e-7 (Abramowitz and Stegun 26.2.17).
TRAINER_INLINE Floats normal_cdf(Floats x, Floats& density) {
  density = exp_nonpositive(x * x * float(-0.5)) * float(0.3989422804014327);
  Floats t = 1 / multiply_add(magnitude(x), splat(float(0.2316419)), splat(float(1)));
  Floats series = splat(float(1.330274429));
  for (double c : {-1.821255978, 1.781477937, -0.356563782, 0.319381530})
    series = multiply_add(series, t, splat(float(c)));
  Floats tail = density * series * t;
  return x > 0 ? 1 - tail : tail;
}

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// As `exp_nonpositive`, but it goes on through the subnormal numbers where that one gives zero.
TRAINER_INLINE Floats exp_to_subnormal(Floats x) {
  Floats power, rest;
  split_exponential<24>(x, power, rest);
  return multiply_add(power, rest, power) * 0x1p-24f;
}

TRAINER_INLINE Floats exponential(Floats x) {
  const Floats root = exp_nonpositive(at_most(x * 0.5f, splat(80.f)));
  return root * root;
}

TRAINER_INLINE Floats exp_less_one(Floats x) {
  Floats power, rest;
  split_exponential(x, power, rest);
  return multiply_add(power, rest, power - 1);
}

// log(1 + x), for x from -0.3 to 1: twice the inverse hyperbolic tangent of x / (2 + x).
TRAINER_INLINE Floats log_one_plus(Floats x) {
  const Floats s = x / (2 + x), square = s * s;
  Floats series = splat(2.f / 15);
#pragma GCC unroll 8
  for (int k = 13; k > 0; k -= 2) series = multiply_add(series, square, splat(2.f / k));
  return series * s;
}

TRAINER_INLINE Floats logarithm(Floats x) {
  constexpr std::int32_t kRootOfHalf = 0x3f3504f3;
  // A subnormal number is its bits, read as an integer, times 2^-149.
  const Mask<float> raw = (Mask<float>)magnitude(x), is_subnormal = raw < (1 << 23);
  const Mask<float> bits = is_subnormal ? (Mask<float>)__builtin_convertvector(raw, Floats) : raw;
  const Mask<float> exponent = (bits - kRootOfHalf) >> 23;
  const Floats fraction = (Floats)(bits - exponent * (1 << 23));
  const Floats y = multiply_add(__builtin_convertvector(exponent - (is_subnormal & 149), Floats), splat(0.69314718f), log_one_plus(fraction - 1));
  return x > 0 ? (x < kInfinity ? y : x) : x == 0 ? splat(-kInfinity) : splat(std::numeric_limits<float>::quiet_NaN());
}

// sin(x + quarters * pi / 2)
inline Floats sine(Floats x, int quarters) {
  if (any(!(magnitude(x) < 8192))) {  // beyond which the three parts of pi / 2 are too few
    Floats y = sine(magnitude(x) < 8192 ? x : Floats{}, quarters);
    for (Index i = 0; i < kLanes<float>; ++i)
      if (!(std::abs(x[i]) < 8192)) y[i] = quarters ? std::cos(x[i]) : std::sin(x[i]);
    return y;
  }
  constexpr float rounder = 1.5f * (1 << 23);
  const Floats shifted = multiply_add(x, splat(0.63661977f), splat(rounder)), n = shifted - rounder;
  Floats r = x;
  for (float part : {1.5703125f, 4.837512969970703125e-4f, 7.54978995e-8f}) r = multiply_add(n, splat(-part), r);
  const Floats square = r * r;
  Floats odd = splat(1.f / 362880), even = splat(-1.f / 3628800);
  for (float c : {-1.f / 5040, 1.f / 120, -1.f / 6}) odd = multiply_add(odd, square, splat(c));
  for (float c : {1.f / 40320, -1.f / 720, 1.f / 24, -0.5f, 1.f}) even = multiply_add(even, square, splat(c));
  const Mask<float> quadrant = (Mask<float>)shifted + quarters;
  const Floats y = (quadrant & 1) != 0 ? even : multiply_add(odd * square, r, r);
  return (quadrant & 2) != 0 ? -y : y;
}

}  // namespace trainer::TRAINER_ISA
