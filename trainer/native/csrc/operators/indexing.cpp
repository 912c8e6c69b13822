// Look-ups by a tensor of indices, and the sums that are their gradients.
//
// Both have `indices` and `values` of one shape, and a `table` with one more axis in front, along which the indices choose.
// The integers say whether a negative index counts from the end, and which index, if any, is passed over.
//
//   gather        reads [table, indices], writes [values]
//   scatter_add   reads [values, indices], adds to [table]
#include "strided.h"

namespace trainer::TRAINER_ISA {
namespace {

class Indexing : public Operator {
 protected:
  Indexing(const Instruction& instruction, const View& table, const View& values)
      : table_(table), indices_(instruction.reads.at(1)), values_(values) {
    expect(table && indices_ && values && instruction.integers.size() == 2, "a look-up is malformed");
    expect(indices_.dtype == DType::int64 && table.dtype == values.dtype, "a look-up has the wrong types");
    expect(values.rank() > 0 && values.rank() <= kMostAxes && indices_.sizes == values.sizes, "indices do not fit their values");
    expect(table.rank() == values.rank() + 1 && std::equal(values.sizes.begin(), values.sizes.end(), table.sizes.begin() + 1),
           "a table does not fit its values");
    wraps_ = instruction.integers[0];
    skipped_ = instruction.integers[1];
    length_ = values.sizes.back();
    runs_ = values.numel() / length_;
    are_rows_ = indices_.strides.back() == 0 && table.strides.back() == 1 && values.strides.back() == 1;
    work = values.numel() * (are_rows_ ? 6 : 24) + 100 * runs_;
  }

  // Calls `visit(index, offset in the table, offset in the values, count)` for the runs [first, last) along the last axis.
  template <class F>
  TRAINER_INLINE void each(const Context& context, Index first, Index last, F visit) const {
    const Index* indices = context.data<Index>(indices_);
    const Index outer = values_.rank() - 1, limit = table_.sizes[0];
    Index place[kMostAxes];
    for (Index axis = outer - 1, rest = first; axis >= 0; rest /= values_.sizes[axis--]) place[axis] = rest % values_.sizes[axis];
    for (Index run = first; run < last; ++run) {
      Index in_table = 0, in_indices = 0, in_values = 0;
      for (Index axis = 0; axis < outer; ++axis) {
        in_table += place[axis] * table_.strides[axis + 1];
        in_indices += place[axis] * indices_.strides[axis];
        in_values += place[axis] * values_.strides[axis];
      }
      for (Index i = 0; i < (are_rows_ ? 1 : length_); ++i) {
        Index index = indices[in_indices + i * indices_.strides.back()];
        if (index < 0 && wraps_) index += limit;
        if (index < 0 || index >= limit) return context.fail();
        if (index == skipped_) continue;
        visit(index, in_table + index * table_.strides[0] + i * table_.strides.back(), in_values + i * values_.strides.back(),
              are_rows_ ? length_ : 1);
      }
      for (Index axis = outer - 1; axis >= 0 && ++place[axis] == values_.sizes[axis]; --axis) place[axis] = 0;
    }
  }

  const View &table_, &indices_, &values_;
  bool wraps_;
  bool are_rows_;  // whether one index serves a whole run, which is flat on both sides
  Index skipped_, length_, runs_;
};

template <class T>
class Gather final : public Indexing {
 public:
  explicit Gather(const Instruction& instruction) : Indexing(instruction, instruction.reads.at(0), instruction.writes.at(0)) {
    expect(skipped_ < 0, "a gather passes over no index");
  }

  void run(const Context& context) const override {
    const T* table = context.data<T>(table_);
    T* values = context.data<T>(values_);
    const Index parts = std::min<Index>(runs_, context.team.size());
    context.team.share(parts, work, [&](Index part, int) {
      each(context, runs_ * part / parts, runs_ * (part + 1) / parts, [&](Index, Index from, Index to, Index count) {
        if (count == 1) values[to] = table[from];
        else copy_run(table + from, values + to, count);
      });
    });
  }
};

class ScatterAdd final : public Indexing {
 public:
  explicit ScatterAdd(const Instruction& instruction) : Indexing(instruction, instruction.writes.at(0), instruction.reads.at(0)) {
    expect(table_.dtype == DType::float32, "only floats are added");
  }

  // Each thread reads all the indices, and adds to its own share of the table. So every sum is made in order.
  void run(const Context& context) const override {
    float* table = context.data(table_);
    const float* values = context.data(values_);
    const Index parts = are_rows_ && length_ >= 64 ? context.team.size() : 1, rows = ceil_div(table_.sizes[0], parts);
    context.team.share(parts, work, [&](Index part, int) {
      each(context, 0, runs_, [&](Index index, Index to, Index from, Index count) {
        if (index < part * rows || index >= (part + 1) * rows) return;
        Index i = 0;
        for (; i + kLanes<float> <= count; i += kLanes<float>) store(table + to + i, load(table + to + i) + load(values + from + i));
        for (; i < count; ++i) table[to + i] += values[from + i];
      });
    });
  }
};

}  // namespace

std::unique_ptr<Operator> make_gather(const Instruction& instruction) {
  const DType dtype = instruction.reads.at(0).dtype;
  if (dtype == DType::float32) return std::make_unique<Gather<float>>(instruction);
  expect(dtype == DType::int64, "only floats and 64-bit integers are gathered");
  return std::make_unique<Gather<Index>>(instruction);
}

std::unique_ptr<Operator> make_scatter_add(const Instruction& instruction) { return std::make_unique<ScatterAdd>(instruction); }

}  // namespace trainer::TRAINER_ISA
