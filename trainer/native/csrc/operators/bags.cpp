// An embedding bag: sums or means of a table's rows, and their gradient.
//
//   bag           reads [table (V, E), indices (N), offsets, weights (N) or none], writes [bags (B, E)]
//   bag_backward  reads [dbags (B, E), indices, offsets, weights or none], adds to [dtable (V, E)]
//
// All are dense, and integers = [takes the mean, the index that is passed over or -1]. Each bag begins at its offset, and the
// last one ends at N. If there is an offset after the last bag's, it must say so.
#include "microkernel.h"
#include "operator.h"

namespace trainer::TRAINER_ISA {
namespace {

template <bool IsBackward>
class Bags final : public Operator {
 public:
  explicit Bags(const Instruction& instruction)
      : table_(IsBackward ? instruction.writes.at(0) : instruction.reads.at(0)),
        bags_(IsBackward ? instruction.reads.at(0) : instruction.writes.at(0)),
        indices_(instruction.reads.at(1)),
        offsets_(instruction.reads.at(2)),
        weights_(instruction.reads.at(3)),
        takes_mean_(instruction.integers.at(0)),
        skipped_(instruction.integers.at(1)) {
    expect(table_.rank() == 2 && bags_.rank() == 2, "an embedding bag needs matrices");
    expect_dense(table_, table_.sizes);
    expect_dense(bags_, {bags_.sizes[0], table_.sizes[1]});
    expect_dense(indices_, {indices_.numel()}, DType::int64);
    expect_dense(offsets_, {bags_.sizes[0] + (offsets_.numel() > bags_.sizes[0])}, DType::int64);
    if (weights_) expect_dense(weights_, indices_.sizes);
    work = indices_.numel() * (6 * table_.sizes[1] + 24);
  }

  // Going forwards, threads share the bags. Going backwards they share the table, so that every sum is made in order.
  void run(const Context& context) const override {
    if (!are_valid(context)) return context.fail();
    const Index parts = context.team.size(), bags = bags_.sizes[0], rows = table_.sizes[0];
    context.team.share(parts, work, [&](Index part, int) {
      if (IsBackward) for (Index bag = 0; bag < bags; ++bag) add(context, bag, rows * part / parts, rows * (part + 1) / parts);
      else for (Index bag = bags * part / parts; bag < bags * (part + 1) / parts; ++bag) add(context, bag, 0, rows);
    });
  }

 private:
  bool are_valid(const Context& context) const {
    const Index *indices = context.data<Index>(indices_), *offsets = context.data<Index>(offsets_);
    const Index count = indices_.sizes[0], last = offsets[offsets_.sizes[0] - 1];
    const bool ends_well = offsets_.sizes[0] > bags_.sizes[0] ? last == count : last <= count;
    return offsets[0] == 0 && ends_well && std::is_sorted(offsets, offsets + offsets_.sizes[0]) &&
           std::all_of(indices, indices + count, [&](Index index) { return index >= 0 && index < table_.sizes[0]; });
  }

  // It touches only the table's rows from `top` up to `bottom`.
  void add(const Context& context, Index bag, Index top, Index bottom) const {
    const Index *indices = context.data<Index>(indices_), *offsets = context.data<Index>(offsets_), width = table_.sizes[1];
    const Index begin = offsets[bag], end = bag + 1 < bags_.sizes[0] ? offsets[bag + 1] : indices_.sizes[0];
    const Index counted = end - begin - std::count(indices + begin, indices + end, skipped_);
    const float share = takes_mean_ && counted ? 1.f / counted : 1;
    const float* weights = context.data(weights_);
    float *table = context.data(table_), *own = context.data(bags_) + bag * width;
    if (!IsBackward) std::fill_n(own, width, 0.f);
    for (Index at = begin; at < end; ++at) {
      if (indices[at] == skipped_ || indices[at] < top || indices[at] >= bottom) continue;
      const Vec<float> factor = splat(weights ? weights[at] * share : share);
      float* row = table + indices[at] * width;
      float *from = IsBackward ? own : row, *to = IsBackward ? row : own;
      for_each_vector(width, [=](Index i, auto lanes) {
        lanes.write(to + i, multiply_add(lanes.read(from + i), factor, lanes.read(to + i)));
      });
    }
  }

  const View &table_, &bags_, &indices_, &offsets_, &weights_;
  const bool takes_mean_;
  const Index skipped_;
};

}  // namespace

std::unique_ptr<Operator> make_bag(const Instruction& instruction) { return std::make_unique<Bags<false>>(instruction); }
std::unique_ptr<Operator> make_bag_backward(const Instruction& instruction) { return std::make_unique<Bags<true>>(instruction); }

}  // namespace trainer::TRAINER_ISA
