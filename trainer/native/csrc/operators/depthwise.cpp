// Convolutions in which each channel is a group of its own, with the vectors along the channels.
#include "convolution.h"

namespace trainer::TRAINER_ISA {
namespace {

constexpr Index kBoxPixels = 1024;

// The packed weight is [slot][channel], and each tap is a run of one term, with `a` in the source and `b` in the weight.
Index list_taps(const Stencil::Taps& taps, Index channels, Run* list) {
  Run* end = list;
  taps.for_each([&](Index offset, Index slot) { *end++ = {offset, slot * channels, 1}; });
  return end - list;
}

// Each multiply-add here needs a load of its own, so it takes longer than one in a tile.
Index work_of(const Convolution& shape) { return 3 * shape.work(); }

class Depthwise final : public Operator {
 public:
  Depthwise(const Instruction& instruction, const Convolution& shape, Direction direction)
      : instruction_(instruction),
        stencil_(shape, direction),
        channels_(shape.groups),
        packer_(instruction.reads[1], stencil_, Direction::forwards, 1, channels_),
        weight_start_(floats_for<Run>(shape.taps())) {
    work = work_of(shape);
    scratch = weight_start_ + packer_.panel_size();
  }

  void run(const Context& context) const override {
    const Boxes boxes(stencil_.target, kBoxPixels, work < Team::kWorthSharing ? 1 : context.team.size());
    context.team.share(boxes.size(), work, [&](Index task, int thread) {
      Run* list = reinterpret_cast<Run*>(context.scratch(thread));
      float* weight = context.scratch(thread) + weight_start_;
      packer_.pack(context.data(instruction_.reads[1]), channels_, weight);
      stencil_.for_each_grid(boxes[task], [&](Grid grid, const Stencil::Taps& taps) {
        grid.straighten(4);
        const Line line{grid.line(), list, list_taps(taps, channels_, list), weight, context.data(instruction_.reads[2])};
        const float* from = context.data(instruction_.reads[0]);
        float* to = context.data(instruction_.writes[0]);
        grid.for_each_line([&](Index source, Index target) {
          convolve<8>(line, from + (line.tap_count ? source : 0), to + target, line.axis.count);
        });
      });
    });
  }

 private:
  struct Line {
    Grid::Axis axis;
    const Run* taps;
    Index tap_count;
    const float *weight, *bias;
  };

  // Makes R pixels at a time, and leaves the rest to smaller R.
  template <int R>
  __attribute__((flatten)) void convolve(const Line line, const float* source, float* target, Index count) const {
    const Index source_step = line.axis.source_step, target_step = line.axis.target_step;
    for (; count >= R; count -= R, source += R * source_step, target += R * target_step)
      for_each_vector(channels_, [&](Index c, auto lanes) {
        Floats sums[R];
        const Floats start = line.bias ? lanes.read(line.bias + c) : Floats{};
        for (int r = 0; r < R; ++r) sums[r] = start;
        for (const Run* tap = line.taps; tap != line.taps + line.tap_count; ++tap) {
          const Floats weight = lanes.read(line.weight + tap->b + c);
          const float* from = source + tap->a + c;
          for (int r = 0; r < R; ++r) sums[r] = multiply_add(lanes.read(from + r * source_step), weight, sums[r]);
        }
        for (int r = 0; r < R; ++r) lanes.write(target + r * target_step + c, sums[r]);
      });
    if constexpr (R > 1) convolve<R / 2>(line, source, target, count);
  }

  const Instruction& instruction_;
  const Stencil stencil_;
  const Index channels_;
  const WeightPacker packer_;
  const Index weight_start_;  // in a thread's scratch, which begins with the taps
};

// Each part of the pixels has its own sums, which are then added up in order. The parts follow from the shapes alone.
class DepthwiseWeightGradient final : public Operator {
 public:
  DepthwiseWeightGradient(const Instruction& instruction, const Convolution& shape)
      : instruction_(instruction),
        stencil_(shape, Direction::forwards),
        channels_(shape.groups),
        packer_(instruction.writes[0], stencil_, Direction::forwards, 1, channels_),
        sums_size_(round_up(packer_.panel_size(), 16)),
        parts_(count_parts(shape.y.pixels())),
        boxes_(shape.y, kBoxPixels / 4, parts_) {
    work = work_of(shape);
    scratch = floats_for<Run>(shape.taps());
    shared = parts_ * sums_size_;
  }

  void run(const Context& context) const override {
    context.team.share(parts_, work, [&](Index part, int thread) {
      float* sums = context.shared + part * sums_size_;
      std::fill_n(sums, sums_size_, 0.f);
      const Interval own = share_of(boxes_.size(), part, parts_);
      Run* list = reinterpret_cast<Run*>(context.scratch(thread));
      for (Index at = own.begin; at < own.end; ++at) add_box(context, boxes_[at], list, sums);
    });
    float* sums = context.shared;
    for (Index part = 1; part < parts_; ++part)
      for (Index i = 0; i < sums_size_; i += kLanes<float>) store(sums + i, load(sums + i) + load(sums + part * sums_size_ + i));
    packer_.unpack(sums, channels_, context.data(instruction_.writes[0]));
  }

 private:
  static constexpr int kMostTaps = 9;  // whose sums are in registers together

  static Index count_parts(Index pixels) {
    Index parts = pixels < 64 ? 1 : 2;
    while (parts < 16 && parts * 512 <= pixels) parts *= 2;
    return parts;
  }

  void add_box(const Context& context, const Box& box, Run* list, float* sums) const {
    const float *dy = context.data(instruction_.reads[0]), *x = context.data(instruction_.reads[1]);
    stencil_.for_each_grid(box, [&](Grid grid, const Stencil::Taps& taps) {
      grid.straighten(kLongLine);
      const Index count = list_taps(taps, channels_, list), groups = ceil_div(count, kMostTaps);
      for (Index group = 0; group < groups; ++group) {
        const Interval own = share_of(count, group, groups);
        add_taps<kMostTaps>(grid, x, dy, list + own.begin, own.size(), sums);
      }
    });
  }

  template <int T>
  void add_taps(const Grid& grid, const float* x, const float* dy, const Run* taps, Index count, float* totals) const {
    if constexpr (T > 1)
      if (count < T) return add_taps<T - 1>(grid, x, dy, taps, count, totals);
    const Grid::Axis line = grid.line();
    grid.for_each_line([&](Index source, Index target) __attribute__((always_inline)) {
      for_each_vector(channels_, [&](Index c, auto lanes) __attribute__((always_inline)) {
        Floats sums[T] = {};
        for (Index at = 0; at < line.count; ++at) {
          const Floats gradient = lanes.read(dy + target + at * line.target_step + c);
          const float* from = x + source + at * line.source_step + c;
          for (int t = 0; t < T; ++t) sums[t] = multiply_add(lanes.read(from + taps[t].a), gradient, sums[t]);
        }
        for (int t = 0; t < T; ++t) lanes.write(totals + taps[t].b + c, lanes.read(totals + taps[t].b + c) + sums[t]);
      });
    });
  }

  const Instruction& instruction_;
  const Stencil stencil_;
  const Index channels_;
  const WeightPacker packer_;
  const Index sums_size_, parts_;
  const Boxes boxes_;
};

}  // namespace

std::unique_ptr<Operator> make_depthwise(const Instruction& instruction, const Convolution& shape, Direction direction) {
  return std::make_unique<Depthwise>(instruction, shape, direction);
}

std::unique_ptr<Operator> make_depthwise_weight_gradient(const Instruction& instruction, const Convolution& shape) {
  return std::make_unique<DepthwiseWeightGradient>(instruction, shape);
}

}  // namespace trainer::TRAINER_ISA
