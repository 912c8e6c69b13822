// The gradient of a convolution's weight by Winograd's method: at each point, a product whose terms are the patches.
#include "winograd.h"

namespace trainer::TRAINER_ISA {
namespace {

using namespace winograd;

// The threads transform a chunk of the patches together, and then each adds its products to some blocks of the sums. The
// chunks follow from the shapes alone. If there is only one, a block is finished at once, and its sums never leave the cache.
template <int M>
class WinogradGradient final : public Operator {
 public:
  WinogradGradient(const Instruction& instruction, const Convolution& shape, std::unique_ptr<Operator> direct)
      : instruction_(instruction),
        shape_(shape),
        patches_(shape.y, M),
        chunk_(block_size(patches_.count, std::max(kFewestPatches, kChunkFloats / kPoints / (shape.inputs + shape.outputs)), 1)),
        x_{std::min(kInputs, shape.inputs), chunk_, ceil_div(shape.inputs, kInputs)},
        dy_{kTileColumns, chunk_, ceil_div(shape.outputs, kTileColumns)},
        blocks_(x_.blocks * ceil_div(shape.outputs, kOutputs)),
        packer_(make_packer(x_.width)),
        last_packer_(make_packer((shape.inputs - 1) % kInputs + 1)),
        zeros_(std::max(shape.inputs, shape.outputs)),
        direct_(std::move(direct)) {
    work = direct_->work / 2;
    dy_start_ = kPoints * x_.stride();
    sums_start_ = dy_start_ + kPoints * dy_.stride();
    const bool has_one_chunk = chunk_ == patches_.count;
    shared = std::max(direct_->shared, sums_start_ + (has_one_chunk ? 0 : blocks_ * kBlockSize));
    scratch = std::max(direct_->scratch, kBlockSize + packer_.panel_size());
  }

  void run(const Context& context) const override {
    std::atomic<bool> is_finite{true};
    auto sums_of = [&](Index block) { return context.shared + sums_start_ + block * kBlockSize; };
    for (Index first = 0; first < patches_.count; first += chunk_) {
      const Index count = std::min(chunk_, patches_.count - first);
      transform_chunk(context, first, count);
      if (chunk_ == patches_.count) break;
      context.team.share(kPoints * blocks_, work, [&](Index task, int) {
        add_product(context, task % blocks_, task / blocks_, count, first > 0, sums_of(task % blocks_));
      });
    }
    context.team.share(blocks_, work, [&](Index block, int thread) {
      float* sums = chunk_ == patches_.count ? context.scratch(thread) : sums_of(block);
      for (Index point = 0; chunk_ == patches_.count && point < kPoints; ++point) add_product(context, block, point, chunk_, false, sums);
      if (!finish(context, block, sums, context.scratch(thread) + kBlockSize)) is_finite = false;
    });
    if (!is_finite) direct_->run(context);
  }

 private:
  static constexpr Index kPoints = (M + 2) * (M + 2);
  static constexpr Index kChunkFloats = 160 << 10, kFewestPatches = 96;  // of a chunk
  static constexpr Index kInputs = 48, kOutputs = std::max<Index>(32, kTileColumns);  // of a block: whole strips and vectors
  static constexpr Index kSumsStride = point_stride(kInputs * kOutputs), kBlockSize = kPoints * kSumsStride;

  WeightPacker make_packer(Index inputs) const {
    return {instruction_.writes[0], Stencil(shape_, Direction::forwards), Direction::forwards, inputs, kTileColumns};
  }

  Interval inputs_of(Index block) const { return Interval{0, shape_.inputs}.within({block % x_.blocks * kInputs, (block % x_.blocks + 1) * kInputs}); }
  Interval outputs_of(Index block) const { return Interval{0, shape_.outputs}.within({block / x_.blocks * kOutputs, (block / x_.blocks + 1) * kOutputs}); }

  void transform_chunk(const Context& context, Index first, Index count) const {
    const Source x{context.data(instruction_.reads[1]), shape_.x, shape_.down.padding, shape_.across.padding, zeros_.data()};
    const Source dy{context.data(instruction_.reads[0]), shape_.y, 0, 0, zeros_.data()};
    const Index parts = context.team.size();
    context.team.share(parts, 16 * sums_start_, [&](Index part, int) {
      const Interval own = share_of(count, part, parts), patches{first + own.begin, first + own.end};
      transform_patches<Transforms<M>::inputs>(x, patches_, patches, {0, shape_.inputs}, x_, context.shared + own.begin * x_.width);
      transform_patches<kTransposed<Transforms<M>::outputs>>(dy, patches_, patches, {0, shape_.outputs}, dy_,
                                                            context.shared + dy_start_ + own.begin * dy_.width);
    });
  }

  // A block's sums are [point][input][output].
  void add_product(const Context& context, Index block, Index point, Index patches, bool resumes, float* sums) const {
    const Interval inputs = inputs_of(block), outputs = outputs_of(block);
    const float* x = context.shared + point * x_.stride() + inputs.begin * chunk_;
    const float* dy = context.shared + dy_start_ + point * dy_.stride() + outputs.begin * chunk_;
    float* c = sums + point * kSumsStride;
    const Run run{0, 0, patches};
    Tile tile{x, 1, x_.width, dy, kTileColumns, c, kOutputs, &run, 1, resumes ? c : nullptr, kOutputs};
    tile.b_panel = chunk_ * kTileColumns;
    multiply(tile, inputs.size(), outputs.size());
  }

  // Transforms a block's sums back and writes them. Returns whether they are finite.
  bool finish(const Context& context, Index block, const float* sums, float* packed) const {
    const View& gradient = instruction_.writes[0];
    const Interval inputs = inputs_of(block), outputs = outputs_of(block);
    const WeightPacker& packer = inputs.size() == x_.width ? packer_ : last_packer_;
    const Index slot_size = packer.slot_size();
    FiniteCheck check;
    for (Index left = 0; left < outputs.size(); left += kTileColumns) {
      const Index columns = std::min(kTileColumns, outputs.size() - left);
      for (Index row = 0; row < inputs.size(); ++row)
        for (Index j = 0; j < columns; j += kWidth) {
          const float* from = sums + row * kOutputs + left + j;
          float* to = packed + row * kTileColumns + j;
          transform<kTransposed<Transforms<M>::weights>>([&](int point) { return load(from + point * kSumsStride); },
                                                        [&](int slot, Floats value) { check.see(value), store(to + slot * slot_size, value); });
        }
      packer.unpack(packed, columns, context.data(gradient) + (outputs.begin + left) * gradient.strides[0] + inputs.begin * gradient.strides[1]);
    }
    return check.holds();
  }

  const Instruction& instruction_;
  const Convolution shape_;
  const Patches patches_;
  const Index chunk_;  // patches
  const Points x_, dy_;
  const Index blocks_;
  const WeightPacker packer_, last_packer_;
  const std::vector<float> zeros_;
  const std::unique_ptr<Operator> direct_;
  Index dy_start_, sums_start_;  // in the shared memory, which begins with x
};

}  // namespace

std::unique_ptr<Operator> with_winograd_gradient(const Instruction& instruction, const Convolution& shape,
                                                 std::unique_ptr<Operator> direct) {
  switch (best_side(shape, shape.y)) {
    case 2: return std::make_unique<WinogradGradient<2>>(instruction, shape, std::move(direct));
    case 4: return std::make_unique<WinogradGradient<4>>(instruction, shape, std::move(direct));
    default: return direct;
  }
}

}  // namespace trainer::TRAINER_ISA
