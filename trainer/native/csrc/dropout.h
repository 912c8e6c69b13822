// Dropout's mask is a hash of (seed, step, layer, row, sample), so nothing is stored or shared.
#pragma once

#include "functions.h"
#include "kernel.h"

namespace trainer::TRAINER_ISA {

template <class U>
TRAINER_INLINE U scramble(U x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

// The factors of one vector of samples.
class DropoutMask {
 public:
  DropoutMask(const Noise& noise, Index layer, double p, Index vector)
      : threshold_(splat(std::int32_t(std::lround(p * (1 << 24))))), kept_(splat(p < 1 ? float(1 / (1 - p)) : 0.f)) {
    std::uint64_t x = noise.seed;
    for (std::uint64_t part : {std::uint64_t(noise.step), std::uint64_t(layer), std::uint64_t(0)}) {
      x = (x ^ (x >> 31)) * 0x9e3779b97f4a7c15ull + part;
      x = (x ^ (x >> 29)) * 0xbf58476d1ce4e5b9ull;
    }
    rows_ = std::uint32_t(x >> 32);
    samples_ = scramble((Bits)lane_numbers<float>() + std::uint32_t((x ^ (x >> 29)) + noise.first_sample + vector * kLanes<float>));
  }

  // Calls `visit(i, the factors of row first + i)` for i below `count`.
  template <class F>
  TRAINER_INLINE void each(Index first, Index count, F visit) const {
    for (Index top = 0; top < count; top += kLanes<float>) {
      std::uint32_t rows[kLanes<float>];
      store(rows, scramble((Bits)lane_numbers<float>() + std::uint32_t(first + top + rows_)));
      for (Index i = 0; i < std::min(kLanes<float>, count - top); ++i)
        visit(top + i, (Mask<float>)(scramble(samples_ + rows[i]) >> 8) < threshold_ ? Floats{} : kept_);
    }
  }

 private:
  using Bits = Vec<std::uint32_t>;
  Mask<float> threshold_;
  Floats kept_;
  Bits samples_;
  std::uint32_t rows_;
};

struct Dropout final : Kernel<float> {
  explicit Dropout(const Operation& operation) : Kernel(operation) { work *= 2; }

  void run(const Frame<float>& frame, Piece piece, float*) const override {
    const Range rows = piece.of(op.writes[0].count);
    for (Index v = piece.first; v < piece.last; ++v) {
      const Floats* x = frame.at(v, op.reads[0]) + rows.begin;
      Floats* y = frame.at(v, op.writes[0]) + rows.begin;
      DropoutMask(frame.noise, op.index, op.a, v).each(rows.begin, rows.size(), [&](Index i, Floats by) { y[i] = x[i] * by; });
    }
  }
};

inline void dropout_mask(const Noise& noise, Index layer, double p, Index samples, Index rows, float* out) {
  for (Index first = 0; first < samples; first += kLanes<float>)
    DropoutMask(noise, layer, p, first / kLanes<float>).each(0, rows, [&](Index row, Floats by) {
      for (Index i = 0; i < std::min(kLanes<float>, samples - first); ++i) out[(first + i) * rows + row] = by[i];
    });
}

}  // namespace trainer::TRAINER_ISA
