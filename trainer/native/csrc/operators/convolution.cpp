// A convolution and its input's gradient. Both multiply lines of pixels, where they lie, by packed weights.
#include "convolution.h"

namespace trainer::TRAINER_ISA {
namespace {

// As `multiply` with N columns, each a panel of its own, but with the vectors along the terms. These must come in whole
// vectors, and be neighbours in both operands.
template <int N>
__attribute__((noinline)) void multiply_along_terms(const Tile& tile, Index rows, Index panel_size) {
  constexpr int R = N == 1 ? 8 : 4;
  for (Index top = 0; top < rows; top += R) {
    const Index count = std::min<Index>(R, rows - top);
    Index starts[R];
    for (int r = 0; r < R; ++r) starts[r] = (top + std::min<Index>(r, count - 1)) * tile.a_row;
    Vec<float> sums[round_up(R * N, kWidth)] = {};
    for (const Run* run = tile.runs; run != tile.runs + tile.run_count; ++run) {
      const float *a = tile.a + run->a, *b = tile.b + run->b;
      for (const float* end = b + run->terms; b != end; a += kWidth, b += kWidth) {
        Vec<float> right[N];
        for (int n = 0; n < N; ++n) right[n] = load(b + n * panel_size);
        for (int r = 0; r < R; ++r) {
          const Vec<float> left = load(a + starts[r]);
          for (int n = 0; n < N; ++n) sums[r * N + n] = multiply_add(left, right[n], sums[r * N + n]);
        }
      }
    }
    float results[round_up(R * N, kWidth)];
#pragma GCC unroll 4
    for (int at = 0; at < R * N; at += kWidth) store(results + at, totals<float>(sums + at));
    for (Index r = 0; r < count; ++r)
      for (int n = 0; n < N; ++n) {
        const float addend = tile.addend ? tile.addend[(top + r) * tile.addend_row + n] : 0;
        tile.c[(top + r) * tile.c_row + n] = results[r * N + n] + addend;
      }
  }
}

constexpr std::array kNarrowTiles{&multiply_along_terms<1>, &multiply_along_terms<2>, &multiply_along_terms<3>};

// As `multiply`, and with the same bits, for two whole panels. With so few rows, one panel would wait on its own sums.
template <int R>
__attribute__((noinline)) void multiply_two_panels(const Tile& tile, Index panel_size) {
  constexpr int N = 2 * kTileVectors;
  const Index a_row = tile.a_row;
  Vec<float> sums[R][N] = {};
  for (const Run* run = tile.runs; run != tile.runs + tile.run_count; ++run) {
    const float *a = tile.a + run->a, *b = tile.b + run->b;
    for (const float* end = a + run->terms; a != end; ++a, b += kTileColumns)
      for (int n = 0; n < N; ++n) {
        const Vec<float> right = load(b + n / kTileVectors * panel_size + n % kTileVectors * kWidth);
        for (int r = 0; r < R; ++r) sums[r][n] = multiply_add(splat(a[r * a_row]), right, sums[r][n]);
      }
  }
#pragma GCC unroll 3
  for (int r = 0; r < R; ++r)
#pragma GCC unroll 8
    for (int n = 0; n < N; ++n) {
      if (tile.addend) sums[r][n] += load(tile.addend + r * tile.addend_row + n * kWidth);
      store(tile.c + r * tile.c_row + n * kWidth, sums[r][n]);
    }
}

constexpr std::array kShortTiles{&multiply_two_panels<1>, &multiply_two_panels<2>, &multiply_two_panels<3>};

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
    scratch = floats_for<Run>(shape.taps()) + ceil_div(most_columns_, width_) * packer_.panel_size();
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
    float* packed = memory + floats_for<Run>(shape_.taps());
    for (Index k = 0; k < depth_; k += depth_block_) {
      const WeightPacker& packer = k + depth_block_ < depth_ ? packer_ : last_packer_;
      const Index output = group * shape_.outputs + (is_forwards ? columns.begin : k), input = is_forwards ? k : columns.begin;
      packer.pack(context.data(weight) + output * weight.strides[0] + input * weight.strides[1], columns.size(), packed);
      const Block block{context.data(instruction_.reads[0]) + group * depth_ + k,
                        packed,
                        bias ? bias + first_channel : nullptr,
                        context.data(instruction_.writes[0]) + first_channel,
                        packer,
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
    const WeightPacker& packer;
    Index columns;
    bool adds_to_target;
  };

  void multiply_grid(const Block& block, Grid grid, const Stencil::Taps& taps, Run* runs) const {
    const Index run_count = list_runs(taps, block.packer, runs);
    if (!run_count && block.adds_to_target) return;
    grid.straighten(kLongLine);
    const Grid::Axis line = grid.line();
    const Index piece = block_size(line.count, kLinePixels, kTileRows);
    Tile tile{nullptr, line.source_step, 1, nullptr, width_, nullptr, line.target_step, runs, run_count};
    tile.addend_row = block.adds_to_target ? line.target_step : 0;
    grid.for_each_line([&](Index source, Index target) {
      for (Index top = 0; top < line.count; top += piece) {
        tile.a = block.source + (run_count ? source + top * line.source_step : 0);
        multiply_pixels(block, tile, std::min(piece, line.count - top), block.target + target + top * line.target_step);
      }
    });
  }

  void multiply_pixels(const Block& block, Tile& tile, Index rows, float* target) const {
    const Index panel_size = block.packer.panel_size();
    tile.b = block.packed;
    for (Index left = 0, panels; left < block.columns; left += panels * width_, tile.b += panels * panel_size) {
      const Index columns = block.columns - left;
      tile.c = target + left;
      tile.addend = block.adds_to_target ? tile.c : block.bias ? block.bias + left : nullptr;
      if (width_ == 1) {
        panels = std::min<Index>(kNarrowTiles.size(), columns);
        kNarrowTiles[panels - 1](tile, rows, panel_size);
      } else if (rows <= Index(kShortTiles.size()) && columns >= 2 * width_) {
        panels = 2;
        kShortTiles[rows - 1](tile, panel_size);
      } else {
        panels = 1;
        multiply(tile, rows, std::min(width_, columns));
      }
    }
  }

  // Joins the taps that are neighbours in both operands. Returns how many runs there are.
  Index list_runs(const Stencil::Taps& taps, const WeightPacker& packer, Run* runs) const {
    const Index depth = packer.depth();
    Run* end = runs;
    taps.for_each([&](Index offset, Index slot) {
      const Run run{offset, slot * packer.slot_size(), depth};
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
  const View &x = is_forwards ? source : target, &y = is_forwards ? target : source;
  const Convolution shape(x, instruction.reads[1], y, instruction.integers);
  expect(!bias || (bias.dtype == DType::float32 && bias.is_contiguous() && bias.numel() == target.sizes[1]),
         "a convolution's bias needs one float32 for each channel, with no gaps");
  if (shape.is_depthwise()) return make_depthwise(instruction, shape, direction);
  return with_winograd(instruction, shape, direction, std::make_unique<DenseConvolution>(instruction, shape, direction));
}

}  // namespace

std::unique_ptr<Operator> make_convolution(const Instruction& instruction) {
  return make_in_direction(instruction, Direction::forwards);
}

std::unique_ptr<Operator> make_convolution_input_gradient(const Instruction& instruction) {
  return make_in_direction(instruction, Direction::backwards);
}

}  // namespace trainer::TRAINER_ISA
