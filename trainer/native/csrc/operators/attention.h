// Scaled dot-product attention without dropout, which stands for aten's flash attention on a CPU.
//
// attention: reads = [q (B, H, L, E), k (B, Hk, S, E), v (B, Hk, S, Ev), an additive mask (B, H, L, S) or none],
//            writes = [out (B, H, L, Ev), logsumexp (B, H, L)]
// attention_backward: reads = [dout, q, k, v, mask or none, out, logsumexp], writes = [dq, dk, dv]
// Both have integers = [is_causal] and numbers = [scale]. H is a multiple of Hk. The last axis has a unit stride, except in the
// mask and the logsumexp. A query whose scores are all -inf gives zeros, and a logsumexp of zero.
//
// Scores are made a block at a time, with a row for each key and a lane for each query. So the softmax never sums across a
// vector, keys and values are never transposed, and working memory does not grow with L or S.
#pragma once

#include "../functions.h"
#include "operator.h"
#include "packing.h"

namespace trainer::TRAINER_ISA::attention {

constexpr Index kPanel = 2 * kWidth;  // queries that go through the keys together, and the grain at which causality saves work

// c = a @ b, or c += a @ b, where the columns of b are adjacent.
TRAINER_INLINE void product(Matrix a, Matrix b, Index rows, Index columns, Index terms, float* c, Index c_row, bool adds) {
  const Run run{0, 0, terms};
  multiply({a.data, a.row, a.column, b.data, b.row, c, c_row, &run, 1, adds ? c : nullptr, c_row}, rows, columns);
}

// Gives each of `count` rows a lane. The rest of the last vector is zero, since leftover subnormal numbers would be slow.
inline void rows_to_lanes(Matrix from, Index count, Index features, float* to, Index pitch) {
  if (count % kWidth)
    for (Index e = 0; e < features; ++e) store(to + e * pitch + count / kWidth * kWidth, Floats{});
  copy_transposed(from.data, from.row, count, features, to, pitch);
}

inline float* start_of_row(const Context& context, const View& view, Index batch, Index head, Index row) {
  return context.data(view) + batch * view.strides[0] + head * view.strides[1] + row * view.strides[2];
}

inline Matrix rows_from(const Context& context, const View& view, Index batch, Index head, Index row) {
  return view ? Matrix{start_of_row(context, view, batch, head, row), view.strides[2], view.strides[3]} : Matrix{};
}

// What the two passes share. They take `Block` queries and `Block` keys at a time.
template <Index Block>
class Attention : public Operator {
 protected:
  static constexpr Index kPitch = Block + 16;  // of a row of lanes; the extra line spreads the rows over the cache

  Attention(const Instruction& instruction, Index first_read)
      : q_(instruction.reads[first_read]),
        k_(instruction.reads[first_read + 1]),
        v_(instruction.reads[first_read + 2]),
        mask_(instruction.reads[first_read + 3]),
        is_causal_(instruction.integers[0]),
        scale_(instruction.numbers[0]) {
    expect(q_.rank() == 4 && k_.rank() == 4 && v_.rank() == 4, "attention needs tensors of rank 4");
    batches_ = q_.sizes[0];
    heads_ = q_.sizes[1];
    queries_ = q_.sizes[2];
    features_ = q_.sizes[3];
    key_heads_ = k_.sizes[1];
    keys_ = k_.sizes[2];
    values_ = v_.sizes[3];
    expect_rows(q_, q_.sizes);
    expect_rows(k_, {batches_, key_heads_, keys_, features_});
    expect_rows(v_, {batches_, key_heads_, keys_, values_});
    if (mask_) expect_floats(mask_, {batches_, heads_, queries_, keys_});
    expect(heads_ % key_heads_ == 0, "attention needs a whole number of heads for each head of keys");
    const Index pairs = round_up(queries_, kWidth) * (is_causal_ ? std::min(keys_, queries_ / 2 + kPanel) : keys_);
    work = batches_ * heads_ * pairs * (features_ + values_ + 32);
    key_copy_ = reserve(Block * features_);
    value_copy_ = reserve(Block * values_);
    mask_copy_ = reserve(Block * kPanel);
  }

  static void expect_floats(const View& view, const std::vector<Index>& sizes) {
    expect(view && view.dtype == DType::float32 && view.sizes == sizes, "attention needs float32 tensors whose sizes agree");
  }

  static void expect_rows(const View& view, const std::vector<Index>& sizes) {
    expect_floats(view, sizes);
    expect(view.strides[3] == 1 || view.sizes[3] == 1, "attention needs a unit stride along the features");
  }

  // Returns the offset of so many floats in a thread's working memory.
  Index reserve(Index floats) { return std::exchange(scratch, scratch + round_up(floats, 16)); }

  // How many keys the queries before `end` can see.
  Index visible(Index end) const { return is_causal_ ? std::min(keys_, end) : keys_; }

  // Rows that lie far apart compete for the same sets of the cache, so they are copied if many panels will read them.
  static Matrix compact(Matrix rows, Index count, Index features, Index queries, float* copy) {
    if (rows.row == features || queries <= 2 * kPanel) return rows;
    copy_matrix(rows, count, features, copy, features);
    return {copy, features, 1};
  }

  // The queries from `query` and the keys from `key` whose scores are made together.
  struct Panel { Index query, queries, key, keys; };

  // Calls `visit(key, vector, score)` for each of a panel's products, after scaling and masking it.
  template <class F>
  TRAINER_INLINE void for_scores(const Panel& panel, const float* products, Index pitch, Matrix mask, float* memory,
                                 F visit) const {
    const float* added = mask.data ? memory + mask_copy_ : nullptr;
    if (added) copy_matrix(mask.from(panel.query, panel.key).transposed(), panel.keys, panel.queries, memory + mask_copy_, kPanel);
    const Floats scale = splat(scale_);
    const bool has_two = panel.queries > kWidth;
    auto score = [&](Index j, Index n) {
      const Floats x = load(products + j * pitch + n * kWidth);
      return added ? multiply_add(x, scale, load(added + j * kPanel + n * kWidth)) : x * scale;
    };
    const Index seen_by_all = is_causal_ ? std::clamp<Index>(panel.query - panel.key + 1, 0, panel.keys) : panel.keys;
    for (Index j = 0; j < seen_by_all; ++j) {
      visit(j, 0, score(j, 0));
      if (has_two) visit(j, 1, score(j, 1));
    }
    for (Index j = seen_by_all; j < panel.keys; ++j) {
      const int hidden = panel.key + j - panel.query;
      visit(j, 0, lane_numbers<float>() < hidden ? splat(-kInfinity) : score(j, 0));
      if (has_two) visit(j, 1, lane_numbers<float>() < hidden - int(kWidth) ? splat(-kInfinity) : score(j, 1));
    }
  }

  // Short sequences are shared in runs, since a task costs an atomic operation.
  template <class F>
  void share(const Context& context, Index count, F run) const {
    const Index tasks = std::clamp<Index>(work / 50'000, 1, count);
    context.team.share(tasks, work, [&](Index task, int thread) {
      for (Index i = count * task / tasks, end = count * (task + 1) / tasks; i < end; ++i) run(i, context.scratch(thread));
    });
  }

  const View &q_, &k_, &v_, &mask_;
  const bool is_causal_;
  const float scale_;
  Index batches_, heads_, key_heads_, queries_, keys_, features_, values_;
  Index key_copy_, value_copy_, mask_copy_;
};

inline void expect_counts(const Instruction& instruction, std::size_t reads, std::size_t writes) {
  expect(instruction.reads.size() == reads && instruction.writes.size() == writes, "attention has the wrong number of tensors");
  expect(instruction.integers.size() == 1 && instruction.numbers.size() == 1, "attention needs is_causal and a scale");
}

}  // namespace trainer::TRAINER_ISA::attention
