// Attention's backward pass, which makes the weights again from the logsumexp.
#include "attention.h"

namespace trainer::TRAINER_ISA {
namespace {

using namespace attention;

constexpr Index kBlock = 64;

// One thread takes a head of keys with all its heads of queries, so every gradient is summed in one order.
class Backward final : public Attention<kBlock> {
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
    query_copy_ = reserve(kBlock * features_);
    dout_copy_ = reserve(kBlock * values_);
    query_lanes_ = reserve(features_ * kPitch);
    dq_lanes_ = reserve(features_ * kPitch);
    dout_lanes_ = reserve(values_ * kPitch);
    weights_ = reserve(kBlock * kPitch);
    dscores_ = reserve(kBlock * kPitch);
    logs_ = reserve(kBlock);
    means_ = reserve(kBlock);
  }

  void run(const Context& context) const override {
    const Index group = heads_ / key_heads_;
    share(context, batches_ * key_heads_, [&](Index i, float* memory) {
      const Index batch = i / key_heads_, key_head = i % key_heads_;
      for (Index member = 0; member < group; ++member)
        for (Index top = 0; top < queries_; top += kBlock) differentiate(context, batch, key_head, member, top, memory);
      for (Index key = visible(queries_); key < keys_; ++key) {
        std::fill_n(start_of_row(context, dk_, batch, key_head, key), features_, 0.f);
        std::fill_n(start_of_row(context, dv_, batch, key_head, key), values_, 0.f);
      }
    });
  }

 private:
  void differentiate(const Context& context, Index batch, Index key_head, Index member, Index top, float* memory) const {
    const Index count = std::min(kBlock, queries_ - top), head = key_head * (heads_ / key_heads_) + member;
    const Matrix mask = rows_from(context, mask_, batch, head, 0);
    const Matrix q = compact(rows_from(context, q_, batch, head, top), count, features_, count, memory + query_copy_);
    const Matrix dout = compact(rows_from(context, dout_, batch, head, top), count, values_, count, memory + dout_copy_);
    rows_to_lanes(q, count, features_, memory + query_lanes_, kPitch);
    rows_to_lanes(dout, count, values_, memory + dout_lanes_, kPitch);
    const Matrix out = rows_from(context, out_, batch, head, top);
    describe_queries(dout, out, start_of_row(context, logsumexp_, batch, head, top), count, memory);
    float *weights = memory + weights_, *dscores = memory + dscores_;
    for (Index key = 0; key < visible(top + count); key += kBlock) {
      const Index keys = std::min(kBlock, visible(top + count) - key);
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
      const bool is_diagonal = is_causal_ && key == top, adds = member > 0 || (top > 0 && !is_diagonal);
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

}  // namespace

std::unique_ptr<Operator> make_attention_backward(const Instruction& instruction) {
  expect_counts(instruction, 7, 3);
  return std::make_unique<Backward>(instruction);
}

}  // namespace trainer::TRAINER_ISA
