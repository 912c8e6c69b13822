// Vectors of TRAINER_BYTES bytes, and the few operations that differ between instruction sets.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "api.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if TRAINER_BYTES == 64 && defined(__AVX512F__)
#define TRAINER_X86(name) _mm512_##name
#elif TRAINER_BYTES == 32 && defined(__AVX2__)
#define TRAINER_X86(name) _mm256_##name
#elif TRAINER_BYTES == 16 && defined(__x86_64__)
#define TRAINER_X86(name) _mm_##name
#endif

#define TRAINER_INLINE inline __attribute__((always_inline))

namespace trainer::TRAINER_ISA {

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(TRAINER_BYTES)));
};
template <class T> using Vec = typename VectorOf<T>::type;
template <class T> using Int = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
template <class T> constexpr Index kLanes = TRAINER_BYTES / sizeof(T);
template <class T> using Mask = Vec<Int<T>>;
template <class V> using Lane = std::decay_t<decltype(V{}[0])>;
using Floats = Vec<float>;
constexpr Index kWidth = kLanes<float>;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Subtracting zero, unlike adding it, is exact for -0, so the compiler emits a bare broadcast.
template <class T> TRAINER_INLINE Vec<T> splat(T x) { return x - Vec<T>{}; }

// With AVX-512, part of a vector takes one masked instruction, where other processors need a call of memcpy.
#if defined(TRAINER_X86) && TRAINER_BYTES == 64
#define TRAINER_HAS_MASKS
template <class T> TRAINER_INLINE __mmask16 first_lanes(Index count) { return (1u << count * sizeof(T) / 4) - 1; }
#endif

template <class T>
TRAINER_INLINE Vec<T> load(const T* from, Index count = kLanes<T>) {
#ifdef TRAINER_HAS_MASKS
  if (sizeof(T) >= 4 && !__builtin_constant_p(count)) return (Vec<T>)_mm512_maskz_loadu_ps(first_lanes<T>(count), from);
#endif
  Vec<T> v{};
  std::memcpy(&v, from, count * sizeof(T));
  return v;
}

template <class T>
TRAINER_INLINE void store(T* to, Vec<T> v, Index count = kLanes<T>) {
#ifdef TRAINER_HAS_MASKS
  if (sizeof(T) >= 4 && !__builtin_constant_p(count)) return _mm512_mask_storeu_ps(to, first_lanes<T>(count), (__m512)v);
#endif
  std::memcpy(to, &v, count * sizeof(T));
}

// As `load` and `store`, for a `count` that is usually a whole vector's or more.
template <class T>
TRAINER_INLINE Vec<T> load_up_to(const T* from, Index count) { return count >= kLanes<T> ? load(from) : load(from, count); }
template <class T>
TRAINER_INLINE void store_up_to(T* to, Vec<T> v, Index count) { count >= kLanes<T> ? store(to, v) : store(to, v, count); }

template <class T>
TRAINER_INLINE Mask<T> lane_numbers() {
  Mask<T> numbers;
  for (Index i = 0; i < kLanes<T>; ++i) numbers[i] = i;
  return numbers;
}

template <class M>
TRAINER_INLINE bool any(M mask) {
#ifdef TRAINER_HAS_MASKS
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#else
  Lane<M> found = 0;
  for (Index i = 0; i < kLanes<Lane<M>>; ++i) found |= mask[i];
  return found;
#endif
}

// Fused where the processor can. Spelt out, because a compiler left to choose may fuse one tile
// shape and not another, and results would then depend on how rows are shared among threads.
template <class V>
TRAINER_INLINE V multiply_add(V a, V b, V c) {
#if defined(TRAINER_X86) && TRAINER_BYTES > 16
  if constexpr (sizeof(Lane<V>) == 4) return TRAINER_X86(fmadd_ps)(a, b, c);
  else return TRAINER_X86(fmadd_pd)(a, b, c);
#elif defined(__aarch64__)
  if constexpr (sizeof(Lane<V>) == 4) return vfmaq_f32(c, a, b);
  else return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

TRAINER_INLINE Vec<float> square_root(Vec<float> x) {
#if defined(TRAINER_X86)
  return TRAINER_X86(sqrt_ps)(x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  for (Index i = 0; i < kLanes<float>; ++i) x[i] = std::sqrt(x[i]);
  return x;
#endif
}

// These pass a NaN in `x` through.
template <class V> TRAINER_INLINE V at_least(V x, V low) { return x < low ? low : x; }
template <class V> TRAINER_INLINE V at_most(V x, V high) { return x > high ? high : x; }
template <class V>
TRAINER_INLINE V magnitude(V x) { return (V)((Mask<Lane<V>>)x & std::numeric_limits<Int<Lane<V>>>::max()); }

template <class V>
TRAINER_INLINE Lane<V> total(V v) {
  Lane<V> sum = 0;
  for (Index i = 0; i < kLanes<Lane<V>>; ++i) sum += v[i];
  return sum;
}

// Swaps the odd runs of S lanes in `a` with the even runs in `b`.
template <int S, class V, int... I>
TRAINER_INLINE void swap_runs(V& a, V& b, std::integer_sequence<int, I...>) {
  constexpr int n = sizeof...(I);
#if defined(__clang__)
  V low = __builtin_shufflevector(a, b, ((I & S) ? n + I - S : I)...);
  b = __builtin_shufflevector(a, b, ((I & S) ? n + I : I + S)...);
#else
  V low = __builtin_shuffle(a, b, Mask<Lane<V>>{((I & S) ? n + I - S : I)...});
  b = __builtin_shuffle(a, b, Mask<Lane<V>>{((I & S) ? n + I : I + S)...});
#endif
  a = low;
}

template <class T, int S = 1>
TRAINER_INLINE void transpose(Vec<T>* square) {
#if TRAINER_BYTES == 32 && defined(TRAINER_X86)
  if constexpr (sizeof(T) == 4) {  // AVX2 has no one instruction for the first of the swaps below
    Vec<T> pairs[8], fours[8];
#pragma GCC unroll 4
    for (int i = 0; i < 8; i += 2)
      pairs[i] = _mm256_unpacklo_ps(square[i], square[i + 1]), pairs[i + 1] = _mm256_unpackhi_ps(square[i], square[i + 1]);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const int from = i / 2 * 4 + i % 2;
      fours[2 * i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
      fours[2 * i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      square[i] = _mm256_insertf128_ps(fours[i], _mm256_castps256_ps128(fours[i + 4]), 1);
      square[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
    }
    return;
  }
#endif
  if constexpr (S < kLanes<T>) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<T>; ++i)
      if (!(i & S))
        swap_runs<S>(square[i], square[i + S], std::make_integer_sequence<int, kLanes<T>>{});
    transpose<T, 2 * S>(square);
  }
}

// Lane i is the total of `square[i]`, which is used up.
template <class T>
TRAINER_INLINE Vec<T> totals(Vec<T>* square) {
  transpose<T>(square);
#pragma GCC unroll 16
  for (Index i = 1; i < kLanes<T>; ++i) square[0] += square[i];
  return square[0];
}

// Subnormal numbers are those below 1.2e-38. Arithmetic on them is about a hundred times slower on Intel's processors,
// so they are flushed to zero wherever no result can depend on them.
enum class Subnormals { kept, flushed };

// Sets how this thread treats subnormal numbers, for as long as it lives.
class SubnormalMode {
 public:
  explicit SubnormalMode(Subnormals mode)
      : saved_(read()), wanted_(mode == Subnormals::flushed ? saved_ | kFlushBits : saved_ & ~kFlushBits) {
    if (wanted_ != saved_) write(wanted_);
  }
  ~SubnormalMode() {
    if (wanted_ != saved_) write(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kFlushBits = 0x8040;
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t control) { _mm_setcsr(control); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlushBits = 1u << 24;
  static std::uint64_t read() {
    std::uint64_t control;
    asm volatile("mrs %0, fpcr" : "=r"(control));
    return control;
  }
  static void write(std::uint64_t control) { asm volatile("msr fpcr, %0" : : "r"(control) : "memory"); }
#else
  static constexpr std::uint64_t kFlushBits = 0;
  static std::uint64_t read() { return 0; }
  static void write(std::uint64_t) {}
#endif

  const std::uint64_t saved_, wanted_;
};

}  // namespace trainer::TRAINER_ISA
