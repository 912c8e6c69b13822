// How a matrix product is made. All that decides its bits follows from shapes, strides and the width of a vector.
#pragma once

#include "operator.h"
#include "packing.h"

namespace trainer::TRAINER_ISA {

// For A (rows, terms) times B (terms, columns), with vectors along the columns of the result.
struct MatmulPlan {
  static constexpr Index kBand = 48;  // rows that are packed and finished together: whole strips, and whole vectors

  enum class Method {
    in_place,  // tiles that read B where it lies
    packed,    // tiles that read a packed block of B from the far cache
    dots,      // vectors along the terms, for a few rows and a B that would have to be transposed
  };

  Index rows = 0, columns = 0, terms = 0;
  Method method = Method::packed;
  bool packs_a = false;
  Index parts = 1;    // of the terms, which threads sum separately
  Index depth = 0;    // the terms in a block
  Index width = 0;    // the most columns in a block
  double cycles = 0;  // a rough cost, by which plans are compared

  MatmulPlan() = default;

  // Only the strides of `a` and `b` are used.
  MatmulPlan(Index rows, Index columns, Index terms, Matrix a, Matrix b, bool may_split)
      : rows(rows), columns(columns), terms(terms) {
    if (may_split && rows * columns <= kSmallResult)
      while (parts < 16 && terms >= 2 * parts * 128 && rows * columns * terms >= 2 * parts * 200'000) parts *= 2;
    const Index length = part_length();
    depth = block_size(length, std::clamp<Index>(kBlock / round_up(columns, kTileColumns), 256, 1024), 8);
    // Longer rows cost a little each time that they are read, which beats packing them only in a small product.
    const Index longest_row = rows <= 64 || length <= 64 ? 2 * kShortRow : kShortRow;
    if (b.column == 1 && b.row <= longest_row) {
      method = Method::in_place;
      depth = block_size(length, std::clamp<Index>(kBlock / 2 / std::max<Index>(b.row, 1), 256, 1024), 8);
    } else if (b.column == 1 && rows <= kFewRows) {
      // A few of B's rows at a time are streams that the processor can follow.
      method = Method::in_place;
      depth = rows < 4 ? 16 : 32;
    }
    depth = std::min(depth, length);
    packs_a = a.row == 1 && is_scattered(a) && columns > 2 * kTileColumns;
    cycles = tile_cycles() + packing_cycles(a, b);
    if (a.column == 1 && b.row == 1 && rows <= kFewRows && dot_cycles() < cycles) {
      method = Method::dots;
      cycles = dot_cycles();
      depth = length;
      packs_a = false;
    }
    const Index room = Caches::get().far / 2 / sizeof(float);
    const Index most_columns = method == Method::dots ? 512 : std::min<Index>(room / depth, 2048);
    width = block_size(round_up(columns, kTileColumns), most_columns, kTileColumns);
  }

  Index part_length() const { return ceil_div(terms, parts); }

  // What it costs to transpose the result, which is written a few floats to a row.
  double flipping_cycles() const { return transposing_cycles(rows, columns) * (rows * columns > kBlock ? 3 : 1.5); }

 private:
  static constexpr Index kBlock = 64 << 10;        // floats that fill half of a usual far cache
  static constexpr Index kSmallResult = 16 << 10;  // floats that cost little to write once for each part
  static constexpr Index kShortRow = 64;           // floats between rows of B that still spread over the cache
  static constexpr Index kFewRows = 16;            // which do not repay packing B

  // Whether a strip of A, read in place, would crowd into a few sets of the near cache.
  bool is_scattered(Matrix a) const { return a.column > 64 && depth * a.column > 4096; }

  static double transposing_cycles(Index rows, Index columns) {
    const double squares = ceil_div(rows, kLanes<float>) * ceil_div(columns, kLanes<float>);
    return squares * kLanes<float> * (rows * columns > kBlock ? 5 : 2.5);
  }

  // A processor starts two multiply-adds in a cycle, and each takes four.
  double tile_cycles() const {
    const Index vectors = ceil_div(columns, kLanes<float>), strips = ceil_div(rows, kTileRows);
    const double overhead = strips * ceil_div(terms, depth) * 25;
    auto panel = [&](Index count) { return terms * std::max(rows * count / 2.0, strips * 4.0) + overhead; };
    return vectors / kTileVectors * panel(kTileVectors) + (vectors % kTileVectors ? panel(vectors % kTileVectors) : 0);
  }

  double packing_cycles(Matrix a, Matrix b) const {
    const double for_a = is_scattered(a) ? rows * terms * 0.4 : 0;
    if (method == Method::in_place) return for_a;
    if (b.column == 1) return for_a + terms * columns * 0.3;
    return for_a + (b.row == 1 ? transposing_cycles(terms, columns) : terms * columns * 1.5);
  }

  double dot_cycles() const {
    return rows * ceil_div(columns, kLanes<float>) * kLanes<float> * (ceil_div(terms, kLanes<float>) * (rows > 1 ? 0.8 : 0.6) + 3);
  }
};

struct Block { Index top, left, rows, columns; };

// Cuts a product's result into a grid, so that a thread reads little. A row of A counts for more than a column of B, since
// the operators before and after a product give each thread a share of the rows.
class BlockGrid {
 public:
  // A block has at most `width` columns, which are whole panels, and a multiple of `unit` rows, which may be none.
  BlockGrid(Index rows, Index columns, Index width, Index unit, Index threads) : rows_(rows), columns_(columns), unit_(unit) {
    auto cost = [&](Index down) { return 3 * std::max(rows / down, Index(kTileRows)) + columns * down / threads; };
    for (Index count = 2; count <= threads; ++count)
      if (threads % count == 0 && cost(count) < cost(down_)) down_ = count;
    across_ = std::min(ceil_div(columns, kTileColumns), round_up(ceil_div(columns, width), threads / down_));
  }

  Index size() const { return down_ * across_; }

  Block operator[](Index at) const {
    const Index i = at / across_, j = at % across_, units = ceil_div(rows_, unit_), panels = ceil_div(columns_, kTileColumns);
    const Index top = units * i / down_ * unit_, bottom = std::min(rows_, units * (i + 1) / down_ * unit_);
    const Index left = panels * j / across_ * kTileColumns, right = std::min(columns_, panels * (j + 1) / across_ * kTileColumns);
    return {top, left, bottom - top, right - left};
  }

 private:
  Index rows_, columns_, unit_, down_ = 1, across_;
};

// Returns the operator of matmul_zeros.cpp, or `plain` if the product is too small or is laid out otherwise than that needs.
std::unique_ptr<Operator> with_zeros_skipped(const Instruction& instruction, std::unique_ptr<Operator> plain);

// What decides the bits of a product that is made in tiles. `depth` is 0 for any other.
struct SumOrder {
  Index depth;      // the terms in a block
  bool adds_first;  // whether the addend joins the first block's sums, or the whole sums
};

// The same for the operator of matmul_head.cpp, which sums in that order.
std::unique_ptr<Operator> with_ignored_rows_skipped(const Instruction& instruction, SumOrder order, std::unique_ptr<Operator> plain);

}  // namespace trainer::TRAINER_ISA
