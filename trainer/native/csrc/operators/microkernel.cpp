// The register tile in each of its shapes, compiled once for all the operators that use it.
#include "microkernel.h"

#include <array>

namespace trainer::TRAINER_ISA {
namespace {

#define TRAINER_UNROLL(index, count) _Pragma("GCC unroll 8") for (int index = 0; index < count; ++index)

// Steps to the next row. Hiding the pointer stops the compiler from keeping every row's address on the stack.
template <class T>
TRAINER_INLINE void advance(T*& pointer, Index stride) {
  pointer += stride;
  asm("" : "+r"(pointer));
}

// A strip of one vector needs eight sums under way to keep the processor busy. With AVX-512 that is any layer of up to 16 outputs.
constexpr int kMostRows = TRAINER_BYTES == 64 ? 8 : kTileRows;
constexpr int strip_rows(Index vectors) { return vectors == 1 ? kMostRows : kTileRows; }

// Makes R rows by N vectors, from row `top` of a panel. The last vector has the lanes of `last` if it is partial.
template <int R, int N, bool IsPartial>
TRAINER_INLINE void multiply_tile(const Tile& tile, Index top, Index panel, const FirstLanes& last) {
  auto read = [&](const float* row, int n) __attribute__((always_inline)) {
    return IsPartial && n == N - 1 ? last.load(row + n * kWidth) : load(row + n * kWidth);
  };
  Floats sums[R][N];
  auto for_rows = [&](auto* row, Index stride, auto visit) __attribute__((always_inline)) {
    advance(row, top * stride + panel * kTileColumns);
    TRAINER_UNROLL(r, R) {
      TRAINER_UNROLL(n, N) visit(sums[r][n], row, n);
      if (r + 1 < R) advance(row, stride);
    }
  };
#define TRAINER_EACH(rows, stride, statement) \
  for_rows(rows, stride, [&](Floats& sum, auto* row, int n) __attribute__((always_inline)) { statement; })
  TRAINER_EACH(tile.c, tile.c_row, sum = Floats{}; if (n * kWidth % 16 == 0) __builtin_prefetch(row + n * kWidth, 1));
  const Index a_row = tile.a_row, a_step = tile.a_step, b_step = tile.b_step;
  const Run* run = tile.runs;
  for (Index runs = tile.run_count; runs > 0; --runs, ++run) {
    const float* a = tile.a + run->a + top * a_row;
    const float* b = tile.b + run->b + panel * tile.b_panel;
    for (Index left = run->terms; left > 0; --left, advance(a, a_step), advance(b, b_step)) {
      Floats right[N];
      TRAINER_UNROLL(n, N) right[n] = read(b, n);
      TRAINER_UNROLL(r, R) {
        const Floats value = splat(a[r * a_row]);
        TRAINER_UNROLL(n, N) sums[r][n] = multiply_add(value, right[n], sums[r][n]);
      }
    }
  }
  if (tile.addend) TRAINER_EACH(tile.addend, tile.addend_row, sum += read(row, n));
  if (tile.relu) TRAINER_UNROLL(r, R) TRAINER_UNROLL(n, N) sums[r][n] = at_least(sums[r][n], Floats{});
  if (tile.gate) TRAINER_EACH(tile.gate, tile.gate_row, sum = read(row, n) <= 0 ? Floats{} : sum);
  TRAINER_EACH(tile.c, tile.c_row, IsPartial && n == N - 1 ? last.store(row + n * kWidth, sum) : store(row + n * kWidth, sum));
#undef TRAINER_EACH
}

// Makes the rows from `top` to `bottom` of the panels from `first` to `end`. Only a whole tile comes more than once each way.
template <int R, int N, bool IsPartial>
void multiply_strips(const Tile& tile, Index top, Index bottom, Index first, Index end, Index lanes) {
  const FirstLanes last(lanes);
  do {
    Index panel = first;
    do multiply_tile<R, N, IsPartial>(tile, top, panel, last);
    while (N == kTileVectors && !IsPartial && ++panel < end);
  } while (R == strip_rows(N) && (top += R) < bottom);
}

template <int I, int N = I / kMostRows / 2 + 1>
constexpr auto kShape = &multiply_strips<std::min(I % kMostRows + 1, strip_rows(N)), N, I / kMostRows % 2>;

template <int... I>
constexpr auto list_shapes(std::integer_sequence<int, I...>) { return std::array{kShape<I>...}; }

// [vectors - 1][whether the last is partial][rows - 1]
constexpr auto kShapes = list_shapes(std::make_integer_sequence<int, kTileVectors * 2 * kMostRows>{});

// Makes the panels from `first` to `end`, each of which has `columns` columns, in strips of R rows.
template <int R>
TRAINER_INLINE void multiply_panels(const Tile& tile, Index rows, Index first, Index end, Index columns) {
  const Index whole = std::size_t(columns - 1) / kWidth, lanes = columns - whole * kWidth;
  const auto* shapes = &kShapes[(2 * whole + (lanes < kWidth)) * kMostRows];
  Index rest = std::size_t(rows) % R;
  // The last two strips share their rows, because a strip of one or two would wait on its own sums.
  if (rest && rest <= 2 && rows > R) rest += R;
  Index top = rows - rest;
  if (top) shapes[R - 1](tile, 0, top, first, end, lanes);
  if (rest > R) {
    shapes[3](tile, top, top + 4, first, end, lanes);
    top += 4;
  }
  if (top < rows) shapes[rows - top - 1](tile, top, rows, first, end, lanes);
}

}  // namespace

void multiply(const Tile& tile, Index rows, Index columns) {
  const Index panels = std::size_t(columns) / kTileColumns, rest = std::size_t(columns) % kTileColumns;
  if (panels) multiply_panels<kTileRows>(tile, rows, 0, panels, kTileColumns);
  if (rest > kWidth) multiply_panels<kTileRows>(tile, rows, panels, panels + 1, rest);
  else if (rest) multiply_panels<kMostRows>(tile, rows, panels, panels + 1, rest);
}

}  // namespace trainer::TRAINER_ISA
