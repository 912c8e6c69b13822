// The gradient of a convolution's weight: for each tap, a product whose terms are the pixels.
#include "convolution.h"

namespace trainer::TRAINER_ISA {
namespace {

constexpr Index kWidth = kLanes<float>;

// As `multiply` with one column and `c` as the addend, but with the vectors along the rows, which must be neighbours in
// both `a` and `c`.
void add_column(const Tile& tile, Index rows) {
  for_each_vector(rows, [&](Index top, auto lanes) {
    Vec<float> sums[4] = {};
    for (const Run* run = tile.runs; run != tile.runs + tile.run_count; ++run) {
      const float *a = tile.a + run->a + top, *b = tile.b + run->b;
      auto add = [&](Index k, Vec<float>& sum) { sum = multiply_add(lanes.read(a + k * tile.a_step), splat(b[k * tile.b_step]), sum); };
      Index k = 0;
      for (; k + 4 <= run->terms; k += 4)
        for (int i = 0; i < 4; ++i) add(k + i, sums[i]);
      for (; k < run->terms; ++k) add(k, sums[0]);
    }
    lanes.write(tile.c + top, lanes.read(tile.c + top) + ((sums[0] + sums[1]) + (sums[2] + sums[3])));
  });
}

TRAINER_INLINE void copy_floats(const float* from, Index count, float* to) {
  for_each_vector(count, [&](Index at, auto lanes) { lanes.write(to + at, lanes.read(from + at)); });
}

// A task sums one block of the gradient, as packed panels, over one part of the pixels, a box at a time. Then the parts are
// added up in order. The boxes and the parts follow from the shapes alone, and so do the results.
class WeightGradient final : public Operator {
 public:
  WeightGradient(const Instruction& instruction, const Convolution& shape)
      : instruction_(instruction),
        shape_(shape),
        width_(2 * shape.outputs <= kWidth && shape.inputs >= kWidth ? 1 : kTileColumns),
        input_block_(block_size(shape.inputs, kMostRows / shape.taps(), 2 * kTileRows)),
        output_block_(block_size(shape.outputs, kMostOutputs, width_)),
        blocks_(shape.groups * ceil_div(shape.inputs, input_block_) * ceil_div(shape.outputs, output_block_)),
        parts_(count_parts()),
        boxes_(shape.y, kBoxPixels, parts_),
        packer_(make_packer(input_block_)),
        last_packer_(make_packer((shape.inputs - 1) % input_block_ + 1)) {
    const Box box = boxes_.largest();
    const Index panels = ceil_div(output_block_, width_), patch_size = reach(box).pixels() * input_block_;
    const bool is_patch_small = patch_size <= kMostPatchFloats;
    joins_taps_ = is_patch_small && shape.inputs < 2 * kTileRows && shape.across.kernel > 1 && shape.across.dilation == 1;
    copies_x_ = joins_taps_ || (is_patch_small && shape.taps() * panels >= 4 && input_block_ < shape.x.channels);
    sums_size_ = round_up(panels * packer_.panel_size(), 16);
    dy_start_ = floats_for_runs(box.pixels());
    patch_start_ = dy_start_ + round_up(panels * width_ * box.pixels(), 16);
    sums_start_ = patch_start_ + (copies_x_ ? round_up(patch_size, 16) : 0);
    work = shape.work();
    scratch = sums_start_ + (parts_ == 1 ? sums_size_ : 0);
    shared = parts_ == 1 ? 0 : parts_ * blocks_ * sums_size_;
  }

  void run(const Context& context) const override {
    context.team.share(parts_ * blocks_, work, [&](Index task, int thread) {
      const Block block = block_at(task % blocks_);
      float* sums = parts_ == 1 ? context.scratch(thread) + sums_start_ : context.shared + task * sums_size_;
      std::fill_n(sums, sums_size_, 0.f);
      const Interval own = share_of(boxes_.size(), task / blocks_, parts_);
      for (Index at = own.begin; at < own.end; ++at) add_box(context, block, boxes_[at], context.scratch(thread), sums);
      if (parts_ == 1) write(context, block, sums);
    });
    if (parts_ == 1) return;
    context.team.share(blocks_, 8 * shared, [&](Index at, int) {
      float* sums = context.shared + at * sums_size_;
      for (Index part = 1; part < parts_; ++part) {
        const float* more = sums + part * blocks_ * sums_size_;
        for (Index i = 0; i < sums_size_; i += kWidth) store(sums + i, load(sums + i) + load(more + i));
      }
      write(context, block_at(at), sums);
    });
  }

 private:
  static constexpr Index kMostRows = 576, kMostOutputs = 64;  // of a block, whose rows are its inputs times the taps
  static constexpr Index kBoxPixels = 256;                    // few enough for a panel of dy to stay in the near cache
  static constexpr Index kMostPatchFloats = 1 << 17;
  static constexpr Index kEnoughTasks = 16;

  // The channels count from the start of the group.
  struct Block {
    Index group;
    Interval inputs, outputs;
  };

  // The pixels of x that a box reads, where they lie or as a copy. `data` points to the first of `box`.
  struct Patch {
    const float* data;
    Box box;
    Index batch_step, row_step, column_step;
  };

  Index count_parts() const {
    Index parts = 1;
    while (parts * blocks_ < kEnoughTasks && parts * kBoxPixels <= shape_.y.pixels()) parts *= 2;
    return parts;
  }

  WeightPacker make_packer(Index inputs) const {
    return {instruction_.writes[0], Stencil(shape_, Direction::forwards), Direction::forwards, inputs, width_};
  }

  Block block_at(Index at) const {
    const Index across = ceil_div(shape_.inputs, input_block_), down = ceil_div(shape_.outputs, output_block_);
    const Index input = at % across * input_block_, output = at / across % down * output_block_;
    return {at / across / down,
            {input, std::min(shape_.inputs, input + input_block_)},
            {output, std::min(shape_.outputs, output + output_block_)}};
  }

  // What the box reads of x and its padding.
  Box reach(const Box& box) const {
    auto along = [](const WindowAxis& axis, Interval outputs) {
      return Interval{axis.input(outputs.begin, 0), axis.input(outputs.end - 1, axis.kernel - 1) + 1};
    };
    return {box.batch, along(shape_.down, box.rows), along(shape_.across, box.columns)};
  }

  void add_box(const Context& context, const Block& block, const Box& box, float* memory, float* sums) const {
    const float* x = context.data(instruction_.reads[1]) + block.group * shape_.inputs + block.inputs.begin;
    const float* dy = context.data(instruction_.reads[0]) + block.group * shape_.outputs + block.outputs.begin;
    const Index inputs = block.inputs.size(), outputs = block.outputs.size();
    const Index taps_at_once = joins_taps_ ? shape_.across.kernel : 1;
    pack_dy(dy, box, outputs, memory + dy_start_);
    const Patch patch = copies_x_ ? copy_x(x, box, inputs, memory + patch_start_) : whole_x(x);
    Run* runs = reinterpret_cast<Run*>(memory);
    for (Index left = 0; left < outputs; left += width_)
      for (Index tap = 0; tap < shape_.taps(); tap += taps_at_once) {
        Grid grid = grid_of_tap(patch, box, tap / shape_.across.kernel, tap % shape_.across.kernel);
        if (grid.is_empty()) continue;
        grid.straighten(12);
        const Grid::Axis line = grid.line();
        Run* end = runs;
        grid.for_each_line([&](Index source, Index target) { *end++ = {source, target, line.count}; });
        const float* panel = memory + dy_start_ + left * box.pixels();
        float* c = sums + (left * shape_.taps() + tap * width_) * inputs;
        const Tile tile{patch.data, 1, line.source_step, panel, line.target_step, c, width_, runs, end - runs, c, width_};
        if (width_ == 1) add_column(tile, taps_at_once * inputs);
        else multiply(tile, taps_at_once * inputs, std::min(width_, outputs - left));
      }
  }

  // The pairs of pixels, in the patch and in a panel of dy, that a tap joins.
  Grid grid_of_tap(const Patch& patch, const Box& box, Index kh, Index kw) const {
    const WindowAxis &down = shape_.down, &across = shape_.across;
    const Interval rows = box.rows.within(down.outputs_of(kh, shape_.x.height));
    const Interval columns = joins_taps_ ? box.columns : box.columns.within(across.outputs_of(kw, shape_.x.width));
    const Index dy_row = box.columns.size() * width_;
    const Index source = (box.batch.begin - patch.box.batch.begin) * patch.batch_step +
                         (down.input(rows.begin, kh) - patch.box.rows.begin) * patch.row_step +
                         (across.input(columns.begin, kw) - patch.box.columns.begin) * patch.column_step;
    return {source,
            (rows.begin - box.rows.begin) * dy_row + (columns.begin - box.columns.begin) * width_,
            {{{box.batch.size(), patch.batch_step, box.rows.size() * dy_row},
              {rows.size(), down.stride * patch.row_step, dy_row},
              {columns.size(), across.stride * patch.column_step, width_}}}};
  }

  // The result is [panel][pixel][column]. A box's pixels are consecutive in memory.
  void pack_dy(const float* dy, const Box& box, Index outputs, float* packed) const {
    const Index pixels = box.pixels(), channels = shape_.y.channels;
    const Index whole = width_ == 1 ? 0 : outputs / kTileColumns * kTileColumns;
    dy += shape_.y.offset(box.batch.begin, box.rows.begin, box.columns.begin);
    for (Index pixel = 0; pixel < pixels; ++pixel, dy += channels) {
      for (Index left = 0; left < whole; left += kTileColumns)
        for (Index at = 0; at < kTileColumns; at += kWidth) store(packed + left * pixels + pixel * kTileColumns + at, load(dy + left + at));
      if (width_ > 1) copy_floats(dy + whole, outputs - whole, packed + whole * pixels + pixel * kTileColumns);
      else for (Index left = 0; left < outputs; ++left) packed[left * pixels + pixel] = dy[left];
    }
  }

  Patch whole_x(const float* x) const {
    const Images& images = shape_.x;
    const Box all{{0, images.batch}, {0, images.height}, {0, images.width}};
    return {x, all, images.offset(1, 0, 0), images.offset(0, 1, 0), images.channels};
  }

  // Only taps that are joined need the padding to their left and right, as zeros.
  Patch copy_x(const float* x, const Box& box, Index inputs, float* copy) const {
    const Images& images = shape_.x;
    Box read = reach(box);
    const Interval columns = read.columns.within({0, images.width});
    read.rows = read.rows.within({0, images.height});
    if (!joins_taps_) read.columns = columns;
    else std::fill_n(copy, read.pixels() * inputs, 0.f);
    const Index row_step = read.columns.size() * inputs;
    const Patch patch{copy, read, read.rows.size() * row_step, row_step, inputs};
    if (!columns.size()) return patch;
    for (Index n = read.batch.begin; n < read.batch.end; ++n)
      for (Index h = read.rows.begin; h < read.rows.end; ++h, copy += row_step) {
        const float* from = x + images.offset(n, h, columns.begin);
        float* to = copy + (columns.begin - read.columns.begin) * inputs;
        if (inputs == images.channels) copy_floats(from, columns.size() * inputs, to);
        else for (Index w = 0; w < columns.size(); ++w) copy_floats(from + w * images.channels, inputs, to + w * inputs);
      }
    return patch;
  }

  void write(const Context& context, const Block& block, const float* sums) const {
    const View& gradient = instruction_.writes[0];
    const Index output = block.group * shape_.outputs + block.outputs.begin;
    float* first = context.data(gradient) + output * gradient.strides[0] + block.inputs.begin * gradient.strides[1];
    (block.inputs.size() == input_block_ ? packer_ : last_packer_).unpack(sums, block.outputs.size(), first);
  }

  const Instruction& instruction_;
  const Convolution shape_;
  const Index width_;  // of a panel, which is 1 when there are too few outputs to fill a vector
  const Index input_block_, output_block_, blocks_, parts_;
  const Boxes boxes_;
  const WeightPacker packer_, last_packer_;
  bool joins_taps_;  // whether a row of the kernel is one product, because one tap has too few inputs to fill a tile
  bool copies_x_;    // whether the block's inputs are gathered, because they would be far apart and crowd the cache
  Index sums_size_;
  Index dy_start_, patch_start_, sums_start_;  // in a thread's scratch, which begins with the runs
};

}  // namespace

std::unique_ptr<Operator> make_convolution_weight_gradient(const Instruction& instruction) {
  expect(instruction.reads.size() == 2 && instruction.writes.size() == 1, "a weight's gradient reads two tensors and writes one");
  const Convolution shape(instruction.reads[1], instruction.writes[0], instruction.reads[0], instruction.integers);
  if (shape.is_depthwise()) return make_depthwise_weight_gradient(instruction, shape);
  return std::make_unique<WeightGradient>(instruction, shape);
}

}  // namespace trainer::TRAINER_ISA
