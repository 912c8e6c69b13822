// What pooling and convolution share: channels-last images, and the window that slides over them.
#pragma once

#include "microkernel.h"
#include "operator.h"

namespace trainer::TRAINER_ISA {

// The numbers from `begin` up to, but without, `end`.
struct Interval {
  Index begin, end;

  Index size() const { return std::max<Index>(end - begin, 0); }
  Interval within(Interval other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
};

// The i for which `start + i * step` lies from 0 up to, but without, `size`.
inline Interval steps_inside(Index start, Index step, Index size) {
  return {start < 0 ? ceil_div(-start, step) : 0, start < size ? ceil_div(size - start, step) : 0};
}

// The sizes of a view (N, C, H, W) that is dense in the order N, H, W, C.
struct Images {
  Index batch, channels, height, width;

  explicit Images(const View& view, DType dtype = DType::float32) {
    expect(view && view.rank() == 4 && view.dtype == dtype, "images need four axes and the right type");
    batch = view.sizes[0];
    channels = view.sizes[1];
    height = view.sizes[2];
    width = view.sizes[3];
    Index expected = 1;
    for (int axis : {1, 3, 2, 0}) {
      expect(view.sizes[axis] == 1 || view.strides[axis] == expected, "images must be dense with their channels last");
      expected *= view.sizes[axis];
    }
  }

  Index pixels() const { return batch * height * width; }
  Index offset(Index n, Index h, Index w) const { return ((n * height + h) * width + w) * channels; }
};

// How a window slides along one axis. A tap is one of its `kernel` places.
struct WindowAxis {
  Index kernel, stride, padding, dilation;

  void check() const {
    constexpr Index kMost = 1 << 30;
    expect(std::min({kernel, stride, dilation}) > 0 && padding >= 0, "a window is empty, or does not move forwards");
    expect(std::max({kernel, stride, padding, dilation}) < kMost, "a window is too large");
  }

  Index span() const { return (kernel - 1) * dilation + 1; }
  Index input(Index output, Index tap) const { return output * stride - padding + tap * dilation; }

  // These two leave out what falls on the padding.
  Interval taps_of(Index output, Index inputs) const {
    return steps_inside(input(output, 0), dilation, inputs).within({0, kernel});
  }
  Interval outputs_of(Index tap, Index inputs) const { return steps_inside(input(0, tap), stride, inputs); }
};

}  // namespace trainer::TRAINER_ISA
