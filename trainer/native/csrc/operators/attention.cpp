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
#include "../functions.h"
#include "operator.h"
#include "packing.h"

namespace trainer::TRAINER_ISA {
namespace {

constexpr Index kWidth = kLanes<float>;
constexpr Index kPanel = 2 * kWidth;  // queries that go through the keys together, and the grain at which causality saves work

// c = a @ b, or c += a @ b, where the columns of b are adjacent.
TRAINER_INLINE void product(Matrix a, Matrix b, Index rows, Index columns, Index terms, float* c, Index c_row, bool adds) {
  const Run run{0, 0, terms};
  multiply({a.data, a.row, a.column, b.data, b.row, c, c_row, &run, 1, adds ? c : nullptr, c_row}, rows, columns);
}

// Gives each of `count` rows a lane. The rest of the last vector is zero, since leftover subnormal numbers would be slow.
void rows_to_lanes(Matrix from, Index count, Index features, float* to, Index pitch) {
  if (count % kWidth)
    for (Index e = 0; e < features; ++e) store(to + e * pitch + count / kWidth * kWidth, Floats{});
  copy_transposed(from.data, from.row, count, features, to, pitch);
}

float* start_of_row(const Context& context, const View& view, Index batch, Index head, Index row) {
  return context.data(view) + batch * view.strides[0] + head * view.strides[1] + row * view.strides[2];
}

Matrix rows_from(const Context& context, const View& view, Index batch, Index head, Index row) {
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
  TRAINER_INLINE void for_scores(const Panel& panel, const float* products, Index pitch, Matrix mask, float* memory, F visit) const {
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

constexpr Index kForwardBlock = 128, kBackwardBlock = 64;

class Forward final : public Attention<kForwardBlock> {
 public:
  explicit Forward(const Instruction& instruction)
      : Attention(instruction, 0), out_(instruction.writes[0]), logsumexp_(instruction.writes[1]) {
    expect_rows(out_, {batches_, heads_, queries_, values_});
    expect_floats(logsumexp_, {batches_, heads_, queries_});
    query_lanes_ = reserve(features_ * kPitch);
    out_lanes_ = reserve(values_ * kPitch);
    scores_ = reserve(kForwardBlock * kPanel);
    peaks_ = reserve(kForwardBlock);
    sums_ = reserve(kForwardBlock);
  }

  void run(const Context& context) const override {
    const Index blocks = ceil_div(queries_, kForwardBlock);
    share(context, batches_ * heads_ * blocks, [&](Index i, float* memory) {
      attend(context, i / blocks / heads_, i / blocks % heads_, i % blocks * kForwardBlock, memory);
    });
  }

 private:
  void attend(const Context& context, Index batch, Index head, Index top, float* memory) const {
    const Index count = std::min(kForwardBlock, queries_ - top), key_head = head / (heads_ / key_heads_);
    const Matrix mask = rows_from(context, mask_, batch, head, 0);
    float* scores = memory + scores_;
    rows_to_lanes(rows_from(context, q_, batch, head, top), count, features_, memory + query_lanes_, kPitch);
    for (Index key = 0; key < visible(top + count); key += kForwardBlock) {
      const Index keys = std::min(kForwardBlock, visible(top + count) - key);
      const Matrix k = compact(rows_from(context, k_, batch, key_head, key), keys, features_, count, memory + key_copy_);
      const Matrix v = compact(rows_from(context, v_, batch, key_head, key), keys, values_, count, memory + value_copy_);
      for (Index i = 0; i < count; i += kPanel) {
        const Index queries = std::min(kPanel, count - i), lanes = round_up(queries, kWidth);
        const Panel panel{top + i, queries, key, std::min(keys, visible(top + i + queries) - key)};
        product(k, {memory + query_lanes_ + i, kPitch, 1}, panel.keys, lanes, features_, scores, kPanel, false);
        exponentiate(panel, i, mask, memory);
        product(v.transposed(), {scores, kPanel, 1}, values_, lanes, panel.keys, memory + out_lanes_ + i, kPitch, key > 0);
      }
    }
    normalize(count, start_of_row(context, logsumexp_, batch, head, top), memory);
    copy_transposed(memory + out_lanes_, kPitch, values_, count, start_of_row(context, out_, batch, head, top), out_.strides[2]);
  }

  // Turns products into exponentials below each query's highest score so far, and rescales what earlier keys gave.
  void exponentiate(const Panel& panel, Index first_lane, Matrix mask, float* memory) const {
    float* scores = memory + scores_;
    Floats highest[2] = {splat(-kInfinity), splat(-kInfinity)};
    for_scores(panel, scores, kPanel, mask, memory, [&](Index j, Index n, Floats score) {
      store(scores + j * kPanel + n * kWidth, score);
      highest[n] = at_least(highest[n], score);
    });
    for (Index n = 0; n * kWidth < panel.queries; ++n) {
      const Index lane = first_lane + n * kWidth, keys = panel.keys;
      const Floats before = panel.key ? load(memory + peaks_ + lane) : splat(-kInfinity);
      const Floats peak = at_least(before, n ? highest[1] : highest[0]), shift = peak == -kInfinity ? Floats{} : peak;
      Floats sum{};
      for (Index j = 0; j < keys; ++j) {
        float* at = scores + j * kPanel + n * kWidth;
        const Floats weight = exp_nonpositive(load(at) - shift);
        store(at, weight);
        sum += weight;
      }
      if (panel.key) {
        const Floats factor = exp_nonpositive(before - shift);
        sum = multiply_add(load(memory + sums_ + lane), factor, sum);
        scale_lanes(memory + out_lanes_ + lane, factor);
      }
      store(memory + peaks_ + lane, peak);
      store(memory + sums_ + lane, sum);
    }
  }

  void normalize(Index count, float* logsumexp, float* memory) const {
    for (Index lane = 0; lane < count; lane += kWidth) {
      const Floats peak = load(memory + peaks_ + lane), found = load(memory + sums_ + lane);
      const Floats sum = found == 0 ? splat(1.f) : found;
      scale_lanes(memory + out_lanes_ + lane, 1 / sum);
      const Floats logs = (peak == -kInfinity ? Floats{} : peak) + logarithm(sum);
      for (Index i = 0; i < std::min(kWidth, count - lane); ++i) logsumexp[(lane + i) * logsumexp_.strides[2]] = logs[i];
    }
  }

  void scale_lanes(float* out, Floats factor) const {
    for (float* end = out + values_ * kPitch; out != end; out += kPitch) store(out, load(out) * factor);
  }

  const View &out_, &logsumexp_;
  Index query_lanes_, out_lanes_, scores_, peaks_, sums_;
};

// One thread takes a head of keys with all its heads of queries, so every gradient is summed in one order.
class Backward final : public Attention<kBackwardBlock> {
 public:
  explicit Backward(const Instruction& instruction)
      : Attention(instruction, 1),
        dout_(instruction.reads[0]),
        out_(instruction.reads[5]),
        logsumexp_(instruction.reads[6]),
        dq_(instruction.writes[0]),
        dk_(instruction.writes[1]),
        dv_(instruction.writes[2]) {
    expect_rows(out_, {batches_, heads_, queries_, values_});
    expect_rows(dout_, out_.sizes);
    expect_floats(logsumexp_, {batches_, heads_, queries_});
    expect_rows(dq_, q_.sizes);
    expect_rows(dk_, k_.sizes);
    expect_rows(dv_, v_.sizes);
    work = work * 5 / 2;
    query_copy_ = reserve(kBackwardBlock * features_);
    dout_copy_ = reserve(kBackwardBlock * values_);
    query_lanes_ = reserve(features_ * kPitch);
    dq_lanes_ = reserve(features_ * kPitch);
    dout_lanes_ = reserve(values_ * kPitch);
    weights_ = reserve(kBackwardBlock * kPitch);
    dscores_ = reserve(kBackwardBlock * kPitch);
    logs_ = reserve(kBackwardBlock);
    means_ = reserve(kBackwardBlock);
  }

  void run(const Context& context) const override {
    const Index group = heads_ / key_heads_;
    share(context, batches_ * key_heads_, [&](Index i, float* memory) {
      const Index batch = i / key_heads_, key_head = i % key_heads_;
      for (Index member = 0; member < group; ++member)
        for (Index top = 0; top < queries_; top += kBackwardBlock)
          differentiate(context, batch, key_head, key_head * group + member, top, member == 0, memory);
      for (Index key = visible(queries_); key < keys_; ++key) {
        std::fill_n(start_of_row(context, dk_, batch, key_head, key), features_, 0.f);
        std::fill_n(start_of_row(context, dv_, batch, key_head, key), values_, 0.f);
      }
    });
  }

 private:
  void differentiate(const Context& context, Index batch, Index key_head, Index head, Index top, bool is_first_head, float* memory) const {
    const Index count = std::min(kBackwardBlock, queries_ - top);
    const Matrix mask = rows_from(context, mask_, batch, head, 0);
    const Matrix q = compact(rows_from(context, q_, batch, head, top), count, features_, count, memory + query_copy_);
    const Matrix dout = compact(rows_from(context, dout_, batch, head, top), count, values_, count, memory + dout_copy_);
    rows_to_lanes(q, count, features_, memory + query_lanes_, kPitch);
    rows_to_lanes(dout, count, values_, memory + dout_lanes_, kPitch);
    describe_queries(dout, rows_from(context, out_, batch, head, top), start_of_row(context, logsumexp_, batch, head, top), count, memory);
    float *weights = memory + weights_, *dscores = memory + dscores_;
    for (Index key = 0; key < visible(top + count); key += kBackwardBlock) {
      const Index keys = std::min(kBackwardBlock, visible(top + count) - key);
      const Matrix k = compact(rows_from(context, k_, batch, key_head, key), keys, features_, count, memory + key_copy_);
      const Matrix v = compact(rows_from(context, v_, batch, key_head, key), keys, values_, count, memory + value_copy_);
      for (Index i = 0; i < count; i += kPanel) {
        const Index queries = std::min(kPanel, count - i), lanes = round_up(queries, kWidth);
        const Panel panel{top + i, queries, key, std::min(keys, visible(top + i + queries) - key)};
        product(k, {memory + query_lanes_ + i, kPitch, 1}, panel.keys, lanes, features_, weights + i, kPitch, false);
        product(v, {memory + dout_lanes_ + i, kPitch, 1}, panel.keys, lanes, values_, dscores + i, kPitch, false);
        differentiate_softmax(panel, i, mask, memory);
        product(k.transposed(), {dscores + i, kPitch, 1}, features_, lanes, panel.keys, memory + dq_lanes_ + i, kPitch, key > 0);
      }
      // On the diagonal, a panel's worth of keys was scored only against the queries from that panel on.
      const bool is_diagonal = is_causal_ && key == top, adds = !is_first_head || (top > 0 && !is_diagonal);
      for (Index j = 0, step = is_diagonal ? kPanel : keys; j < keys; j += step) {
        const Index rows = std::min(step, keys - j), corner = j * kPitch + j;
        float* dk = start_of_row(context, dk_, batch, key_head, key + j);
        float* dv = start_of_row(context, dv_, batch, key_head, key + j);
        product({dscores + corner, kPitch, 1}, q.from(j, 0), rows, features_, count - j, dk, dk_.strides[2], adds);
        product({weights + corner, kPitch, 1}, dout.from(j, 0), rows, values_, count - j, dv, dv_.strides[2], adds);
      }
    }
    copy_transposed(memory + dq_lanes_, kPitch, features_, count, start_of_row(context, dq_, batch, head, top), dq_.strides[2]);
  }

  // Gives each query's lane its logsumexp, and the weighted mean of the gradients at its weights, which is dout . out.
  void describe_queries(Matrix dout, Matrix out, const float* logsumexp, Index count, float* memory) const {
    const Index whole = (values_ - 1) / kWidth * kWidth;
    const FirstLanes last(values_ - whole);
    for (Index lane = 0; lane < count; lane += kWidth) {
      Floats sums[kWidth];
      for (Index n = 0; n < kWidth; ++n) {
        const Index i = std::min(lane + n, count - 1);
        const float *left = dout.data + i * dout.row, *right = out.data + i * out.row;
        Floats sum = last.load(left + whole) * last.load(right + whole);
        for (Index e = 0; e < whole; e += kWidth) sum = multiply_add(load(left + e), load(right + e), sum);
        sums[n] = sum;
        memory[logs_ + lane + n] = logsumexp[i * logsumexp_.strides[2]];
      }
      store(memory + means_ + lane, totals<float>(sums));
    }
  }

  // Turns the products with keys into weights, and the gradients at the weights into those at the products.
  void differentiate_softmax(const Panel& panel, Index first_lane, Matrix mask, float* memory) const {
    float *weights = memory + weights_ + first_lane, *dscores = memory + dscores_ + first_lane;
    const float *logs = memory + logs_ + first_lane, *means = memory + means_ + first_lane;
    const Floats scale = splat(scale_);
    for_scores(panel, weights, kPitch, mask, memory, [&](Index j, Index n, Floats score) {
      const Index at = j * kPitch + n * kWidth;
      const Floats weight = exp_nonpositive(score - load(logs + n * kWidth));
      store(weights + at, weight);
      store(dscores + at, weight * ((load(dscores + at) - load(means + n * kWidth)) * scale));
    });
  }

  const View &dout_, &out_, &logsumexp_, &dq_, &dk_, &dv_;
  Index query_copy_, dout_copy_, query_lanes_, dq_lanes_, dout_lanes_, weights_, dscores_, logs_, means_;
};

void expect_counts(const Instruction& instruction, std::size_t reads, std::size_t writes) {
  expect(instruction.reads.size() == reads && instruction.writes.size() == writes, "attention has the wrong number of tensors");
  expect(instruction.integers.size() == 1 && instruction.numbers.size() == 1, "attention needs is_causal and a scale");
}

}  // namespace

std::unique_ptr<Operator> make_attention(const Instruction& instruction) {
  expect_counts(instruction, 4, 2);
  return std::make_unique<Forward>(instruction);
}

std::unique_ptr<Operator> make_attention_backward(const Instruction& instruction) {
  expect_counts(instruction, 7, 3);
  return std::make_unique<Backward>(instruction);
}

}  // namespace trainer::TRAINER_ISA
