// The gradient of a convolution's weight: for each tap, a product whose terms are the pixels.
#include "convolution.h"

namespace trainer::TRAINER_ISA {
namespace {

// As `multiply` with one column and `c` as the addend, but with the vectors along the rows, which must be neighbours in
// both `a` and `c`.
void add_column(const Tile& tile, Index rows) {
  for_each_vector(rows, [&](Index top, auto lanes) {
    Vec<float> sums[4] = {};
    for (const Run* run = tile.runs; run != tile.runs + tile.run_count; ++run) {
      const float *a = tile.a + run->a + top, *b = tile.b + run->b;
      auto add = [&](Index k, Vec<float>& sum) {
        sum = multiply_add(lanes.read(a + k * tile.a_step), splat(b[k * tile.b_step]), sum);
      };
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
    const Index panels = ceil_div(output_block_, width_), patch_pixels = reach(box).pixels();
    const bool can_copy = patch_pixels <= kMostPatchPixels && width_ > 1;
    joins_taps_ = can_copy && shape.inputs < kSlabInputs && shape.across.kernel > 1 && shape.across.dilation == 1;
    copies_x_ = joins_taps_ || (can_copy && shape.taps() >= 4 && shape.x.channels > 32);
    slab_ = copies_x_ ? std::min(input_block_, kSlabInputs) : input_block_;
    sums_size_ = round_up(panels * packer_.panel_size(), 16);
    runs_start_ = floats_for<Product>(shape.taps());
    dy_start_ = runs_start_ + floats_for<Run>(shape.taps() * box.batch.size() * box.rows.size());
    patch_start_ = dy_start_ + floats_for<float>(panels * width_ * box.pixels());
    sums_start_ = patch_start_ + floats_for<float>(copies_x_ ? patch_pixels * slab_ : 0);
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
    if (parts_ > 1) add_up_parts(context);
  }

 private:
  static constexpr Index kMostRows = 576, kMostOutputs = 64;  // of a block, whose rows are its inputs times the taps
  static constexpr Index kBoxPixels = 256;                    // few enough for a panel of dy to stay in the near cache
  static constexpr Index kMostPatchPixels = 1 << 14;          // beyond which x is read where it lies
  static constexpr Index kSlabInputs = 2 * kTileRows;         // few enough to stay in the near cache for all the taps
  static constexpr Index kEnoughTasks = 16;
  static constexpr Index kMostSums = 1 << 20;                 // of all the parts together

  // The channels count from the start of the group.
  struct Block {
    Index group;
    Interval inputs, outputs;
  };

  // How the pixels of x that a box reads are laid out, either where they lie or in a copy.
  struct Patch {
    Box box;
    Index batch_step, row_step, column_step;
  };

  // What one tap, or one row of joined taps, multiplies.
  struct Product {
    Index tap, x_step, dy_step;
    const Run* runs;
    Index run_count;
  };

  // Each part costs a pass over its sums, so it needs many pixels, unless two threads could not otherwise share evenly.
  Index count_parts() const {
    const Index pixels = shape_.y.pixels();
    Index parts = blocks_ % 2 && 2 * blocks_ < kEnoughTasks && pixels >= 32 ? 2 : 1;
    const Index most = std::min(pixels / kBoxPixels, kMostSums / instruction_.writes[0].numel());
    while (parts * blocks_ < kEnoughTasks && 2 * parts <= most) parts *= 2;
    return parts;
  }

  WeightPacker make_packer(Index inputs) const {
    return {instruction_.writes[0], Stencil(shape_, Direction::forwards), Direction::forwards, inputs, width_};
  }

  const WeightPacker& packer_of(const Block& block) const { return block.inputs.size() == input_block_ ? packer_ : last_packer_; }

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
    const WeightPacker& packer = packer_of(block);
    const Patch patch = patch_of(box);
    Product* products = reinterpret_cast<Product*>(memory);
    const Product* end = list_products(patch, box, products, reinterpret_cast<Run*>(memory + runs_start_));
    pack_dy(dy, box, outputs, memory + dy_start_);
    for (Index top = 0; top < inputs; top += slab_) {
      const Index slab = std::min(slab_, inputs - top), rows = joins_taps_ ? slab * shape_.across.kernel : slab;
      if (copies_x_) copy_x(x + top, patch, slab, memory + patch_start_);
      const float* a = copies_x_ ? memory + patch_start_ : x;
      for (Index left = 0, panel = 0; left < outputs; left += width_, ++panel)
        for (const Product* product = products; product != end; ++product) {
          const float* b = memory + dy_start_ + left * box.pixels();
          float* c = sums + panel * packer.panel_size() + product->tap * packer.slot_size() + top * width_;
          const Tile tile{a, 1, product->x_step, b, product->dy_step, c, width_, product->runs, product->run_count, c, width_};
          if (width_ == 1) add_column(tile, rows);
          else multiply(tile, rows, std::min(width_, outputs - left));
        }
    }
  }

  // Returns the end of the list.
  Product* list_products(const Patch& patch, const Box& box, Product* products, Run* runs) const {
    for (Index tap = 0; tap < shape_.taps(); tap += joins_taps_ ? shape_.across.kernel : 1) {
      Grid grid = grid_of_tap(patch, box, tap / shape_.across.kernel, tap % shape_.across.kernel);
      if (grid.is_empty()) continue;
      grid.straighten(kLongLine);
      const Grid::Axis line = grid.line();
      const Run* first = runs;
      grid.for_each_line([&](Index source, Index target) { *runs++ = {source, target, line.count}; });
      *products++ = {tap, line.source_step, line.target_step, first, runs - first};
    }
    return products;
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
        for (Index at = 0; at < kTileColumns; at += kWidth)
          store(packed + left * pixels + pixel * kTileColumns + at, load(dy + left + at));
      if (width_ > 1) copy_floats(dy + whole, outputs - whole, packed + whole * pixels + pixel * kTileColumns);
      else for (Index left = 0; left < outputs; ++left) packed[left * pixels + pixel] = dy[left];
    }
  }

  // Only taps that are joined need the padding to their left and right, as zeros.
  Patch patch_of(const Box& box) const {
    const Images& x = shape_.x;
    if (!copies_x_) return {{{0, x.batch}, {0, x.height}, {0, x.width}}, x.offset(1, 0, 0), x.offset(0, 1, 0), x.channels};
    Box read = reach(box);
    read.rows = read.rows.within({0, x.height});
    if (!joins_taps_) read.columns = read.columns.within({0, x.width});
    return {read, read.rows.size() * read.columns.size() * slab_, read.columns.size() * slab_, slab_};
  }

  void copy_x(const float* x, const Patch patch, Index inputs, float* copy) const {
    const Index channels = shape_.x.channels, step = patch.column_step;
    const Interval columns = patch.box.columns.within({0, shape_.x.width});
    if (joins_taps_) std::fill_n(copy, patch.box.pixels() * step, 0.f);
    if (!columns.size()) return;
    for (Index n = patch.box.batch.begin; n < patch.box.batch.end; ++n)
      for (Index h = patch.box.rows.begin; h < patch.box.rows.end; ++h, copy += patch.row_step) {
        const float* from = x + shape_.x.offset(n, h, columns.begin);
        float* to = copy + (columns.begin - patch.box.columns.begin) * step;
        auto copy_each = [&](Index count) __attribute__((always_inline)) {
          for (Index w = 0; w < columns.size(); ++w) copy_floats(from + w * channels, count, to + w * step);
        };
        if (step == channels) copy_floats(from, columns.size() * step, to);
        else if (inputs == kSlabInputs) copy_each(kSlabInputs);  // a constant, so that the copy unrolls
        else copy_each(inputs);
      }
  }

  void add_up_parts(const Context& context) const {
    const Index panels = ceil_div(output_block_, width_);
    context.team.share(blocks_ * panels, 8 * shared, [&](Index task, int) {
      Block block = block_at(task / panels);
      const Index panel = task % panels, left = block.outputs.begin + panel * width_, size = packer_of(block).panel_size();
      block.outputs = block.outputs.within({left, left + width_});
      if (!block.outputs.size()) return;
      float* sums = context.shared + task / panels * sums_size_ + panel * size;
      for (Index part = 1; part < parts_; ++part) {
        const float* more = sums + part * blocks_ * sums_size_;
        for (Index i = 0; i < size; ++i) sums[i] += more[i];
      }
      write(context, block, sums);
    });
  }

  void write(const Context& context, const Block& block, const float* sums) const {
    const View& gradient = instruction_.writes[0];
    const Index output = block.group * shape_.outputs + block.outputs.begin;
    float* first = context.data(gradient) + output * gradient.strides[0] + block.inputs.begin * gradient.strides[1];
    packer_of(block).unpack(sums, block.outputs.size(), first);
  }

  const Instruction& instruction_;
  const Convolution shape_;
  const Index width_;  // of a panel, which is 1 when there are too few outputs to fill a vector
  const Index input_block_, output_block_, blocks_, parts_;
  const Boxes boxes_;
  const WeightPacker packer_, last_packer_;
  bool joins_taps_;  // whether a row of the kernel is one product, because one tap has too few inputs to fill a tile
  bool copies_x_;    // whether the block's inputs are gathered, because they would be far apart and crowd the cache
  Index slab_;       // how many inputs are multiplied at a time
  Index sums_size_;
  Index runs_start_, dy_start_, patch_start_, sums_start_;  // in a thread's scratch, which begins with the products
};

}  // namespace

std::unique_ptr<Operator> make_convolution_weight_gradient(const Instruction& instruction) {
  expect(instruction.reads.size() == 2 && instruction.writes.size() == 1, "a weight's gradient reads two tensors and writes one");
  const Convolution shape(instruction.reads[1], instruction.writes[0], instruction.reads[0], instruction.integers);
  if (shape.is_depthwise()) return make_depthwise_weight_gradient(instruction, shape);
  return with_winograd_gradient(instruction, shape, std::make_unique<WeightGradient>(instruction, shape));
}

}  // namespace trainer::TRAINER_ISA
