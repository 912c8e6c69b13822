// Kernels that slide a window over each channel alone: depthwise convolution and max pooling.
#pragma once

#include "functions.h"
#include "transfers.h"

namespace trainer::TRAINER_ISA {

// Calls `visit(vector, position, first channel, how many)`. How many is a constant, so that sums stay in registers.
template <Index Width, class F>
TRAINER_INLINE void by_channels(const Operation& op, Piece piece, F visit) {
  const Range positions = piece.of(op.positions);
  for (Index v = piece.first; v < piece.last; ++v)
    for (Index p = positions.begin; p < positions.end; ++p) {
      Index c = 0;
      for (; c + Width <= op.groups; c += Width) visit(v, p, c, std::integral_constant<Index, Width>{});
      for (; c < op.groups; ++c) visit(v, p, c, std::integral_constant<Index, 1>{});
    }
}

struct WindowKernel : Kernel<float> {
  explicit WindowKernel(const Operation& operation) : Kernel(operation) { work += 3 * op.windows.sources.size() * op.groups; }
};

struct Depthwise final : WindowKernel {
  using WindowKernel::WindowKernel;
  void run(const Frame<float>& frame, Piece piece, float*) const override {
    const Windows& w = op.windows;
    const float *weight = frame.at(op.tensors[0]), *bias = frame.at(op.tensor(1));
    by_channels<8>(op, piece, [&](Index v, Index p, Index c, auto count) {
      Floats sums[count()];
      for (Index i = 0; i < count; ++i) sums[i] = splat(bias ? bias[c + i] : 0.f);
      for (Index e = w.starts[p]; e < w.starts[p + 1]; ++e) {
        const Floats* x = frame.at(v, op.reads[0]) + w.sources[e] * op.groups + c;
        const float* by = weight + c * op.group_stride + w.taps[e] * op.tap_stride;
        for (Index i = 0; i < count; ++i) sums[i] = multiply_add(x[i], splat(by[i * op.group_stride]), sums[i]);
      }
      for (Index i = 0; i < count; ++i) frame.at(v, op.writes[0])[p * op.groups + c + i] = sums[i];
    });
  }
};

class DepthwiseGradient final : public WindowKernel {
 public:
  explicit DepthwiseGradient(const Operation& operation) : WindowKernel(operation) {
    scratch = 2 * (op.taps + 1) * kChannels * kLanes<float>;
  }

  void run(const Frame<float>& frame, Piece piece, float* memory) const override {
    const Windows& w = op.windows;
    const Range channels = piece.of(op.groups, 4);
    const Index size = (op.taps + 1) * kChannels;  // [tap, and one for the bias][channel]
    Floats *sums = reinterpret_cast<Floats*>(memory), *all = sums + size, *bias = sums + op.taps * kChannels;
    for (Index c = channels.begin; c < channels.end; c += kChannels) {
      const Index count = std::min(kChannels, channels.end - c);
      std::fill_n(all, size, Floats{});
      for (Index v = piece.first; v < piece.last; ++v) {
        std::fill_n(sums, size, Floats{});
        for (Index p = 0; p < op.positions; ++p) {
          const Floats* dy = frame.at(v, op.reads[1]) + p * op.groups + c;
          for (Index i = 0; i < count; ++i) bias[i] += dy[i];
          for (Index e = w.starts[p]; e < w.starts[p + 1]; ++e) {
            const Floats* x = frame.at(v, op.reads[0]) + w.sources[e] * op.groups + c;
            Floats* to = sums + w.taps[e] * kChannels;
            for (Index i = 0; i < count; ++i) to[i] = multiply_add(x[i], dy[i], to[i]);
          }
        }
        for (Index i = 0; i < size; ++i) all[i] += frame.is_live(v) ? sums[i] : Floats{};
      }
      for (Index tap = 0; tap < op.taps + bool(op.tensor(1)); ++tap)
        for (Index i = 0; i < count; ++i) {
          float& to = tap < op.taps ? frame.at(op.tensors[0])[(c + i) * op.group_stride + tap * op.tap_stride]
                                    : frame.at(op.tensors[1])[c + i];
          to = (op.adds || frame.adds ? to : 0) + total(all[tap * kChannels + i]);
        }
    }
  }

 private:
  static constexpr Index kChannels = 16;
};

// As in torch, the first of equal values wins, and a NaN beats any. With a weight, it is their products that compete.
struct MaxPool final : WindowKernel {
  using WindowKernel::WindowKernel;
  void run(const Frame<float>& frame, Piece piece, float*) const override {
    const Windows& w = op.windows;
    const float* weight = frame.at(op.tensors[0]);
    by_channels<4>(op, piece, [&](Index v, Index p, Index c, auto count) {
      const Floats* x = frame.at(v, op.reads[0]) + c;
      Floats best[count()], winner[count()], sign[count()];
      for (Index i = 0; i < count; ++i) sign[i] = splat(weight ? float((weight[c + i] > 0) - (weight[c + i] < 0)) : 1.f);
      for (Index i = 0, e = w.starts[p]; i < count; ++i) best[i] = x[w.sources[e] * op.groups + i], winner[i] = splat(float(w.taps[e]));
      for (Index e = w.starts[p] + 1; e < w.starts[p + 1]; ++e)
        for (Index i = 0; i < count; ++i) {
          const Floats value = x[w.sources[e] * op.groups + i];
          const Mask<float> wins = (value * sign[i] > best[i] * sign[i]) | (value != value);
          best[i] = wins ? value : best[i], winner[i] = wins ? splat(float(w.taps[e])) : winner[i];
        }
      for (Index i = 0, row = p * op.groups + c; i < count; ++i)
        frame.at(v, op.writes[0])[row + i] = best[i], frame.at(v, op.writes[1])[row + i] = winner[i];
    });
  }
};

struct MaxPoolBack final : WindowKernel {
  using WindowKernel::WindowKernel;
  void run(const Frame<float>& frame, Piece piece, float*) const override {
    const Windows& w = op.windows;
    by_channels<8>(op, piece, [&](Index v, Index p, Index c, auto count) {
      Floats sums[count()] = {};
      for (Index e = w.starts[p]; e < w.starts[p + 1]; ++e) {
        const Index row = w.sources[e] * op.groups + c;
        const Floats *dy = frame.at(v, op.reads[0]) + row, *winner = frame.at(v, op.reads[1]) + row;
        for (Index i = 0; i < count; ++i) sums[i] += winner[i] == float(w.taps[e]) ? dy[i] : Floats{};
      }
      for (Index i = 0; i < count; ++i) frame.at(v, op.writes[0])[p * op.groups + c + i] = sums[i];
    });
  }
};

}  // namespace trainer::TRAINER_ISA
