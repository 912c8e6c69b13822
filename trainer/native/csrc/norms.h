// Layer, RMS and group norm, which work within a sample, and batch norm, which works across them.
#pragma once

#include "functions.h"
#include "transfers.h"

namespace trainer::TRAINER_ISA {

// What is normalised together: `outputs` adjacent channels, at each position.
class NormGroup {
 public:
  NormGroup(const Operation& op, Index index)
      : positions_(op.positions), width_(op.outputs), stride_(op.groups * op.outputs),
        channel_(index % op.groups * width_), first_(index / op.groups * positions_ * stride_) {}

  // Both call `visit(row, channel)`.
  template <class F>
  TRAINER_INLINE Floats mean(F visit) const {
    Floats sum{};
    for (Index p = 0, row = first_; p < positions_; ++p, row += stride_)
      sum += sum_of(width_, [&](Index j) { return visit(row + channel_ + j, channel_ + j); });
    return sum / float(positions_ * width_);
  }
  template <class F>
  TRAINER_INLINE void each(F visit) const {
    for (Index p = 0, row = first_; p < positions_; ++p, row += stride_)
      for (Index c = channel_; c < channel_ + width_; ++c) visit(row + c, c);
  }

 private:
  Index positions_, width_, stride_, channel_, first_;
};

struct Norm final : Kernel<float> {
  using Kernel::Kernel;
  void run(const Frame<float>& frame, Piece piece, float*) const override {
    const Range groups = piece.of(op.repeats * op.groups);
    const float *weight = frame.at(op.tensor(0)), *bias = frame.at(op.tensor(1));
    for (Index v = piece.first; v < piece.last; ++v) {
      const Floats* x = frame.at(v, op.reads[0]);
      Floats *y = frame.at(v, op.writes[0]), *standard = frame.at(v, op.writes[1]);
      for (Index g = groups.begin; g < groups.end; ++g) {
        const NormGroup group(op, g);
        const Floats mean = op.centres ? group.mean([&](Index i, Index) { return x[i]; }) : Floats{};
        const Floats variance = group.mean([&](Index i, Index) { return (x[i] - mean) * (x[i] - mean); });
        const Floats scale = frame.at(v, op.writes[2])[g] = 1 / square_root(variance + float(op.a));
        group.each([&](Index i, Index c) {
          const Floats value = standard[i] = (x[i] - mean) * scale;
          y[i] = multiply_add(value, splat(weight ? weight[c] : 1.f), splat(bias ? bias[c] : 0.f));
        });
      }
    }
  }
};

struct NormBack final : Kernel<float> {
  using Kernel::Kernel;
  void run(const Frame<float>& frame, Piece piece, float*) const override {
    const Range groups = piece.of(op.repeats * op.groups);
    const float* weight = frame.at(op.tensor(0));
    for (Index v = piece.first; v < piece.last; ++v) {
      const Floats *dy = frame.at(v, op.reads[0]), *standard = frame.at(v, op.reads[1]);
      Floats* dx = frame.at(v, op.writes[0]);
      auto slope = [&](Index i, Index c) { return weight ? dy[i] * weight[c] : dy[i]; };
      for (Index g = groups.begin; g < groups.end; ++g) {
        const NormGroup group(op, g);
        const Floats mean = op.centres ? group.mean(slope) : Floats{}, scale = frame.at(v, op.reads[2])[g];
        const Floats along = -group.mean([&](Index i, Index c) { return slope(i, c) * standard[i]; });
        group.each([&](Index i, Index c) { dx[i] = multiply_add(standard[i], along, slope(i, c) - mean) * scale; });
      }
    }
  }
};

// Batch norm's kernels work on [position][channel], and `a` is its epsilon.
inline float inverse_deviation(const Operation& op, float variance) { return 1 / std::sqrt(variance + float(op.a)); }

// Two sums over the positions for each channel, a block of positions at a time, so that they are rounded less.
// `add(row, first row of the block, channel, one, other)` adds a term, and `end(positions, channel, one, other)` takes a block's.
template <class Add, class End>
TRAINER_INLINE void sum_blocks(const Operation& op, Range channels, float* scratch, Add add, End end) {
  constexpr Index kPositions = 64, kAtOnce = 4;
  Floats* sums = reinterpret_cast<Floats*>(scratch);
  const Index width = op.groups;
  for (Index first = 0; first < op.positions; first += kPositions) {
    const Index last = std::min(op.positions, first + kPositions);
    for (Index p = first; p < last; p += kAtOnce)
      for (Index c = channels.begin; c < channels.end; ++c) {
        Floats one = p > first ? sums[2 * c] : Floats{}, other = p > first ? sums[2 * c + 1] : Floats{};
        if (p + kAtOnce < last) {
#pragma GCC unroll 4
          for (Index i = 0; i < kAtOnce; ++i) add((p + i) * width + c, first * width + c, c, one, other);
          sums[2 * c] = one, sums[2 * c + 1] = other;
        } else {
          for (Index i = p; i < last; ++i) add(i * width + c, first * width + c, c, one, other);
          end(Range{first, last}, c, one, other);
        }
      }
  }
}

struct ChannelSums final : Kernel<float> {
  explicit ChannelSums(const Operation& operation) : Kernel(operation) { scratch = 2 * op.groups * kLanes<float>; }
  void run(const Frame<float>& frame, Piece piece, float* memory) const override {
    const Range channels = piece.of(op.groups, 2);
    const float *mean = frame.at(op.tensor(0)), *variance = frame.at(op.tensor(1));
    for (Index v = piece.first; v < piece.last; ++v) {
      const Floats *dy = frame.at(v, op.reads[0]), *x = frame.at(v, op.reads[1]);
      Floats *products = frame.at(v, op.writes[0]), *sums = products + op.groups;
      auto add = [=](Index i, Index, Index c, Floats& product, Floats& sum) {
        product = multiply_add(dy[i], x[i] - (mean ? mean[c] : 0.f), product), sum += dy[i];
      };
      sum_blocks(op, channels, memory, add, [=](Range positions, Index c, Floats product, Floats sum) {
        products[c] = positions.begin ? products[c] + product : product;
        sums[c] = positions.begin ? sums[c] + sum : sum;
      });
    }
    for (Index c = channels.begin; variance && c < channels.end; ++c) memory[c] = inverse_deviation(op, variance[c]);
    for (Index v = piece.first; variance && v < piece.last; ++v)
      for (Index c = channels.begin; c < channels.end; ++c) frame.at(v, op.writes[0])[c] *= memory[c];
  }
};

struct Moments final : Kernel<float> {
  explicit Moments(const Operation& operation) : Kernel(operation) { scratch = 2 * op.groups * kLanes<float>; }
  void run(const Frame<float>& frame, Piece piece, float* memory) const override {
    for (Index v = piece.first; v < piece.last; ++v) {
      const Floats* x = frame.at(v, op.reads[0]);
      Floats *means = frame.at(v, op.writes[0]), *squares = means + op.groups;
      // A block is measured from its first value, and merged into those before it (Chan, Golub and LeVeque).
      auto add = [=](Index i, Index first, Index, Floats& sum, Floats& square) {
        const Floats distance = x[i] - x[first];
        sum += distance, square = multiply_add(distance, distance, square);
      };
      sum_blocks(op, piece.of(op.groups, 2), memory, add, [&](Range positions, Index c, Floats sum, Floats square) {
        const Floats distance = sum / float(positions.size());
        Floats mean = x[positions.begin * op.groups + c] + distance;
        square = at_least(multiply_add(-distance, sum, square), Floats{});
        if (positions.begin) {
          const Floats shift = mean - means[c], moved = shift * (float(positions.size()) / positions.end);
          mean = means[c] + moved;
          square = multiply_add(shift * moved, splat(float(positions.begin)), square) + squares[c];
        }
        means[c] = mean, squares[c] = square;
      });
    }
  }
};

// `b` is the momentum.
struct Statistics final : Kernel<float> {
  explicit Statistics(const Operation& operation) : Kernel(operation) { work *= 3; }
  void run(const Frame<float>& frame, Piece piece, float*) const override {
    const Range channels = piece.of(op.groups, 16);
    const float samples = frame.batch.count, values = samples * op.positions, momentum = op.b;
    for (Index top = channels.begin; top < channels.end; top += kLanes<float>) {
      const Index left = channels.end - top;
      auto at = [&](Index v, Index i) { return frame.at(v, op.reads[0])[top + i]; };
      const Floats mean = sums_across(frame, left, at) / samples;
      Floats squares = sums_across(frame, left, [&](Index v, Index i) { return (at(v, i) - mean[i]) * (at(v, i) - mean[i]); });
      if (op.positions > 1)
        squares = squares * float(op.positions) + sums_across(frame, left, [&](Index v, Index i) { return at(v, op.groups + i); });
      store_up_to(frame.at(op.tensors[0]) + top, mean, left);
      store_up_to(frame.at(op.tensors[1]) + top, squares / values, left);
      for (auto [place, fresh] : {std::pair{op.tensor(2), mean}, {op.tensor(3), squares / (values - 1)}})
        if (float* running = frame.at(place))
          store_up_to(running + top, load_up_to(running + top, left) * (1 - momentum) + fresh * momentum, left);
    }
  }
};

// Calls `visit(vector, first row of a position, channels)` for a piece.
template <class F>
TRAINER_INLINE void each_position(const Operation& op, Piece piece, F visit) {
  const bool by_position = op.positions >= piece.parts;
  const Range positions = (by_position ? piece : Piece{}).of(op.positions), channels = (by_position ? Piece{} : piece).of(op.groups);
  for (Index v = piece.first; v < piece.last; ++v)
    for (Index p = positions.begin; p < positions.end; ++p) visit(v, p * op.groups, channels);
}

// Fills `scales` with weight / deviation.
inline void channel_scales(const Operation& op, const Frame<float>& frame, float* scales) {
  const float *variance = frame.at(op.tensors[1]), *weight = frame.at(op.tensor(2));
  for (Index c = 0; c < op.groups; ++c) scales[c] = inverse_deviation(op, variance[c]);
  for (Index c = 0; weight && c < op.groups; ++c) scales[c] *= weight[c];
}

struct Standardise final : Kernel<float> {
  explicit Standardise(const Operation& operation) : Kernel(operation) { scratch = op.groups; }
  void run(const Frame<float>& frame, Piece piece, float* scales) const override {
    channel_scales(op, frame, scales);
    const float *mean = frame.at(op.tensors[0]), *bias = frame.at(op.tensor(3));
    const Floats floor = splat(op.function == Function::relu ? 0 : -kInfinity);
    const bool has_addend = bool(op.read(1));
    each_position(op, piece, [&](Index v, Index row, Range channels) {
      const Floats *x = frame.at(v, op.reads[0]) + row, *addend = frame.at(v, op.read(1)) + row;
      Floats* y = frame.at(v, op.writes[0]) + row;
      for (Index c = channels.begin; c < channels.end; ++c) {
        const Floats value = multiply_add(x[c] - mean[c], splat(scales[c]), splat(bias ? bias[c] : 0.f));
        y[c] = at_least(has_addend ? value + addend[c] : value, floor);
      }
    });
  }
};

struct StandardiseBack final : Kernel<float> {
  explicit StandardiseBack(const Operation& operation) : Kernel(operation) { scratch = 3 * op.groups; }
  void run(const Frame<float>& frame, Piece piece, float* scales) const override {
    channel_scales(op, frame, scales);
    const float *mean = frame.at(op.tensors[0]), *variance = frame.at(op.tensors[1]), *sums = frame.at(op.tensor(3));
    float *along = scales + op.groups, *shift = along + op.groups;
    const float values = float(frame.batch.count) * op.positions;
    for (Index c = 0; sums && c < op.groups; ++c)
      along[c] = -sums[c] * inverse_deviation(op, variance[c]) / values, shift[c] = sums[op.groups + c] / values;
    each_position(op, piece, [&](Index v, Index row, Range channels) {
      const Floats *dy = frame.at(v, op.reads[0]) + row, *x = frame.at(v, op.reads[1]) + row;
      Floats* dx = frame.at(v, op.writes[0]) + row;
      for (Index c = channels.begin; c < channels.end; ++c)
        dx[c] = (sums ? multiply_add(x[c] - mean[c], splat(along[c]), dy[c] - shift[c]) : dy[c]) * scales[c];
    });
  }
};

}  // namespace trainer::TRAINER_ISA
