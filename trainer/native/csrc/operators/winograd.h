// Winograd's method for a 3 by 3 convolution of stride 1 (Lavin and Gray, arXiv 1509.09308).
//
// The result is cut into patches of M by M pixels. A patch's inputs and the weights are each transformed to (M + 2)^2 points,
// at each of which the convolution is one matrix product over the channels. That takes 2.25 times fewer multiplications for
// M = 2, and 4 times fewer for M = 4. The transforms would spread a NaN and turn an infinity into one, so a result that is
// not finite is made again by the direct method.
#pragma once

#include "convolution.h"

namespace trainer::TRAINER_ISA::winograd {

template <int Rows, int Columns>
struct Coefficients {
  static constexpr int kRows = Rows, kColumns = Columns;
  double at[Rows][Columns];

  constexpr Coefficients<Columns, Rows> transposed() const {
    Coefficients<Columns, Rows> result{};
    for (int i = 0; i < Rows; ++i)
      for (int j = 0; j < Columns; ++j) result.at[j][i] = at[i][j];
    return result;
  }
};

template <int M>
struct Transforms;

// It interpolates at 0, 1, -1 and infinity.
template <>
struct Transforms<2> {
  static constexpr Coefficients<4, 4> inputs{{{-1, 0, 1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, -1, 0, 1}}};
  static constexpr Coefficients<4, 3> weights{{{-1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}}};
  static constexpr Coefficients<2, 4> outputs{{{1, 1, 1, 0}, {0, 1, -1, 1}}};
};

// It interpolates at 0, p, -p, q, -q and infinity. These p and q round much less than the usual 1 and 2.
template <>
struct Transforms<4> {
  static constexpr double p = 0.625, q = 1.5, pp = p * p, qq = q * q;
  static constexpr double at_p = 1 / (2 * pp * (pp - qq)), at_q = 1 / (2 * qq * (qq - pp));
  static constexpr Coefficients<6, 6> inputs{{{pp * qq, 0, -pp - qq, 0, 1, 0},
                                              {0, -p * qq, -qq, p, 1, 0},
                                              {0, p * qq, -qq, -p, 1, 0},
                                              {0, -q * pp, -pp, q, 1, 0},
                                              {0, q * pp, -pp, -q, 1, 0},
                                              {0, pp * qq, 0, -pp - qq, 0, 1}}};
  static constexpr Coefficients<6, 3> weights{{{1 / (pp * qq), 0, 0},
                                               {at_p, at_p * p, at_p * pp},
                                               {at_p, -at_p * p, at_p * pp},
                                               {at_q, at_q * q, at_q * qq},
                                               {at_q, -at_q * q, at_q * qq},
                                               {0, 0, 1}}};
  static constexpr Coefficients<4, 6> outputs{
      {{1, 1, 1, 1, 1, 0}, {0, p, -p, q, -q, 0}, {0, pp, pp, qq, qq, 0}, {0, p * pp, -p * pp, q * qq, -q * qq, 1}}};
};

// A gradient goes through a transform's transpose.
template <const auto& K>
inline constexpr auto kTransposed = K.transposed();

#define TRAINER_UNROLL(index, count) _Pragma("GCC unroll 6") for (int index = 0; index < count; ++index)

// Once it is unrolled, the compiler has decided every branch.
template <const auto& K>
TRAINER_INLINE Floats row_times(int row, const Floats* values) {
  Floats sum{};
  bool is_empty = true;
  TRAINER_UNROLL(back, K.kColumns) {
    const float factor = K.at[row][K.kColumns - 1 - back];
    const Floats value = values[K.kColumns - 1 - back];
    if (factor == 0) continue;
    sum = is_empty ? value * factor : factor == 1 ? sum + value : factor == -1 ? sum - value : multiply_add(value, splat(factor), sum);
    is_empty = false;
  }
  return sum;
}

// Writes K X K', where `read(place)` gives the square X. The places of both squares count along their rows.
template <const auto& K, class Read, class Write>
TRAINER_INLINE void transform(Read read, Write write) {
  Floats half[K.kRows][K.kColumns];
  TRAINER_UNROLL(j, K.kColumns) {
    Floats column[K.kColumns];
    TRAINER_UNROLL(i, K.kColumns) column[i] = read(i * K.kColumns + j);
    TRAINER_UNROLL(i, K.kRows) half[i][j] = row_times<K>(i, column);
  }
  TRAINER_UNROLL(i, K.kRows) TRAINER_UNROLL(j, K.kRows) write(i * K.kRows + j, row_times<K>(j, half[i]));
}

#undef TRAINER_UNROLL

// From one point's matrix of so many floats to the next. An odd number of cache lines spreads the points over the cache.
constexpr Index point_stride(Index floats) { return round_up(floats, 32) + 16; }

// The patches of M by M pixels that cover some images, in the order of their memory.
struct Patches {
  Patches(const Images& images, Index side)
      : side(side), down(ceil_div(images.height, side)), across(ceil_div(images.width, side)), count(images.batch * down * across) {}

  // Finds the N by N pixels that begin `top` rows above a patch and `left` columns to its left. Those that are not in the
  // images are at `outside`.
  template <int N, class T>
  TRAINER_INLINE void locate(Index patch, const Images& images, Index top, Index left, T* data, T* outside, T** pixels) const {
    const Index n = patch / (down * across), h = patch / across % down * side - top, w = patch % across * side - left;
    for (Index i = 0; i < N; ++i)
      for (Index j = 0; j < N; ++j) {
        const bool is_inside = std::size_t(h + i) < std::size_t(images.height) && std::size_t(w + j) < std::size_t(images.width);
        pixels[i * N + j] = is_inside ? data + images.offset(n, h + i, w + j) : outside;
      }
  }

  Index side, down, across, count;
};

// Transformed patches, as [point][block of channels][patch][channel in the block].
struct Points {
  Index width, patches, blocks;

  Index stride() const { return point_stride(blocks * patches * width); }
};

// Images that are read through a window around each patch, with zeros beyond their edges.
struct Source {
  const float* data;
  const Images& images;
  Index top, left;  // the padding
  const float* zeros;
};

// Transforms some channels of some patches. `to` is the place of the first of each at the first point.
template <const auto& K>
__attribute__((noinline)) void transform_patches(const Source& source, const Patches& patches, Interval own, Interval channels,
                                                 const Points& layout, float* to) {
  const Index stride = layout.stride(), width = layout.width;
  const float* pixels[K.kColumns * K.kColumns];
  for (Index patch = own.begin; patch < own.end; ++patch, to += width) {
    patches.locate<K.kColumns>(patch, source.images, source.top, source.left, source.data, source.zeros, pixels);
    float* block = to;
    for (Index first = channels.begin; first < channels.end; first += width, block += layout.patches * width)
      for (Index c = first, end = std::min(first + width, channels.end); c < end; c += kWidth) {
        float* at = block + c - first;
        transform<K>([&](int place) { return load(pixels[place] + c); }, [&](int, Floats value) { store(std::exchange(at, at + stride), value); });
      }
  }
}

// Remembers whether any value that it has seen was not finite.
class FiniteCheck {
 public:
  TRAINER_INLINE void see(Floats value) { found_ |= (Mask<float>)(value - value); }
  bool holds() const { return !any(found_); }

 private:
  Mask<float> found_{};
};

// Returns the side of the patches that would be fastest, or 0 for the direct method. `result` has the patches.
inline int best_side(const Convolution& shape, const Images& result) {
  for (const WindowAxis& axis : {shape.down, shape.across})
    if (axis.kernel != 3 || axis.stride != 1 || axis.dilation != 1 || axis.padding > 2) return 0;
  if (shape.groups > 1 || shape.inputs % kWidth || shape.outputs % kWidth || std::min(shape.inputs, shape.outputs) < 16) return 0;
  // Costs are multiply-adds for each pair of an input and an output channel. The direct method leaves out the padding.
  auto pairs = [](const WindowAxis& axis, Index inputs, Index outputs) {
    Index count = 0;
    for (Index tap = 0; tap < 3; ++tap) count += axis.outputs_of(tap, inputs).within({0, outputs}).size();
    return count;
  };
  double least = shape.y.batch * pairs(shape.down, shape.x.height, shape.y.height) * pairs(shape.across, shape.x.width, shape.y.width);
  int best = 0;
  for (int side : {2, 4}) {
    constexpr double kPerChannel = 14, kPerWeight = 12;  // what transforming a point costs
    const double for_patch = 1.1 + kPerChannel / shape.inputs + kPerChannel / shape.outputs;
    const double cost = (side + 2) * (side + 2) * (Patches(result, side).count * for_patch + kPerWeight);
    // For one small image torch's own result is so exact that the rounding of large patches would stand out.
    const bool is_exact_enough = side == 2 || result.batch > 1 || result.pixels() >= 1024;
    if (cost < least && is_exact_enough) least = cost, best = side;
  }
  return best;
}

}  // namespace trainer::TRAINER_ISA::winograd
