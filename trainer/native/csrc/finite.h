// Looks for NaN and infinity at the speed of memory.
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

inline bool all_finite(Team& team, const std::vector<Span>& spans) {
  constexpr Index kPiece = 16384;
  Index pieces = 0, size = 0;
  for (const Span& span : spans) pieces += ceil_div(span.size, kPiece), size += span.size;
  std::atomic<bool> holds{true};
  team.share(pieces, 4 * size, [&](Index piece, int) {
    const Span* span = spans.data();
    for (; piece >= ceil_div(span->size, kPiece); ++span) piece -= ceil_div(span->size, kPiece);
    const Index at = piece * kPiece;
    if (!(probe<false>(span->data + at, std::min(kPiece, span->size - at)) < 1)) holds = false;
  });
  return holds;
}

inline bool all_finite(const std::vector<Span>& spans, int offered) {
  Index size = 0;
  for (const Span& span : spans) size += span.size;
  bool holds = true;
  Team::assemble(Team::threads_for(16 * size, offered), Subnormals::flushed, [&](Team& team) { holds = all_finite(team, spans); });
  return holds;
}

}  // namespace trainer::TRAINER_ISA
