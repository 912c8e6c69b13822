// A convolution and its input's gradient. Both multiply lines of pixels, where they lie, by packed weights.
#include "convolution.h"

namespace trainer::TRAINER_ISA {
namespace {

constexpr Index kWidth = kLanes<float>;

// As `multiply` with one column, but with the vectors along the terms, which must come in whole vectors and be
// neighbours in both operands.
void multiply_by_column(const Tile& tile, Index rows) {
  for (Index top = 0; top < rows; top += kWidth) {
    const Index count = std::min(kWidth, rows - top);
    const float* a[kWidth];
    for (Index r = 0; r < kWidth; ++r) a[r] = tile.a + (top + std::min(r, count - 1)) * tile.a_row;
    Vec<float> sums[kWidth] = {};
    for (const Run* run = tile.runs; run != tile.runs + tile.run_count; ++run)
      for (Index k = 0; k < run->terms; k += kWidth) {
        const Vec<float> right = load(tile.b + run->b + k);
#pragma GCC unroll 16
        for (Index r = 0; r < kWidth; ++r) sums[r] = multiply_add(load(a[r] + run->a + k), right, sums[r]);
      }
    const Vec<float> results = totals<float>(sums);
    for (Index r = 0; r < count; ++r)
      tile.c[(top + r) * tile.c_row] = results[r] + (tile.addend ? tile.addend[(top + r) * tile.addend_row] : 0);
  }
}

// A task makes a block of the target's channels, which are the columns, for a box of pixels. It goes through the source's
// channels, which are the depth, in blocks too, and packs each block of the weight just before it uses it.
class DenseConvolution final : public Operator {
 public:
  DenseConvolution(const Instruction& instruction, const Convolution& shape, Direction direction)
      : instruction_(instruction),
        shape_(shape),
        direction_(direction),
        stencil_(shape, direction),
        depth_(stencil_.source.channels / shape.groups),
        columns_(stencil_.target.channels / shape.groups),
        width_(2 * columns_ <= kWidth && depth_ % kWidth == 0 ? 1 : kTileColumns),
        depth_block_(block_size(depth_, kMostTerms / shape.taps(), 16)),
        most_columns_(block_size(columns_, Caches::get().far / 3 / sizeof(float) / (depth_block_ * shape.taps()), width_)),
        packer_(instruction.reads[1], stencil_, direction, depth_block_, width_),
        last_packer_(instruction.reads[1], stencil_, direction, (depth_ - 1) % depth_block_ + 1, width_) {
    work = shape.work();
    scratch = floats_for_runs(shape.taps()) + ceil_div(most_columns_, width_) * packer_.panel_size();
  }

  // No sum depends on how the pixels and the columns are cut, so that may follow the number of threads.
  void run(const Context& context) const override {
    const Index threads = work < Team::kWorthSharing ? 1 : context.team.size(), panels = ceil_div(columns_, width_);
    // Threads that share the pixels each pack all the weights, and those that share the columns each read all the pixels.
    const bool shares_columns = columns_ * shape_.taps() > 2 * stencil_.target.pixels() && panels * shape_.groups >= threads;
    const Boxes boxes(stencil_.target, kBoxPixels, shares_columns ? 1 : threads);
    const Index fewest = ceil_div(columns_, most_columns_);
    const Index blocks = shares_columns && shape_.groups < threads ? std::min(panels, round_up(fewest, threads)) : fewest;
    context.team.share(boxes.size() * shape_.groups * blocks, work, [&](Index task, int thread) {
      const Interval own = share_of(panels, task % blocks, blocks);
      const Interval columns{own.begin * width_, std::min(columns_, own.end * width_)};
      run_task(context, boxes[task / blocks / shape_.groups], task / blocks % shape_.groups, columns, context.scratch(thread));
    });
  }

 private:
  static constexpr Index kMostTerms = 576;   // in one pass over the target
  static constexpr Index kBoxPixels = 1024;  // enough that packing costs little
  static constexpr Index kLinePixels = 48;   // few enough to stay in the near cache from one panel to the next

  void run_task(const Context& context, const Box& box, Index group, Interval columns, float* memory) const {
    const View& weight = instruction_.reads[1];
    const bool is_forwards = direction_ == Direction::forwards;
    const float* bias = context.data(instruction_.reads[2]);
    const Index first_channel = group * columns_ + columns.begin;
    float* packed = memory + floats_for_runs(shape_.taps());
    for (Index k = 0; k < depth_; k += depth_block_) {
      const WeightPacker& packer = k + depth_block_ < depth_ ? packer_ : last_packer_;
      const Index output = group * shape_.outputs + (is_forwards ? columns.begin : k), input = is_forwards ? k : columns.begin;
      packer.pack(context.data(weight) + output * weight.strides[0] + input * weight.strides[1], columns.size(), packed);
      const Block block{context.data(instruction_.reads[0]) + group * depth_ + k,
                        packed,
                        bias ? bias + first_channel : nullptr,
                        context.data(instruction_.writes[0]) + first_channel,
                        std::min(depth_block_, depth_ - k),
                        columns.size(),
                        k > 0};
      stencil_.for_each_grid(box, [&](const Grid& grid, const Stencil::Taps& taps) {
        multiply_grid(block, grid, taps, reinterpret_cast<Run*>(memory));
      });
    }
  }

  // The pointers are to the block's first channel.
  struct Block {
    const float *source, *packed, *bias;
    float* target;
    Index depth, columns;
    bool adds_to_target;
  };

  void multiply_grid(const Block& block, Grid grid, const Stencil::Taps& taps, Run* runs) const {
    const Index run_count = list_runs(taps, block.depth, runs), panel_size = shape_.taps() * block.depth * width_;
    if (!run_count && block.adds_to_target) return;
    grid.straighten(12);
    const Grid::Axis line = grid.line();
    const Index piece = block_size(line.count, kLinePixels, kTileRows);
    Tile tile{nullptr, line.source_step, 1, nullptr, width_, nullptr, line.target_step, runs, run_count};
    tile.addend_row = block.adds_to_target ? line.target_step : 0;
    grid.for_each_line([&](Index source, Index target) {
      for (Index top = 0; top < line.count; top += piece) {
        const Index rows = std::min(piece, line.count - top);
        tile.a = block.source + (run_count ? source + top * line.source_step : 0);
        tile.b = block.packed;
        for (Index left = 0; left < block.columns; left += width_, tile.b += panel_size) {
          tile.c = block.target + target + top * line.target_step + left;
          tile.addend = block.adds_to_target ? tile.c : block.bias ? block.bias + left : nullptr;
          if (width_ == 1) multiply_by_column(tile, rows);
          else multiply(tile, rows, std::min(width_, block.columns - left));
        }
      }
    });
  }

  // Joins the taps that are neighbours in both operands. Returns how many runs there are.
  Index list_runs(const Stencil::Taps& taps, Index depth, Run* runs) const {
    Run* end = runs;
    taps.for_each([&](Index offset, Index slot) {
      const Run run{offset, slot * depth * width_, depth};
      if (end > runs && end[-1].a + end[-1].terms == run.a && end[-1].b + end[-1].terms * width_ == run.b) end[-1].terms += depth;
      else *end++ = run;
    });
    return end - runs;
  }

  const Instruction& instruction_;
  const Convolution shape_;
  const Direction direction_;
  const Stencil stencil_;
  const Index depth_, columns_;  // of one group
  const Index width_;            // of a panel, which is 1 when there are too few columns to fill a vector
  const Index depth_block_, most_columns_;
  const WeightPacker packer_, last_packer_;
};

std::unique_ptr<Operator> make_in_direction(const Instruction& instruction, Direction direction) {
  expect(instruction.reads.size() == 3 && instruction.writes.size() == 1, "a convolution reads three tensors and writes one");
  const View &source = instruction.reads[0], &bias = instruction.reads[2], &target = instruction.writes[0];
  const bool is_forwards = direction == Direction::forwards;
  const Convolution shape(is_forwards ? source : target, instruction.reads[1], is_forwards ? target : source, instruction.integers);
  expect(!bias || (bias.dtype == DType::float32 && bias.is_contiguous() && bias.numel() == target.sizes[1]),
         "a convolution's bias needs one float32 for each channel, with no gaps");
  if (shape.is_depthwise()) return make_depthwise(instruction, shape, direction);
  return std::make_unique<DenseConvolution>(instruction, shape, direction);
}

}  // namespace

std::unique_ptr<Operator> make_convolution(const Instruction& instruction) {
  return make_in_direction(instruction, Direction::forwards);
}

std::unique_ptr<Operator> make_convolution_input_gradient(const Instruction& instruction) {
  return make_in_direction(instruction, Direction::backwards);
}

}  // namespace trainer::TRAINER_ISA
