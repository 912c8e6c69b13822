// What the products that leave out rows share.
#pragma once

#include "../finite.h"
#include "packing.h"

namespace trainer::TRAINER_ISA {

inline bool is_zero(const float* values, Index count) {
  constexpr Index kAtOnce = 4 * kLanes<float>;
  Index i = 0;
  for (; i + kAtOnce <= count; i += kAtOnce) {
    Mask<float> found{};
    for (Index at = 0; at < kAtOnce; at += kLanes<float>) found |= load(values + i + at) != 0;
    if (any(found)) return false;
  }
  return std::all_of(values + i, values + count, [](float value) { return value == 0; });
}

// One of its strides must be 1.
inline bool is_finite(Matrix matrix, Index rows, Index columns) {
  if (matrix.column != 1) return is_finite(matrix.transposed(), columns, rows);
  for (Index i = 0; i < rows; ++i)
    if (!(probe<false>(matrix.data + i * matrix.row, columns) < 1)) return false;
  return true;
}

// The rows that must be multiplied, in stretches of neighbours. They are numbered from 0, leaving out the others.
class LiveRows {
 public:
  struct Stretch { Index row, number; };  // of its first row

  // A gap of fewer than `shortest_gap` rows is not worth leaving out. `memory` has room for a stretch for each row, and one.
  LiveRows(const bool* is_live, Index rows, Index shortest_gap, Stretch* memory) : begin_(memory), end_(memory) {
    for (Index row = 0, after = 0; row < rows; ++row) {
      if (!is_live[row]) continue;
      if (end_ == begin_ || row - after >= shortest_gap) *end_++ = {row, count_};
      else count_ += row - after;
      after = row + 1;
      ++count_;
    }
    *end_ = {rows, count_};
  }

  Index count() const { return count_; }

  // A stretch costs about two rows more than its own, since it ends in a partial tile.
  bool saves_enough() const { return 8 * (count_ + 2 * (end_ - begin_)) < 7 * end_->row; }

  // Calls `visit(row, done, length)` for the stretches of the numbers from `first` up to `last`.
  template <class F>
  void each(Index first, Index last, F visit) const {
    const Stretch* at = std::upper_bound(begin_, end_, first, [](Index n, const Stretch& each) { return n < each.number; });
    for (Index number = first; number < last; number = at++->number)
      visit(at[-1].row + number - at[-1].number, number - first, std::min(last, at->number) - number);
  }

 private:
  Stretch *begin_, *end_;
  Index count_ = 0;
};

}  // namespace trainer::TRAINER_ISA
