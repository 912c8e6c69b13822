// Look-ups by a tensor of indices, and the sums that are their gradients.
//
// Both have `indices` and `values` of one shape, and a `table` with one more axis in front, along which the indices choose.
// The integers say whether a negative index counts from the end, and which index, if any, is passed over.
//
//   gather        reads [table, indices], writes [values]
//   scatter_add   reads [values, indices], adds to [table]
#include "microkernel.h"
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
    for (Index i = 0; i < values.rank(); ++i)
      axes_.push_back({values.sizes[i], table.strides[i + 1], indices_.strides[i], values.strides[i]});
    if (const Axis last = axes_.back(); last.indices == 0 && last.table == 1 && last.values == 1) {
      length_ = last.size;
      axes_.pop_back();
    }
    if (axes_.empty()) axes_.push_back({1, 0, 0, 0});
    look_ups_ = values.numel() / length_;
    work = 6 * values.numel() + 24 * look_ups_;
  }

  // Calls `visit(index, offset in the table, offset in the values)` for the look-ups from `first` up to `last`.
  template <class F>
  TRAINER_INLINE void each(const Context& context, Index first, Index last, F visit) const {
    const Index* indices = context.data<Index>(indices_);
    const Index limit = table_.sizes[0], stride = table_.strides[0], wrap = wraps_ ? limit : 0, skipped = skipped_;
    const Axis inner = axes_.back();
    for (Index at = first, count; at < last; at += count) {
      Index in_table = 0, in_indices = 0, in_values = 0, rest = at;
      for (auto axis = axes_.rbegin(); axis != axes_.rend(); rest /= axis++->size) {
        in_table += rest % axis->size * axis->table;
        in_indices += rest % axis->size * axis->indices;
        in_values += rest % axis->size * axis->values;
      }
      count = std::min(last - at, inner.size - at % inner.size);
      for (Index i = 0; i < count; ++i) {
        Index index = indices[in_indices + i * inner.indices];
        index += index < 0 ? wrap : 0;
        if (index < 0 || index >= limit) return context.fail();
        if (index != skipped) visit(index, in_table + i * inner.table + index * stride, in_values + i * inner.values);
      }
    }
  }

  struct Axis { Index size, table, indices, values; };  // with its strides

  const View &table_, &indices_, &values_;
  bool wraps_;
  Index skipped_;
  Index length_ = 1;        // of the run that one index serves, which is flat on both sides
  Index look_ups_;          // how many such runs there are
  std::vector<Axis> axes_;  // along which they lie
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
    const Index parts = context.team.size(), length = length_;
    context.team.share(parts, work, [&](Index part, int) {
      const Index first = look_ups_ * part / parts, last = look_ups_ * (part + 1) / parts;
      if (length == 1) each(context, first, last, [=](Index, Index from, Index to) { values[to] = table[from]; });
      else each(context, first, last, [=](Index, Index from, Index to) { copy_run(table + from, values + to, length); });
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
    const Index length = length_, parts = length >= 64 ? context.team.size() : 1, rows = ceil_div(table_.sizes[0], parts);
    if (length == 1) return each(context, 0, look_ups_, [=](Index, Index to, Index from) { table[to] += values[from]; });
    context.team.share(parts, work, [&](Index part, int) {
      each(context, 0, look_ups_, [=](Index index, Index to, Index from) {
        if (index < part * rows || index >= (part + 1) * rows) return;
        for_each_vector(length, [=](Index i, auto lanes) {
          lanes.write(table + to + i, lanes.read(table + to + i) + lanes.read(values + from + i));
        });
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
