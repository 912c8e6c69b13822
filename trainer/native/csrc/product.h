// The one matrix product, and a dense layer's three uses of it.
//
// Every sum runs over its terms in order, whatever the blocking or the thread, so results depend
// on neither.
#pragma once

#include "panels.h"

namespace trainer::TRAINER_ISA {

constexpr Index kMostDepth = 1024;            // terms of a sum taken at a time
constexpr Index kBlockBytes = 352 * 1024;     // of the right operand: stays in a 512 KiB L2
constexpr Index kMostRows = 8 * kTileRows;    // of a task
constexpr Index kMostColumns = 1024;          // of a task

// The left operand: (m, k) is at data[m * row + k / run * jump + k % run * step].
template <class T>
struct Left {
  const T* data;
  Index row, step, run = kMostDepth, jump = kMostDepth * step;
};

// One thread's working memory.
template <class T>
struct Scratch {
  Buffer<T> packed_memory, sums_memory;
  T* packed = packed_memory.reserve(kMostRows * kMostDepth);
  T* sums = sums_memory.reserve(kMostRows * (kMostColumns + kPanel<T>));
};

// c[R][N vectors] = (resume ? c : bias) + a[R][depth] b[depth][N vectors]
template <class T, int R, int N>
void tile(const Left<T>& a, const T* b, Index depth, T* c, Index c_row, const T* bias, bool resume) {
  constexpr Index lanes = kLanes<T>;
  Vec<T> sums[R][N];
#pragma GCC unroll 8
  for (int r = 0; r < R; ++r)
#pragma GCC unroll 4
    for (int n = 0; n < N; ++n)
      sums[r][n] = resume ? load(c + r * c_row + n * lanes) : splat(bias ? bias[r] : T(0));
  const Index row = a.row, step = a.step;
  for (const T* run = a.data; depth > 0; depth -= a.run, run += a.jump) {
    const T* left = run;
#pragma GCC unroll 4
    for (const T* end = b + std::min(depth, a.run) * kPanel<T>; b != end; b += kPanel<T>, left += step) {
      if constexpr (TRAINER_BYTES == 32) __builtin_prefetch(b + 8 * kPanel<T>);  // a line a term
      Vec<T> right[N];
#pragma GCC unroll 4
      for (int n = 0; n < N; ++n) right[n] = load(b + n * lanes);
#pragma GCC unroll 8
      for (int r = 0; r < R; ++r) {
        const Vec<T> value = splat(left[r * row]);
#pragma GCC unroll 4
        for (int n = 0; n < N; ++n) sums[r][n] = multiply_add(value, right[n], sums[r][n]);
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < R; ++r)
#pragma GCC unroll 4
    for (int n = 0; n < N; ++n) store(c + r * c_row + n * lanes, sums[r][n]);
}

template <class T, int... I>
constexpr auto tiles(std::integer_sequence<int, I...>) {
  return std::array{&tile<T, I / kTileVectors + 1, I % kTileVectors + 1>...};
}
template <class T>
constexpr auto kTiles = tiles<T>(std::make_integer_sequence<int, kTileRows * kTileVectors>{});

// Copies a left operand whose rows are adjacent and whose terms are far apart, a tile's rows
// together. Read in place, each term would cost a cache line and often a page.
template <class T>
void pack(const Left<T>& a, Index rows, Index depth, T* to) {
  const Index whole = rows / kTileRows * kTileRows;
  for (Index k = 0; k < depth; ++k) {
    const T* from = a.data + k * a.step;
    if (k + 16 < depth)
      for (Index m = 0; m < rows + 15; m += 16) __builtin_prefetch(from + 16 * a.step + m);
    for (Index m = 0; m < whole; m += kTileRows)
      std::memcpy(to + m * depth + k * kTileRows, from + m, kTileRows * sizeof(T));
    for (Index m = whole; m < rows; ++m) to[whole * depth + k * kTileRows + m - whole] = from[m];
  }
}

template <class T>
struct Product {
  Left<T> a;    // [rows][b.rows]
  Panels<T> b;  // [b.rows][columns]
  Index rows, columns;
  Panels<T> c{};  // without data, sums stay in scratch memory until `finish` has seen them
  const T* bias = nullptr;
};

// Calls `ahead(block)` before each tile's last terms, and `finish(block, sums, row_stride)` on
// each strip of tiles while it is still in the nearest cache.
template <class T, class Ahead, class Finish>
void multiply(Team& team, Scratch<T>* scratch, const Product<T>& p, Ahead ahead, Finish finish) {
  if (p.rows == 0 || p.columns == 0) return;
  constexpr Index panel = kPanel<T>;
  // With many columns, a shallower block is a wider one, over which packing `a` pays for itself.
  const Index aim = std::min<Index>(round_up(p.columns, panel), 256);
  const Index deepest = std::min<Index>(kBlockBytes / (aim * sizeof(T)) / panel * panel, kMostDepth);
  const Index terms = p.b.rows, passes = std::max<Index>(1, ceil_div(terms, deepest));
  const Index depth = round_up(std::max<Index>(1, ceil_div(terms, passes)), panel);
  const Index fit = std::clamp<Index>(kBlockBytes / (depth * sizeof(T)), panel, kMostColumns);
  const Index across = ceil_div(p.columns, fit / panel * panel);
  const Index width = round_up(ceil_div(p.columns, across), panel);
  const bool packs = p.a.row == 1 && terms * p.a.step * sizeof(T) > 16 * 1024;
  const Index wanted = team.size() == 1 ? 1 : ceil_div((packs ? 3 : 12) * team.size(), across);
  const Index height = std::min(kMostRows, round_up(ceil_div(p.rows, wanted), kTileRows));
  const Index down = ceil_div(p.rows, height);
  const Index c_row = p.c.data ? panel : width + panel;

  team.share(across * down, p.rows * round_up(p.columns, kLanes<T>) * terms, [&](Index task, int thread) {
    const Index top = task % down * height, bottom = std::min(p.rows, top + height);
    const Index left = task / down * width, right = std::min(p.columns, left + width);
    for (Index k = 0; k == 0 || k < terms; k += depth) {
      const Index count = std::min(depth, terms - k);
      const bool last = k + depth >= terms;
      Left<T> a = p.a;
      const T* start = p.a.data + top * a.row + k / a.run * a.jump + k % a.run * a.step;
      Index strip = kTileRows * a.row;
      if (packs) {
        pack({start, 1, a.step}, bottom - top, count, scratch[thread].packed);
        a = {start = scratch[thread].packed, 1, kTileRows};
        strip = kTileRows * count;
      }
      for (Index m = top; m < bottom; m += kTileRows, start += strip) {
        const Index end = std::min(bottom, m + kTileRows);
        T* sums = scratch[thread].sums + (passes > 1 ? (m - top) * c_row : 0);
        a.data = start;
        for (Index n = left; n < right; n += panel) {
          const Index stop = std::min(right, n + panel);
          if (last) ahead(Block{m, end, n, stop});
          kTiles<T>[(end - m - 1) * kTileVectors + (stop - n - 1) / kLanes<T>](
              a, p.b.at(k, n), count, p.c.data ? p.c.at(m, n) : sums + n - left, c_row,
              p.bias ? p.bias + m : nullptr, k > 0);
        }
        if (last && left < right) finish(Block{m, end, left, right}, sums, c_row);
      }
    }
  });
}

// y[output][sample] = weight x + bias
template <class T, class F>
void dense_outputs(Team& team, Scratch<T>* scratch, const T* weight, const T* bias, Panels<T> x,
                   Panels<T> y, Index count, F finish) {
  multiply(team, scratch, Product<T>{{weight, x.rows, 1}, x, y.rows, count, y, bias}, [](Block) {},
           [&](Block block, const T*, Index) { finish(block); });
}

// dx[input][sample] = weight' dy
template <class T, class F>
void dense_input_gradient(Team& team, Scratch<T>* scratch, const T* weight, Panels<T> dy,
                          Panels<T> dx, Index count, F finish) {
  multiply(team, scratch, Product<T>{{weight, 1, dx.rows}, dy, dx.rows, count, dx}, [](Block) {},
           [&](Block block, const T*, Index) { finish(block); });
}

// dweight[output][input] = dy x', handed to `take(offset in the weight, values, count)` by pieces.
template <class T, class Ahead, class Take>
void dense_weight_gradient(Team& team, Scratch<T>* scratch, Panels<T> dy, Panels<T> x_by_sample,
                           Index inputs, Ahead ahead, Take take) {
  const Left<T> a{dy.data, kPanel<T>, 1, kPanel<T>, dy.rows * kPanel<T>};
  multiply(team, scratch, Product<T>{a, x_by_sample, dy.rows, inputs}, ahead,
           [&](Block block, const T* sums, Index stride) {
             for (Index row = block.top; row < block.bottom; ++row, sums += stride)
               take(row * inputs + block.left, sums, block.right - block.left);
           });
}

template <class T>
void dense_bias_gradient(Team& team, Panels<T> dy, Index count, T* dbias) {
  team.share(ceil_div(dy.rows, 64), 4 * dy.rows * count, [&](Index task, int) {
    for (Index top = task * 64; top < std::min(dy.rows, task * 64 + 64); top += kLanes<T>) {
      const Index rows = std::min(kLanes<T>, dy.rows - top);
      Vec<T> sums[kLanes<T>] = {};
      for (Index column = 0; column < count; column += kLanes<T>)
#pragma GCC unroll 16
        for (Index i = 0; i < kLanes<T>; ++i)
          if (i < rows) sums[i] += load(dy.at(top + i, column));
      transpose<T>(sums);
      for (Index i = 1; i < kLanes<T>; ++i) sums[0] += sums[i];
      store(dbias + top, sums[0], rows);
    }
  });
}

}  // namespace trainer::TRAINER_ISA
