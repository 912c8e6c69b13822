// Measures tensors, and looks for NaN and infinity in them, at the speed of memory.
#pragma once

#include <atomic>
#include <cmath>

#include "team.h"

namespace trainer::TRAINER_ISA {

// With `Squares`, the sum of squares. Without, zero if every value is finite and otherwise NaN.
template <bool Squares>
inline float probe(const float* values, Index count) {
  constexpr Index kSums = 8, kStride = kSums * kLanes<float>;
  Vec<float> sums[kSums]{};
  auto add = [](Vec<float> v, Vec<float> sum) { return multiply_add(v, Squares ? v : Vec<float>{}, sum); };
  Index i = 0;
  for (; i + kStride <= count; i += kStride)
#pragma GCC unroll 8
    for (Index s = 0; s < kSums; ++s) sums[s] = add(load(values + i + s * kLanes<float>), sums[s]);
  for (; i < count; i += kLanes<float>)
    sums[0] = add(load_up_to(values + i, count - i), sums[0]);
  for (Index s = 1; s < kSums; ++s) sums[0] += sums[s];
  return total(sums[0]);
}

// A sum of squares that is finite exactly if every value is. Its bits do not depend on who asks for it.
class SquaredNorm {
 public:
  static constexpr Index kPiece = 8192;  // elements in one task

  void add(Span span) {
    size_ += span.size;
    for (Index at = 0; at < span.size; at += kPiece) pieces_.push_back({span.data + at, std::min(kPiece, span.size - at)});
    squares_.resize(pieces_.size());
  }

  Index size() const { return size_; }

  double operator()(Team& team) {
    team.share(pieces_.size(), 4 * size_, [&](Index task, int) { squares_[task] = squares_of(pieces_[task]); });
    double sum = 0;
    for (double square : squares_) sum += square;
    return sum;
  }

 private:
  static double squares_of(Span piece) {
    const SubnormalMode mode(Subnormals::flushed);
    if (const float quick = probe<true>(piece.data, piece.size); std::isfinite(quick)) return quick;
    double sum = 0;
    for (Index i = 0; i < piece.size; ++i) sum += double(piece.data[i]) * piece.data[i];
    return sum;
  }

  std::vector<Span> pieces_;
  std::vector<double> squares_;
  Index size_ = 0;
};

inline double squared_norm(const std::vector<Span>& spans, int offered) {
  SquaredNorm norm;
  for (const Span& span : spans) norm.add(span);
  double sum = 0;
  Team::assemble(Team::threads_for(16 * norm.size(), offered), Subnormals::flushed, [&](Team& team) { sum = norm(team); });
  return sum;
}

}  // namespace trainer::TRAINER_ISA
