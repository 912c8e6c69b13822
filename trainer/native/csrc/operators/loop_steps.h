// What each arithmetic step of a fused loop does to a block of elements.
#pragma once

#include <cstdlib>

#include "../functions.h"
#include "opcodes.h"

namespace trainer::TRAINER_ISA {

// A register as a step reads it. One that is the same for every element holds a single vector, and has a stride of 0.
struct Operand {
  const char* data;
  Index stride;  // in bytes, from one vector to the next
};

// It writes whole vectors, so up to one beyond `count` elements.
using StepFunction = void (*)(char* out, Operand a, Operand b, Operand c, Index count);

using Bits = Vec<std::uint32_t>;

TRAINER_INLINE Floats truth(Mask<float> mask) { return (Floats)(mask & (Mask<float>)splat(1.f)); }

TRAINER_INLINE Floats nearest_whole(Floats x) {
  const Floats rounded = (magnitude(x) + 0x1p23f) - 0x1p23f;
  return magnitude(x) < 0x1p23f ? (Floats)((Bits)rounded | ((Bits)x & 0x80000000u)) : x;
}

TRAINER_INLINE Floats round_down(Floats x) {
  const Floats nearest = nearest_whole(x);
  return nearest - truth(nearest > x);
}

TRAINER_INLINE Floats nearest_bfloat16(Floats x) {
  const Bits bits = (Bits)x;
  return x == x ? (Floats)((bits + 0x7fffu + ((bits >> 16) & 1u)) & 0xffff0000u) : splat(std::numeric_limits<float>::quiet_NaN());
}

TRAINER_INLINE Floats error_function(Floats x) {
  Floats density, series = splat(1.f / 216);
  const Floats far = 2 * normal_cdf(x * 1.41421356f, density) - 1;
  for (float c : {-1.f / 42, 1.f / 10, -1.f / 3, 1.f}) series = multiply_add(series, x * x, splat(c));
  return magnitude(x) < 0.35f ? series * x * 1.12837917f : far;
}

// With the sign of the divisor, as in Python. Doubles make it exact unless the quotient is huge.
inline float python_remainder(float a, float b) {
  const double quotient = double(a) / b;
  float rest = std::abs(quotient) < 0x1p24 && std::isfinite(b) ? float(a - std::int32_t(quotient) * double(b)) : std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// As Python's divmod.
inline std::lldiv_t floor_divide(Index a, Index b) {
  std::lldiv_t result{};
  if (b <= 0) return result;
  result.quot = a / b - (a % b < 0);
  result.rem = a % b + (a % b < 0 ? b : 0);
  return result;
}

template <Opcode op>
TRAINER_INLINE Floats of_floats(Floats a, Floats b, Floats c) {
  if constexpr (op == Opcode::negate) return -a;
  else if constexpr (op == Opcode::abs) return magnitude(a);
  else if constexpr (op == Opcode::sqrt) return square_root(a);
  else if constexpr (op == Opcode::exp) return exponential(a);
  else if constexpr (op == Opcode::expm1) return a > 80 ? exponential(a) : exp_less_one(at_most(a, splat(80.f)));
  else if constexpr (op == Opcode::log) return logarithm(a);
  else if constexpr (op == Opcode::log1p) return (a > -0.3f) & (a < 1) ? log_one_plus(a) : logarithm(a + 1);
  else if constexpr (op == Opcode::tanh) return hyperbolic_tangent(a);
  else if constexpr (op == Opcode::sigmoid) return sigmoid(a);
  else if constexpr (op == Opcode::normal_cdf) return normal_cdf(a, b);
  else if constexpr (op == Opcode::erf) return error_function(a);
  else if constexpr (op == Opcode::sin) return sine(a, 0);
  else if constexpr (op == Opcode::cos) return sine(a, 1);
  else if constexpr (op == Opcode::floor) return round_down(a);
  else if constexpr (op == Opcode::round) return nearest_whole(a);
  else if constexpr (op == Opcode::round_to_bfloat16) return nearest_bfloat16(a);
  else if constexpr (op == Opcode::add) return a + b;
  else if constexpr (op == Opcode::subtract) return a - b;
  else if constexpr (op == Opcode::multiply) return a * b;
  else if constexpr (op == Opcode::divide) return a / b;
  else if constexpr (op == Opcode::maximum) return b != b ? b : at_least(a, b);
  else if constexpr (op == Opcode::minimum) return b != b ? b : at_most(a, b);
  else if constexpr (op == Opcode::less) return truth(a < b);
  else if constexpr (op == Opcode::less_equal) return truth(a <= b);
  else if constexpr (op == Opcode::equal) return truth(a == b);
  else if constexpr (op == Opcode::not_equal) return truth(a != b);
  else if constexpr (op == Opcode::gate) return b <= 0 ? Floats{} : a;
  else if constexpr (op == Opcode::where) return a != 0 ? b : c;
  else if constexpr (op == Opcode::multiply_then_add) return a * b + c;  // It rounds twice, as the two steps would.
  else {
    static_assert(op == Opcode::remainder);
    for (Index i = 0; i < kLanes<float>; ++i) a[i] = python_remainder(a[i], b[i]);
    return a;
  }
}

template <Opcode op>
void float_step(char* out, Operand a, Operand b, Operand c, Index count) {
  auto next = [](Operand& operand) __attribute__((always_inline)) {
    const Floats value = load(reinterpret_cast<const float*>(operand.data));
    operand.data += operand.stride;
    return value;
  };
  float* to = reinterpret_cast<float*>(out);
#pragma GCC unroll 2
  for (Index i = 0; i < count; i += kLanes<float>) store(to + i, of_floats<op>(next(a), next(b), next(c)));
}

// Integers are few beside a network's floats, so they are taken one at a time. Their arithmetic wraps around.
template <Opcode op>
void integer_step(char* out, Operand a, Operand b, Operand c, Index count) {
  using Unsigned = std::uint64_t;
  auto integer = [](Operand operand, Index i) { return reinterpret_cast<const Index*>(operand.data)[operand.stride ? i : 0]; };
  auto number = [](Operand operand, Index i) { return reinterpret_cast<const float*>(operand.data)[operand.stride ? i : 0]; };
  Index* integers = reinterpret_cast<Index*>(out);
  float* floats = reinterpret_cast<float*>(out);
  for (Index i = 0; i < count; ++i) {
    if constexpr (op == Opcode::to_int) integers[i] = std::abs(number(a, i)) < 0x1p63f ? Index(number(a, i)) : INT64_MIN;
    else if constexpr (op == Opcode::to_float) floats[i] = float(integer(a, i));
    else if constexpr (op == Opcode::int_add) integers[i] = Unsigned(integer(a, i)) + Unsigned(integer(b, i));
    else if constexpr (op == Opcode::int_subtract) integers[i] = Unsigned(integer(a, i)) - Unsigned(integer(b, i));
    else if constexpr (op == Opcode::int_multiply) integers[i] = Unsigned(integer(a, i)) * Unsigned(integer(b, i));
    else if constexpr (op == Opcode::int_floor_divide) integers[i] = floor_divide(integer(a, i), integer(b, i)).quot;
    else if constexpr (op == Opcode::int_remainder) integers[i] = floor_divide(integer(a, i), integer(b, i)).rem;
    else if constexpr (op == Opcode::int_maximum) integers[i] = std::max(integer(a, i), integer(b, i));
    else if constexpr (op == Opcode::int_minimum) integers[i] = std::min(integer(a, i), integer(b, i));
    else if constexpr (op == Opcode::int_less) floats[i] = integer(a, i) < integer(b, i);
    else if constexpr (op == Opcode::int_less_equal) floats[i] = integer(a, i) <= integer(b, i);
    else if constexpr (op == Opcode::int_equal) floats[i] = integer(a, i) == integer(b, i);
    else if constexpr (op == Opcode::int_not_equal) floats[i] = integer(a, i) != integer(b, i);
    else integers[i] = number(a, i) != 0 ? integer(b, i) : integer(c, i);
  }
}

template <Opcode op>
constexpr StepFunction step_function() {
  if constexpr (op < Opcode::negate) return nullptr;
  else if constexpr (op == Opcode::to_int || op >= Opcode::to_float) return integer_step<op>;
  else return float_step<op>;
}

// Null for a step that is not element-wise arithmetic.
inline StepFunction step_function(Opcode op) {
#define TRAINER_CASE(name) \
  if (op == Opcode::name) return step_function<Opcode::name>();
  TRAINER_OPCODES(TRAINER_CASE)
#undef TRAINER_CASE
  return nullptr;
}

// Reduces each of `rows` rows of `length` floats. `empty` is what `combine` leaves unchanged.
template <class F>
TRAINER_INLINE void reduce_rows(const float* from, Index rows, Index length, float* to, float empty, F combine) {
  constexpr Index lanes = kLanes<float>, kStretch = 64 * lanes;
  if (length < lanes) {
    for (Index row = 0; row < rows; ++row, from += length) {
      to[row] = from[0];
      for (Index i = 1; i < length; ++i) to[row] = combine(to[row], from[i]);
    }
    return;
  }
  const Index whole = length / lanes * lanes;
  const Mask<float> is_rest = lane_numbers<float>() >= Int<float>(lanes - (length - whole));
  for (Index top = 0; top < rows; top += lanes) {
    Floats square[lanes];
    for (Index row = 0; row < lanes; ++row) {
      square[row] = splat(empty);
      if (top + row >= rows) continue;
      const float* values = from + (top + row) * length;
      Floats result = is_rest ? load(values + length - lanes) : splat(empty);
      // One chain over a whole vocabulary would lose its small terms.
      for (Index at = 0; at < whole;) {
        Floats even = splat(empty), odd = even;
        const Index end = std::min(whole, at + kStretch);
        for (; at + 2 * lanes <= end; at += 2 * lanes) {
          even = combine(even, load(values + at));
          odd = combine(odd, load(values + at + lanes));
        }
        if (at < end) even = combine(even, load(values + at)), at = end;
        result = combine(result, combine(even, odd));
      }
      square[row] = result;
    }
    transpose<float>(square);
#pragma GCC unroll 4
    for (Index half = lanes / 2; half > 0; half /= 2)
#pragma GCC unroll 8
      for (Index i = 0; i < half; ++i) square[i] = combine(square[i], square[i + half]);
    store(to + top, square[0]);
  }
}

// Adds element i of `from` to element (first + i) modulo `width` of `sums`.
inline void add_to_columns(const float* __restrict from, Index first, Index count, float* __restrict sums, Index width) {
  Index column = first ? first % width : 0;
  for (const float* end = from + count; from < end; column = 0) {
    if (column == 0 && end - from >= 4 * width) {
      for (Index j = 0; j < width; ++j) sums[j] = sums[j] + from[j] + from[j + width] + from[j + 2 * width] + from[j + 3 * width];
      from += 4 * width;
      continue;
    }
    const Index run = std::min<Index>(width - column, end - from);
    for (Index j = 0; j < run; ++j) sums[column + j] += from[j];
    from += run;
  }
}

// Numbers from [0, 1), as a hash of the seed, the step, the layer, the sample and the element. So no state is kept or shared.
// A resumed run draws what it would have drawn only as long as this hash stays the same.
class RandomStream {
 public:
  RandomStream(const Noise& noise, Index layer) {
    std::uint64_t x = noise.seed;
    for (std::uint64_t part : {std::uint64_t(noise.step), std::uint64_t(layer), std::uint64_t(0)}) {
      x = (x ^ (x >> 31)) * 0x9e3779b97f4a7c15ull + part;
      x = (x ^ (x >> 29)) * 0xbf58476d1ce4e5b9ull;
    }
    element_key_ = std::uint32_t(x >> 32);
    sample_key_ = std::uint32_t((x ^ (x >> 29)) + noise.first_sample);
  }

  // Writes whole vectors, for `count` elements of one sample that are `stride` apart.
  void fill(std::uint32_t sample, std::uint32_t element, std::uint32_t stride, Index count, float* out) const {
    const std::uint32_t of_sample = scramble(sample + sample_key_);
    Bits elements = (Bits)lane_numbers<float>() * stride + (element + element_key_);
    for (Index i = 0; i < count; i += kLanes<float>, elements += std::uint32_t(kLanes<float> * stride))
      store(out + i, __builtin_convertvector((Mask<float>)(scramble(scramble(elements) + of_sample) >> 8), Floats) * 0x1p-24f);
  }

 private:
  template <class U>
  static TRAINER_INLINE U scramble(U x) {
    x = (x ^ (x >> 16)) * 0x85ebca6bu;
    x = (x ^ (x >> 13)) * 0xc2b2ae35u;
    return x ^ (x >> 16);
  }

  std::uint32_t element_key_, sample_key_;
};

}  // namespace trainer::TRAINER_ISA
