// The layout that the product kernel streams, and the copies into and out of it.
#pragma once

#include <new>

#include "simd.h"
#include "team.h"

namespace trainer::TRAINER_ISA {

// The register tile: as many sums as fit beside one row of the right operand and one broadcast.
constexpr int kTileRows = 6;
constexpr int kTileVectors = TRAINER_BYTES == 64 ? 4 : 2;
template <class T> constexpr Index kPanel = kTileVectors * kLanes<T>;

// Rows [top, bottom) by columns [left, right). `left` starts a vector.
struct Block { Index top, bottom, left, right; };

// A matrix cut into panels of kPanel columns, each panel contiguous: [panel][row][kPanel].
// Activations have a row for each feature and a column for each sample, so a product can
// broadcast the weights from where torch keeps them and never has to repack them.
template <class T>
struct Panels {
  T* data = nullptr;
  Index rows = 0;

  static Index size(Index rows, Index columns) { return rows * round_up(columns, kPanel<T>); }
  Index offset(std::size_t row, std::size_t column) const {
    return (column / kPanel<T> * rows + row) * kPanel<T> + column % kPanel<T>;
  }
  T* at(Index row, Index column) const { return data + offset(row, column); }

  template <class F>
  TRAINER_INLINE void each(Block block, F visit) const {
    for (Index column = block.left; column < block.right; column += kLanes<T>) {
      Index at = offset(block.top, column);
      for (Index row = block.top; row < block.bottom; ++row, at += kPanel<T>) visit(at);
    }
  }
};

// Aligned memory that only grows. Growing discards the contents.
template <class T>
class Buffer {
 public:
  T* reserve(Index size) {
    if (size > size_) {
      data_.reset(static_cast<T*>(::operator new(size * sizeof(T), std::align_val_t{64})));
      std::memset(data_.get(), 0, size * sizeof(T));
      size_ = size;
    }
    return data_.get();
  }
  Panels<T> panels(Index rows, Index columns) {
    return {reserve(Panels<T>::size(rows, columns)), rows};
  }

 private:
  struct Free {
    void operator()(T* p) const { ::operator delete(p, std::align_val_t{64}); }
  };
  std::unique_ptr<T, Free> data_;
  Index size_ = 0;
};

// Calls `visit(first)` for each vector's worth of `count` samples of `width` values.
template <class T, class F>
void for_sample_vectors(Team& team, Index count, Index width, F visit) {
  team.share(ceil_div(count, kLanes<T>), 16 * count * width,
             [&](Index task, int) { visit(task * kLanes<T>); });
}

// Row-major samples [first, first + kLanes) become columns of `to`; missing ones become zeros.
template <class T>
void gather(const T* rows, const Index* order, Index count, Index first, Panels<T> to) {
  constexpr Index lanes = kLanes<T>;
  const Index width = to.rows, present = std::min(lanes, count - first);
  const T* from[lanes];
  for (Index i = 0; i < present; ++i) from[i] = rows + (order ? order[first + i] : first + i) * width;
  if (width < lanes) {
    for (Index f = 0; f < width; ++f)
      for (Index i = 0; i < lanes; ++i) to.at(f, first)[i] = i < present ? from[i][f] : 0;
    return;
  }
  for (Index next = 0; next < width; next += lanes) {
    const Index f = std::min(next, width - lanes);  // the last square overlaps, never overruns
    Vec<T> square[lanes];
#pragma GCC unroll 16
    for (Index i = 0; i < lanes; ++i) square[i] = i < present ? load(from[i] + f) : Vec<T>{};
    transpose<T>(square);
    T* out = to.at(f, first);
#pragma GCC unroll 16
    for (Index i = 0; i < lanes; ++i) store(out + i * kPanel<T>, square[i]);
  }
}

// Calls `put(sample, feature, values, how_many)` over columns [first, first + kLanes) of `from`.
template <class T, class F>
TRAINER_INLINE void turn(Panels<T> from, Index count, Index first, F put) {
  constexpr Index lanes = kLanes<T>;
  const Index present = std::min(lanes, count - first);
  for (Index f = 0; f < from.rows; f += lanes) {
    const Index features = std::min(lanes, from.rows - f);
    const T* in = from.at(f, first);
    Vec<T> square[lanes];
#pragma GCC unroll 16
    for (Index i = 0; i < lanes; ++i) square[i] = i < features ? load(in + i * kPanel<T>) : Vec<T>{};
    transpose<T>(square);
#pragma GCC unroll 16
    for (Index i = 0; i < lanes; ++i)
      if (i < present) put(first + i, f, square[i], features);
  }
}

template <class T>
void scatter(Team& team, Panels<T> from, Index count, T* rows) {
  for_sample_vectors<T>(team, count, from.rows, [&](Index first) {
    turn(from, count, first, [&](Index sample, Index f, Vec<T> values, Index features) {
      T* to = rows + sample * from.rows + f;
      features == kLanes<T> ? store(to, values) : store(to, values, features);
    });
  });
}

// The same values with a row for each sample: the right operand of a weight gradient.
template <class T>
void by_sample(Team& team, Panels<T> from, Panels<T> to) {
  for_sample_vectors<T>(team, to.rows, from.rows, [&](Index first) {
    turn(from, to.rows, first,
         [&](Index sample, Index f, Vec<T> values, Index) { store(to.at(sample, f), values); });
  });
}

}  // namespace trainer::TRAINER_ISA
