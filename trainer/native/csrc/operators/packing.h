// Copies of strided matrices into the layouts that the register tile reads fastest.
#pragma once

#include "microkernel.h"

namespace trainer::TRAINER_ISA {

// Element (i, j) is at data[i * row + j * column].
struct Matrix {
  const float* data = nullptr;
  Index row = 0, column = 0;

  Matrix from(Index i, Index j) const { return {data ? data + i * row + j * column : nullptr, row, column}; }
  Matrix transposed() const { return {data, column, row}; }
};

// to[j * to_row + i] = from[i * from_row + j]
inline void copy_transposed(const float* from, Index from_row, Index rows, Index columns, float* to, Index to_row) {
  constexpr Index kSide = kLanes<float>;
  Vec<float> square[kSide];
  if (rows >= kSide && columns >= kSide) {
    // The last square overlaps the one before it, so that none is partial.
    for (Index top = 0; top < rows; top += kSide)
      for (Index left = 0; left < columns; left += kSide) {
        const Index i = std::min(top, rows - kSide), j = std::min(left, columns - kSide);
        const float* source = from + i * from_row + j;
        float* target = to + j * to_row + i;
#pragma GCC unroll 16
        for (Index n = 0; n < kSide; ++n) square[n] = load(source + n * from_row);
        transpose<float>(square);
#pragma GCC unroll 16
        for (Index n = 0; n < kSide; ++n) store(target + n * to_row, square[n]);
      }
    return;
  }
  for (Index i = 0; i < rows; i += kSide)
    for (Index j = 0; j < columns; j += kSide) {
      const Index height = std::min(kSide, rows - i), width = std::min(kSide, columns - j);
      const FirstLanes read(width), written(height);
#pragma GCC unroll 16
      for (Index n = 0; n < kSide; ++n) square[n] = n < height ? read.load(from + (i + n) * from_row + j) : Vec<float>{};
      transpose<float>(square);
#pragma GCC unroll 16
      for (Index n = 0; n < kSide; ++n)
        if (n < width) written.store(to + (j + n) * to_row + i, square[n]);
    }
}

// to[i * to_row + j] = from(i, j)
inline void copy_matrix(Matrix from, Index rows, Index columns, float* to, Index to_row) {
  const Index whole = (columns - 1) / kLanes<float> * kLanes<float>;
  const FirstLanes last(columns - whole);
  if (from.column == 1) {
    for (Index i = 0; i < rows; ++i) {
      const float* source = from.data + i * from.row;
      for (Index j = 0; j < whole; j += kLanes<float>) store(to + i * to_row + j, load(source + j));
      last.store(to + i * to_row + whole, last.load(source + whole));
    }
  } else if (from.column == 0) {
    for (Index i = 0; i < rows; ++i) {
      const Vec<float> value = splat(from.data[i * from.row]);
      for (Index j = 0; j < whole; j += kLanes<float>) store(to + i * to_row + j, value);
      last.store(to + i * to_row + whole, value);
    }
  } else if (from.row == 1 && columns > 2) {
    copy_transposed(from.data, from.column, columns, rows, to, to_row);
  } else {
    for (Index j = 0; j < columns; ++j)
      for (Index i = 0; i < rows; ++i) to[i * to_row + j] = from.data[i * from.row + j * from.column];
  }
}

// From one panel of a packed B to the next. The extra line keeps them in different sets of the cache.
constexpr Index panel_size(Index depth) { return depth * kTileColumns + 16; }

// Packs B as [panel][term][kTileColumns], with the panels `size` apart.
inline void pack_panels(Matrix b, Index depth, Index columns, float* to, Index size) {
  Index done = 0;
  if (b.column == 1) {  // It is read along its rows, which the processor prefetches.
    done = columns / kTileColumns * kTileColumns;
    constexpr Index kRows = 4;
    for (Index top = 0; top < depth; top += kRows)
      for (Index j = 0; j < done; j += kTileColumns)
        for (Index k = top; k < std::min(depth, top + kRows); ++k)
          for (Index n = 0; n < kTileColumns; n += kLanes<float>)
            store(to + j / kTileColumns * size + k * kTileColumns + n, load(b.data + k * b.row + j + n));
  }
  for (Index j = done; j < columns; j += kTileColumns)
    copy_matrix(b.from(0, j), depth, std::min(kTileColumns, columns - j), to + j / kTileColumns * size, kTileColumns);
}

// From one strip of a packed A to the next.
constexpr Index strip_size(Index depth) { return depth * kTileRows + 16; }

// Packs an A whose rows are adjacent as [strip][term][kTileRows], with the strips `size` apart.
inline void pack_strips(Matrix a, Index rows, Index depth, float* to, Index size) {
  constexpr Index kTerms = 4, kAhead = 8;
  const Index strips = rows / kTileRows;
  Index k = 0;
  for (; k + kTerms <= depth; k += kTerms) {
    const float* from = a.data + k * a.column;
    for (Index next = kAhead; next < std::min(kAhead + kTerms, depth - k); ++next)
      for (Index i = 0; i < rows + 15; i += 16) __builtin_prefetch(from + next * a.column + std::min(i, rows - 1));
    for (Index strip = 0; strip < strips; ++strip)
#pragma GCC unroll 4
      for (Index n = 0; n < kTerms; ++n)
        std::memcpy(to + strip * size + (k + n) * kTileRows, from + n * a.column + strip * kTileRows, kTileRows * sizeof(float));
  }
  for (Index i = 0; i < rows; ++i)
    for (Index term = i < strips * kTileRows ? k : 0; term < depth; ++term)
      to[i / kTileRows * size + term * kTileRows + i % kTileRows] = a.data[i + term * a.column];
}

}  // namespace trainer::TRAINER_ISA
