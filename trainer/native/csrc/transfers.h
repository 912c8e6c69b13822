// Kernels that move numbers: into the arena, out of it and within it.
#pragma once

#include "kernel.h"

namespace trainer::TRAINER_ISA {

constexpr float kLargestWhole = 1 << 24;  // up to which a float holds every whole number

// Lane i of `to[f]` becomes `from[i][f]`.
template <class T>
TRAINER_INLINE void into_lanes(const T* const* from, Range features, Vec<T>* to) {
  constexpr Index lanes = kLanes<T>;
  if (features.size() < lanes) {
    for (Index f = features.begin; f < features.end; ++f)
      for (Index i = 0; i < lanes; ++i) reinterpret_cast<T*>(to + f)[i] = from[i][f];
    return;
  }
  for (Index next = features.begin; next < features.end; next += lanes) {
    const Index f = std::min(next, features.end - lanes);  // the last square overlaps, never overruns
    Vec<T> square[lanes];
#pragma GCC unroll 16
    for (Index i = 0; i < lanes; ++i) square[i] = load(from[i] + f);
    transpose<T>(square);
#pragma GCC unroll 16
    for (Index i = 0; i < lanes; ++i) to[f + i] = square[i];
  }
}

// Calls `put(lane, feature, values, how many are left)` for the first `live` lanes of `from`.
template <class T, class F>
TRAINER_INLINE void out_of_lanes(const Vec<T>* from, Range features, Index live, F put) {
  constexpr Index lanes = kLanes<T>;
  for (Index f = features.begin; f < features.end; f += lanes) {
    const Index left = features.end - f;
    Vec<T> square[lanes];
#pragma GCC unroll 16
    for (Index i = 0; i < lanes; ++i) square[i] = from[f + std::min(i, left - 1)];
    transpose<T>(square);
    for (Index i = 0; i < live; ++i) put(i, f, square[i], left);
  }
}

template <class T>
struct Gather final : Kernel<T> {
  using Kernel<T>::op;
  explicit Gather(const Operation& operation) : Kernel<T>(operation) { this->work *= 6; }

  void run(const Frame<T>& frame, Piece piece, T*) const override {
    const Source& source = frame.batch.sources[op.source];
    // Whole samples for each part, if there are enough, since their rows lie anywhere in memory.
    const bool by_sample = piece.last - piece.first >= piece.parts;
    const Range vectors = (by_sample ? piece : Piece{}).of(piece.last - piece.first);
    const Range features = (by_sample ? Piece{} : piece).of(source.width, kLanes<T>);
    for (Index v = piece.first + vectors.begin; v < piece.first + vectors.end; ++v) {
      Vec<T>* to = frame.at(v, op.writes[0]);
      auto convert = [&](auto* data) {
        for (Index i = 0; i < kLanes<T>; ++i)
          for (Index f = features.begin, start = source.start(frame.row(v, i)); f < features.end; ++f) {
            const T value = reinterpret_cast<T*>(to + f)[i] = T(data[start + f]);
            if (std::abs(value) >= kLargestWhole) frame.has_fault = true;
          }
      };
      switch (source.type) {
        case Type::int64: convert(static_cast<const std::int64_t*>(source.data)); break;
        case Type::int32: convert(static_cast<const std::int32_t*>(source.data)); break;
        case Type::uint8: convert(static_cast<const std::uint8_t*>(source.data)); break;
        case Type::floating:
          const T* from[kLanes<T>];
          for (Index i = 0; i < kLanes<T>; ++i) from[i] = static_cast<const T*>(source.data) + source.start(frame.row(v, i));
          into_lanes(from, features, to);
      }
    }
  }
};

template <class T>
void scatter(const Frame<T>& frame, Piece piece, Rows rows, T* out) {
  for (Index v = piece.first; v < piece.last; ++v)
    out_of_lanes<T>(frame.at(v, rows), piece.of(rows.count, kLanes<T>), frame.live(v),
                    [&](Index lane, Index f, Vec<T> values, Index left) {
                      store_up_to(out + (frame.batch.first + v * kLanes<T> + lane) * rows.count + f, values, left);
                    });
}

template <class T>
struct Scatter final : Kernel<T> {
  using Kernel<T>::op;
  explicit Scatter(const Operation& operation) : Kernel<T>(operation) { this->work *= 4; }
  void run(const Frame<T>& frame, Piece piece, T*) const override {
    scatter(frame, piece, op.reads[0], frame.results[op.source]);
  }
};

struct Spread final : Kernel<float> {
  using Kernel::Kernel;
  void run(const Frame<float>& frame, Piece piece, float*) const override {
    const Range rows = piece.of(op.writes[0].count);
    const float* from = frame.at(op.tensors[0]);
    for (Index v = piece.first; v < piece.last; ++v) {
      Vec<float>* to = frame.at(v, op.writes[0]);
      for (Index i = rows.begin; i < rows.end; ++i) to[i] = splat(from[i]);
    }
  }
};

// Lane i is the sum over the samples of `term(vector, i)`, for i below `count`.
template <class T, class F>
TRAINER_INLINE Vec<T> sums_across(const Frame<T>& frame, Index count, F term) {
  Vec<T> sums[kLanes<T>] = {};
  for (Index v = 0; v < frame.vectors(); ++v) {
    const Mask<T> is_live = frame.is_live(v);
#pragma GCC unroll 16
    for (Index i = 0; i < kLanes<T>; ++i) sums[i] += is_live ? term(v, std::min(i, count - 1)) : Vec<T>{};
  }
  return totals<T>(sums);
}

// Writes or adds up to a vector of results, as the operation and the frame say.
template <class T>
TRAINER_INLINE void deposit(T* to, Vec<T> values, Index count, bool adds) {
  store_up_to(to, adds ? load_up_to(to, count) + values : values, count);
}

template <class T>
struct Collect final : Kernel<T> {
  using Kernel<T>::op;
  explicit Collect(const Operation& operation, bool is_gradient = true) : Kernel<T>(operation), is_gradient(is_gradient) {}

  void run(const Frame<T>& frame, Piece piece, T*) const override {
    const Range rows = piece.of(op.reads[0].count, kLanes<T>);
    for (Index top = rows.begin; top < rows.end; top += kLanes<T>) {
      const Vec<T> sums = sums_across(frame, rows.end - top, [&](Index v, Index i) { return frame.at(v, op.reads[0])[top + i]; });
      deposit(frame.at(op.tensors[0]) + top, sums, rows.end - top, op.adds || (is_gradient && frame.adds));
    }
  }
  bool is_gradient;
};

class Mix final : public Kernel<float> {
 public:
  explicit Mix(const Operation& operation) : Kernel(operation) {
    const Windows& w = op.windows;
    work = 3 * (w.sources.size() + op.writes[0].count);
    // Consecutive rows whose windows are those of the row before, moved on by one, are done together.
    for (Index row = 0; row < op.writes[0].count; ++row) {
      const Index at = w.starts[row], size = w.starts[row + 1] - at;
      bool follows = row > 0 && size == at - w.starts[row - 1] && row - runs_.back() < kLongest;
      for (Index e = at; follows && e < at + size; ++e)
        follows = w.sources[e] == w.sources[e - size] + 1 && (w.factors.empty() || w.factors[e] == w.factors[e - size]);
      if (!follows) runs_.push_back(row);
    }
    runs_.push_back(op.writes[0].count);
  }

  void run(const Frame<float>& frame, Piece piece, float*) const override {
    const Windows& w = op.windows;
    const Range runs = piece.of(runs_.size() - 1);
    for (Index v = piece.first; v < piece.last; ++v) {
      const Vec<float>* slab = frame.at(v, Rows{});
      for (Index run = runs.begin; run < runs.end; ++run) {
        const Index row = runs_[run], count = runs_[run + 1] - row, begin = w.starts[row], end = w.starts[row + 1];
        Vec<float>* to = frame.at(v, op.writes[0]) + row;
        auto factor = [&](Index e) { return splat(w.factors.empty() ? 1.f : w.factors[e]); };
        if (count == 1 || begin == end) {
          Vec<float> sum{};
          for (Index e = begin; e < end; ++e) sum = multiply_add(slab[w.sources[e]], factor(e), sum);
          for (Index i = 0; i < count; ++i) to[i] = sum;
          continue;
        }
        for (Index e = begin; e < end; ++e) {
          const Vec<float>*from = slab + w.sources[e], by = factor(e);
          if (e == begin)
            for (Index i = 0; i < count; ++i) to[i] = from[i] * by;
          else
            for (Index i = 0; i < count; ++i) to[i] = multiply_add(from[i], by, to[i]);
        }
      }
    }
  }

 private:
  static constexpr Index kLongest = 128;
  std::vector<std::int32_t> runs_;
};

struct Embed final : Kernel<float> {
  explicit Embed(const Operation& operation) : Kernel(operation) { work *= 4; }

  void run(const Frame<float>& frame, Piece piece, float*) const override {
    const Range positions = piece.of(op.positions);
    const float* table = frame.at(op.tensors[0]);
    for (Index v = piece.first; v < piece.last; ++v)
      for (Index p = positions.begin; p < positions.end; ++p) {
        const float *from[kLanes<float>], *indices = reinterpret_cast<float*>(frame.at(v, op.reads[0]) + p);
        for (Index i = 0; i < kLanes<float>; ++i) {
          const bool is_valid = indices[i] >= 0 && indices[i] < op.inputs;
          if (!is_valid && i < frame.live(v)) frame.has_fault = true;
          from[i] = table + (is_valid ? Index(indices[i]) : 0) * op.outputs;
        }
        into_lanes(from, {0, op.outputs}, frame.at(v, op.writes[0]) + p * op.outputs);
      }
  }
};

struct EmbedBack final : Kernel<float> {
  explicit EmbedBack(const Operation& operation) : Kernel(operation) { work *= 6; }

  void run(const Frame<float>& frame, Piece piece, float*) const override {
    const Range features = piece.of(op.outputs, 16);
    float* table = frame.at(op.tensors[0]);
    for (Index v = piece.first; v < piece.last && features.size(); ++v)
      for (Index p = 0; p < op.positions; ++p) {
        const float* indices = reinterpret_cast<float*>(frame.at(v, op.reads[0]) + p);
        out_of_lanes<float>(frame.at(v, op.reads[1]) + p * op.outputs, features, frame.live(v),
                            [&](Index lane, Index f, Vec<float> values, Index left) {
                              const float row = indices[lane];
                              if (row >= 0 && row < op.inputs && Index(row) != op.index)
                                deposit(table + Index(row) * op.outputs + f, values, left, true);
                            });
      }
  }
};

}  // namespace trainer::TRAINER_ISA
