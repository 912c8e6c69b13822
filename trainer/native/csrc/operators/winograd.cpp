// A convolution and its input's gradient by Winograd's method. The latter is a convolution with the weight turned round.
#include "winograd.h"

namespace trainer::TRAINER_ISA {
namespace {

using namespace winograd;

// The smaller of the two operands is transformed first, into shared memory. Then a task takes a block of the larger one, which
// is some patches or some columns, and transforms it just before it uses it. No sum depends on how those are cut.
template <int M>
class Winograd final : public Operator {
 public:
  Winograd(const Instruction& instruction, const Convolution& shape, Direction direction, std::unique_ptr<Operator> direct)
      : instruction_(instruction),
        is_forwards_(direction == Direction::forwards),
        stencil_(shape, direction),
        patches_(stencil_.target, M),
        top_(is_forwards_ ? shape.down.padding : 2 - shape.down.padding),
        left_(is_forwards_ ? shape.across.padding : 2 - shape.across.padding),
        depth_(stencil_.source.channels),
        columns_(stencil_.target.channels),
        depth_block_(block_size(depth_, kMostDepth, 16)),
        depth_blocks_(ceil_div(depth_, depth_block_)),
        shares_weights_(2 * patches_.count > columns_),
        task_patches_(shares_weights_ ? std::min(patches_.count, kTaskPatches) : patches_.count),
        task_panels_(ceil_div(shares_weights_ ? columns_ : kTaskColumns, kTileColumns)),
        inputs_{depth_block_, task_patches_, shares_weights_ ? 1 : depth_blocks_},
        weights_stride_(point_stride(task_panels_ * depth_block_ * kTileColumns)),
        sums_{task_panels_ * kTileColumns, task_patches_, 1},
        packer_(instruction.reads[1], stencil_, direction, depth_block_, kTileColumns),
        last_packer_(instruction.reads[1], stencil_, direction, (depth_ - 1) % depth_block_ + 1, kTileColumns),
        zeros_(std::max(depth_, columns_)),
        direct_(std::move(direct)) {
    work = direct_->work / 2;
    sums_start_ = floats_for<float>(std::max(packer_.panel_size(), columns_));
    own_start_ = sums_start_ + kPoints * sums_.stride();
    scratch = std::max(direct_->scratch, own_start_ + kPoints * (shares_weights_ ? inputs_.stride() : weights_stride_));
    shared = kPoints * (shares_weights_ ? depth_blocks_ * weights_stride_ : inputs_.stride());
  }

  void run(const Context& context) const override {
    const Index panels = ceil_div(columns_, kTileColumns), threads = context.team.size();
    std::atomic<bool> is_finite{true};
    if (shares_weights_) {
      context.team.share(depth_blocks_ * panels, 16 * shared, [&](Index task, int thread) {
        const Index block = task / panels, panel = task % panels;
        float* to = context.shared + block * kPoints * weights_stride_ + panel * depth_block_ * kTileColumns;
        transform_weights(context, block, panel, context.scratch(thread), to);
      });
      context.team.share(ceil_div(patches_.count, task_patches_), work, [&](Index task, int thread) {
        const Interval own{task * task_patches_, std::min(patches_.count, (task + 1) * task_patches_)};
        if (!make(context, own, {0, panels}, context.scratch(thread))) is_finite = false;
      });
    } else {
      context.team.share(threads, 16 * shared, [&](Index task, int) {
        const Interval own = share_of(patches_.count, task, threads);
        transform_inputs(context, own, {0, depth_}, context.shared + own.begin * depth_block_);
      });
      context.team.share(ceil_div(panels, task_panels_), work, [&](Index task, int thread) {
        const Interval own{task * task_panels_, std::min(panels, (task + 1) * task_panels_)};
        if (!make(context, {0, patches_.count}, own, context.scratch(thread))) is_finite = false;
      });
    }
    if (!is_finite) direct_->run(context);
  }

 private:
  static constexpr Index kPoints = (M + 2) * (M + 2);
  static constexpr Index kMostDepth = 64;  // Longer sums round more, and the last transform magnifies that.
  static constexpr Index kTaskPatches = 4 * kTileRows, kTaskColumns = 32;

  Interval channels_of(Index block) const { return {block * depth_block_, std::min(depth_, (block + 1) * depth_block_)}; }

  void transform_inputs(const Context& context, Interval patches, Interval channels, float* to) const {
    const Source source{context.data(instruction_.reads[0]), stencil_.source, top_, left_, zeros_.data()};
    transform_patches<Transforms<M>::inputs>(source, patches_, patches, channels, inputs_, to);
  }

  // Transforms one panel of a block of the depth, to [point][depth][column].
  void transform_weights(const Context& context, Index block, Index panel, float* packed, float* to) const {
    const View& weight = instruction_.reads[1];
    const WeightPacker& packer = block + 1 < depth_blocks_ ? packer_ : last_packer_;
    const Index first = panel * kTileColumns, columns = std::min(kTileColumns, columns_ - first), k = block * depth_block_;
    packer.pack(context.data(weight) + first * weight.strides[!is_forwards_] + k * weight.strides[is_forwards_], columns, packed);
    const Index slot_size = packer.slot_size(), stride = weights_stride_;
    for (Index row = 0; row < packer.depth() * kTileColumns; row += kTileColumns)
      for (Index i = row; i < row + columns; i += kWidth) {
        float* at = to + i;
        transform<Transforms<M>::weights>([&](int slot) { return load(packed + slot * slot_size + i); },
                                          [&](int, Floats value) { store(std::exchange(at, at + stride), value); });
      }
  }

  // Returns whether all that it has made is finite.
  bool make(const Context& context, Interval patches, Interval panels, float* memory) const {
    const Interval columns{panels.begin * kTileColumns, std::min(columns_, panels.end * kTileColumns)};
    float *own = memory + own_start_, *sums = memory + sums_start_;
    for (Index block = 0; block < depth_blocks_; ++block) {
      if (shares_weights_) transform_inputs(context, patches, channels_of(block), own);
      else for (Index i = 0; i < panels.size(); ++i) transform_weights(context, block, panels.begin + i, memory, own + i * depth_block_ * kTileColumns);
      const float* inputs = shares_weights_ ? own : context.shared + block * patches_.count * depth_block_;
      const float* weights = shares_weights_ ? context.shared + block * kPoints * weights_stride_ : own;
      const Run run{0, 0, channels_of(block).size()};
      for (Index point = 0; point < kPoints; ++point) {
        float* c = sums + point * sums_.stride();
        Tile tile{inputs + point * inputs_.stride(), depth_block_, 1, weights + point * weights_stride_, kTileColumns,
                  c, sums_.width, &run, 1, block ? c : nullptr, sums_.width};
        tile.b_panel = depth_block_ * kTileColumns;
        multiply(tile, patches.size(), columns.size());
      }
    }
    return transform_sums(context, patches, columns, sums, memory);
  }

  // What falls beyond the images' edges goes to `unused`.
  bool transform_sums(const Context& context, Interval patches, Interval columns, const float* sums, float* unused) const {
    const float* bias = instruction_.reads[2] ? context.data(instruction_.reads[2]) : zeros_.data();
    const Index stride = sums_.stride();
    FiniteCheck check;
    float* pixels[M * M];
    for (Index patch = patches.begin; patch < patches.end; ++patch, sums += sums_.width) {
      patches_.locate<M>(patch, stencil_.target, 0, 0, context.data(instruction_.writes[0]), unused, pixels);
      for (Index c = columns.begin; c < columns.end; c += kWidth) {
        const float* from = sums + (c - columns.begin);
        const Floats addend = load(bias + c);
        transform<Transforms<M>::outputs>([&](int point) { return load(from + point * stride); },
                                          [&](int place, Floats value) { check.see(value), store(pixels[place] + c, value + addend); });
      }
    }
    return check.holds();
  }

  const Instruction& instruction_;
  const bool is_forwards_;
  const Stencil stencil_;
  const Patches patches_;
  const Index top_, left_;       // the source's padding
  const Index depth_, columns_;  // the channels of the source and of the target
  const Index depth_block_, depth_blocks_;
  const bool shares_weights_;
  const Index task_patches_, task_panels_;
  const Points inputs_;
  const Index weights_stride_;  // from one point to the next
  const Points sums_;
  const WeightPacker packer_, last_packer_;
  const std::vector<float> zeros_;
  const std::unique_ptr<Operator> direct_;
  Index sums_start_, own_start_;  // in a thread's working memory, which begins with a packed panel of the weight
};

}  // namespace

std::unique_ptr<Operator> with_winograd(const Instruction& instruction, const Convolution& shape, Direction direction,
                                        std::unique_ptr<Operator> direct) {
  switch (best_side(shape, direction == Direction::forwards ? shape.y : shape.x)) {
    case 2: return std::make_unique<Winograd<2>>(instruction, shape, direction, std::move(direct));
    case 4: return std::make_unique<Winograd<4>>(instruction, shape, direction, std::move(direct));
    default: return direct;
  }
}

}  // namespace trainer::TRAINER_ISA
