// The register tile, from which dense layers, convolutions and their gradients are all made.
//
// Every sum runs over its terms in order, whatever the blocking or the thread, so results depend on neither.
#pragma once

#include "kernel.h"

namespace trainer::TRAINER_ISA {

// As many sums as fit beside one row of the right operand and one broadcast.
constexpr int kTileRows = 6;
constexpr int kTileVectors = TRAINER_BYTES == 64 ? 4 : 2;

// Where a run of terms begins in each operand, and how many times `depth` it is long.
struct Run { Index a, b, length = 1; };

// c[n][r] = the sum, over the runs and their terms k, of a[run.a + r row + k step] b[n][run.b + k]
template <class T>
struct Tile {
  const T* a;
  Index row, step;
  const Vec<T>* b[kTileVectors];
  Vec<T>* c[kTileVectors];
  const Run* runs;
  Index count, depth;
  bool resumes = false;  // from what `c` holds, and not from `bias` or zero
  const T* bias = nullptr;
  // What follows the last term. Both values are laid out like `c`, at these distances from it.
  bool has_addend = false, has_gate = false, has_relu = false;
  Index addend = 0, gate = 0;
};

template <class T, int R, int N>
void multiply_tile(const Tile<T>& t) {
  Vec<T> sums[R][N];
  auto each = [](auto visit) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int n = 0; n < N; ++n)
#pragma GCC unroll 8
      for (int r = 0; r < R; ++r) visit(r, n);
  };
#define TRAINER_EACH(statement) each([&](int r, int n) __attribute__((always_inline)) { statement; })
  if (t.resumes) TRAINER_EACH(sums[r][n] = t.c[n][r]);
  else if (t.bias) TRAINER_EACH(sums[r][n] = splat(t.bias[r]));
  else TRAINER_EACH(sums[r][n] = Vec<T>{});
  for (int n = 0; n < N; ++n)  // another core may have these lines
    for (int at = 0; at < R * TRAINER_BYTES; at += 64) {
      const char* line = reinterpret_cast<const char*>(t.c[n]) + at;
      __builtin_prefetch(line, 1);
      if (t.has_addend) __builtin_prefetch(line + t.addend * TRAINER_BYTES);
      if (t.has_gate) __builtin_prefetch(line + t.gate * TRAINER_BYTES);
    }
  const Index row = t.row, step = t.step;
  for (const Run* run = t.runs; run != t.runs + t.count; ++run) {
    const T* left = t.a + run->a;
#pragma GCC unroll 4
    for (Index k = run->b, end = k + run->length * t.depth; k != end; ++k, left += step) {
      Vec<T> right[N];
#pragma GCC unroll 4
      for (int n = 0; n < N; ++n) right[n] = t.b[n][k];
#pragma GCC unroll 8
      for (int r = 0; r < R; ++r) {
        const Vec<T> value = splat(left[r * row]);
#pragma GCC unroll 4
        for (int n = 0; n < N; ++n) sums[r][n] = multiply_add(value, right[n], sums[r][n]);
      }
    }
  }
  if (t.has_addend) TRAINER_EACH(sums[r][n] += t.c[n][r + t.addend]);
  if (t.has_relu) TRAINER_EACH(sums[r][n] = at_least(sums[r][n], Vec<T>{}));
  if (t.has_gate) TRAINER_EACH(sums[r][n] = t.c[n][r + t.gate] <= 0 ? Vec<T>{} : sums[r][n]);
  TRAINER_EACH(t.c[n][r] = sums[r][n]);
#undef TRAINER_EACH
}

template <class T, int... I>
constexpr auto tiles(std::integer_sequence<int, I...>) {
  return std::array{&multiply_tile<T, I / kTileVectors + 1, I % kTileVectors + 1>...};
}
template <class T>
constexpr auto kTiles = tiles<T>(std::make_integer_sequence<int, kTileRows * kTileVectors>{});

template <class T>
TRAINER_INLINE void multiply(const Tile<T>& tile, Index rows, Index vectors) {
  kTiles<T>[(rows - 1) * kTileVectors + vectors - 1](tile);
}

// The next strip's rows. The last two share theirs, because a tile of one or two rows would wait on its own sums.
constexpr Index strip_height(Index left) { return left > kTileRows + 2 ? kTileRows : left > kTileRows ? 4 : left; }

// The size of the fewest equal blocks of `count` that are about `most` or less.
constexpr Index even_blocks(Index count, Index most, Index unit = 1) {
  return round_up(ceil_div(std::max<Index>(count, 1), ceil_div(std::max<Index>(count, 1), std::max(most, unit))), unit);
}

}  // namespace trainer::TRAINER_ISA
