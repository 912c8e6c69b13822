// The register tile in each of its shapes, compiled once for all the operators that use it.
#include "microkernel.h"

#include <array>

namespace trainer::TRAINER_ISA {
namespace {

using Floats = Vec<float>;
constexpr Index kWidth = kLanes<float>;

#define TRAINER_UNROLL(index, count) _Pragma("GCC unroll 8") for (int index = 0; index < count; ++index)

// Makes the rows from `top` to `bottom` in strips of R rows by N vectors, the last of which has `lanes` lanes.
template <int R, int N, bool IsPartial>
void multiply_strips(const Tile& tile, Index top, Index bottom, Index lanes) {
  const FirstLanes last(lanes);
  auto read = [&](const float* row, int n) __attribute__((always_inline)) {
    return IsPartial && n == N - 1 ? last.load(row + n * kWidth) : load(row + n * kWidth);
  };
  const Index a_row = tile.a_row, a_step = tile.a_step, b_step = tile.b_step;
  do {
    Floats sums[R][N];
    TRAINER_UNROLL(r, R) TRAINER_UNROLL(n, N) sums[r][n] = Floats{};
    const float* ahead = tile.c + top * tile.c_row;
    TRAINER_UNROLL(r, R) {
      TRAINER_UNROLL(line, (N * kWidth + 15) / 16) __builtin_prefetch(ahead + r * tile.c_row + line * 16, 1);
    }
    for (const Run* run = tile.runs; run != tile.runs + tile.run_count; ++run) {
      const float* a = tile.a + run->a + top * a_row;
      const float* b = tile.b + run->b;
      for (Index left = run->terms; left > 0; --left, a += a_step, b += b_step) {
        Floats right[N];
        TRAINER_UNROLL(n, N) right[n] = read(b, n);
        TRAINER_UNROLL(r, R) {
          const Floats value = splat(a[r * a_row]);
          TRAINER_UNROLL(n, N) sums[r][n] = multiply_add(value, right[n], sums[r][n]);
        }
      }
    }
    if (tile.addend) {
      const float* addend = tile.addend + top * tile.addend_row;
      TRAINER_UNROLL(r, R) TRAINER_UNROLL(n, N) sums[r][n] += read(addend + r * tile.addend_row, n);
    }
    if (tile.relu) TRAINER_UNROLL(r, R) TRAINER_UNROLL(n, N) sums[r][n] = at_least(sums[r][n], Floats{});
    if (tile.gate) {
      const float* gate = tile.gate + top * tile.gate_row;
      TRAINER_UNROLL(r, R) TRAINER_UNROLL(n, N) sums[r][n] = read(gate + r * tile.gate_row, n) <= 0 ? Floats{} : sums[r][n];
    }
    const Index c_row = tile.c_row;
    float* c = tile.c + top * c_row;
    TRAINER_UNROLL(r, R) TRAINER_UNROLL(n, N) {
      if (IsPartial && n == N - 1) last.store(c + r * c_row + n * kWidth, sums[r][n]);
      else store(c + r * c_row + n * kWidth, sums[r][n]);
    }
  } while (R == kTileRows && (top += R) < bottom);
}

template <int... I>
constexpr auto list_shapes(std::integer_sequence<int, I...>) {
  return std::array{&multiply_strips<I % kTileRows + 1, I / kTileRows / 2 + 1, I / kTileRows % 2>...};
}

// [vectors - 1][whether the last is partial][rows - 1]
constexpr auto kShapes = list_shapes(std::make_integer_sequence<int, kTileVectors * 2 * kTileRows>{});

}  // namespace

void multiply(const Tile& tile, Index rows, Index columns) {
  const Index whole = std::size_t(columns - 1) / kWidth, lanes = columns - whole * kWidth;
  const auto* shapes = &kShapes[(2 * whole + (lanes < kWidth)) * kTileRows];
  Index rest = std::size_t(rows) % kTileRows;
  // The last two strips share their rows, because a strip of one or two would wait on its own sums.
  if (rest && rest <= 2 && rows > kTileRows) rest += kTileRows;
  Index top = rows - rest;
  if (top) shapes[kTileRows - 1](tile, 0, top, lanes);
  if (rest > kTileRows) {
    shapes[3](tile, top, top + 4, lanes);
    top += 4;
  }
  if (top < rows) shapes[rows - top - 1](tile, top, rows, lanes);
}

}  // namespace trainer::TRAINER_ISA
