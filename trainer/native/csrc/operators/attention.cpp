// Attention's forward pass, with a softmax that is brought up to date for each block of keys.
#include "attention.h"

namespace trainer::TRAINER_ISA {
namespace {

using namespace attention;

constexpr Index kBlock = 128;

class Forward final : public Attention<kBlock> {
 public:
  explicit Forward(const Instruction& instruction)
      : Attention(instruction, 0), out_(instruction.writes[0]), logsumexp_(instruction.writes[1]) {
    expect_rows(out_, {batches_, heads_, queries_, values_});
    expect_floats(logsumexp_, {batches_, heads_, queries_});
    query_lanes_ = reserve(features_ * kPitch);
    out_lanes_ = reserve(values_ * kPitch);
    scores_ = reserve(kBlock * kPanel);
    peaks_ = reserve(kBlock);
    sums_ = reserve(kBlock);
  }

  void run(const Context& context) const override {
    const Index blocks = ceil_div(queries_, kBlock);
    share(context, batches_ * heads_ * blocks, [&](Index i, float* memory) {
      attend(context, i / blocks / heads_, i / blocks % heads_, i % blocks * kBlock, memory);
    });
  }

 private:
  void attend(const Context& context, Index batch, Index head, Index top, float* memory) const {
    const Index count = std::min(kBlock, queries_ - top), key_head = head / (heads_ / key_heads_);
    const Matrix mask = rows_from(context, mask_, batch, head, 0);
    float* scores = memory + scores_;
    rows_to_lanes(rows_from(context, q_, batch, head, top), count, features_, memory + query_lanes_, kPitch);
    for (Index key = 0; key < visible(top + count); key += kBlock) {
      const Index keys = std::min(kBlock, visible(top + count) - key);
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

}  // namespace

std::unique_ptr<Operator> make_attention(const Instruction& instruction) {
  expect_counts(instruction, 4, 2);
  return std::make_unique<Forward>(instruction);
}

}  // namespace trainer::TRAINER_ISA
