// Whole training steps of a chain of dense and elementwise layers.
#pragma once

#include <algorithm>
#include <chrono>

#include "finite.h"
#include "losses.h"
#include "optimizers.h"
#include "product.h"

namespace trainer::TRAINER_ISA {

class DenseChain final : public Chain {
 public:
  DenseChain(std::vector<Stage> stages, Index capacity)
      : stages_(std::move(stages)), values_(stages_.size()), capacity_(capacity),
        partial_(ceil_div(capacity, kLanes<float>)) {
    Index widest = 0;
    for (std::size_t s = 0; s < stages_.size(); ++s) {
      const Stage& stage = stages_[s];
      widest = std::max(widest, stage.width);
      weights_ += stage.weight.size;
      for (std::size_t i = 0; i <= stage.after.size(); ++i)
        values_[s].push_back(memory_.emplace_back().panels(stage.width, capacity));
      for (const Parameter* p : {&stage.weight, &stage.bias})
        if (p->gradient) {
          trained_.push_back(p);
          lowest_ = std::min(lowest_, s);
        }
    }
    if (trained_.empty()) return;
    gradients_.resize(stages_.size());
    for (std::size_t s = lowest_; s < stages_.size(); ++s)
      gradients_[s] = memory_.emplace_back().panels(stages_[s].width, capacity);
    by_sample_ = memory_.emplace_back().panels(capacity, widest).data;
    for (const Parameter* p : trained_) squares_.resize(squares_.size() + ceil_div(p->size, kPiece));
  }

  Index train(const StepSettings& settings, const StepRange& range, int threads) override {
    using Clock = std::chrono::steady_clock;
    std::vector<double> rates(settings.groups.size());
    Index done = 0;
    with_team(range.batch, threads, [&](Team& team) {
      const auto began = Clock::now();
      while (done < range.steps) {
        for (std::size_t g = 0; g < rates.size(); ++g)
          rates[g] = range.rates[g] * (range.factors ? range.factors[done] : 1);
        Samples<float> batch = range.samples;
        batch.order += done * range.batch;
        batch.count = std::min(range.batch, batch.count - done * range.batch);
        range.losses[done] = measure(team, settings, batch, range.first_step + done);
        if (!std::isfinite(range.losses[done])) return;
        backward(team, batch.count);
        if (!is_safe(team, batch.count)) return;
        const bool fused = settings.clip_norm == 0;  // a norm needs every gradient first
        learn(team, settings, batch.count, fused ? rates.data() : nullptr);
        if (!fused) update(team, settings, rates.data());
        const double spent = std::chrono::duration<double>(Clock::now() - began).count();
        if (++done, spent + spent / done > range.seconds) return;
      }
    });
    return done;
  }

  float gradients(const StepSettings& settings, const Samples<float>& batch, Index step, int threads) override {
    float loss = 0;
    with_team(batch.count, threads, [&](Team& team) {
      loss = measure(team, settings, batch, step);
      if (!std::isfinite(loss)) return;
      backward(team, batch.count);
      learn(team, settings, batch.count, nullptr);
    });
    return loss;
  }

  void apply(const StepSettings& settings, const double* rates, int threads) override {
    with_team(1, threads, [&](Team& team) { update(team, settings, rates); });
  }

  void predict(const float* inputs, Index count, float* outputs, int threads) override {
    with_team(std::min(count, capacity_), threads, [&](Team& team) {
      for (Index first = 0; first < count; first += capacity_) {
        Samples<float> batch;
        batch.inputs = inputs + first * stages_.front().width;
        batch.count = std::min(capacity_, count - first);
        forward(team, batch);
        scatter(team, values_.back().back(), batch.count, outputs + first * stages_.back().width);
      }
    });
  }

  void read(Index stage, Index layer, Index count, float* out) override {
    with_team(1, 1, [&](Team& team) { scatter(team, values_[stage][layer], count, out); });
  }

 private:
  static constexpr Index kPiece = 8192;  // elements of a parameter in one task

  template <class F>
  void with_team(Index rows, int offered, F lead) {
    const int threads = Team::threads_for(3 * weights_ * std::max<Index>(rows, 16), offered);
    if (int(scratch_.size()) < threads) scratch_.resize(threads);
    Team::assemble<FlushDenormals>(threads, lead);
  }

  MaskKey key(std::size_t stage, std::size_t layer) const { return {seed_, step_, Index(stage << 20 | layer)}; }

  void elementwise_forward(std::size_t s, Block block) {
    for (std::size_t i = 0; i < stages_[s].after.size(); ++i) {
      const Elementwise layer = stages_[s].after[i];
      const Panels<float> from = values_[s][i], to = values_[s][i + 1];
      if (layer.function == Function::dropout) drop(layer.setting, key(s, i), from, to, block);
      else activate(layer, from, to, block);
    }
  }

  void elementwise_backward(std::size_t s, Panels<float> gradient, Block block) {
    for (std::size_t i = stages_[s].after.size(); i-- > 0;) {
      const Elementwise layer = stages_[s].after[i];
      if (layer.function == Function::dropout) drop(layer.setting, key(s, i), gradient, gradient, block);
      else pull_back(layer, values_[s][i], values_[s][i + 1], gradient, block);
    }
  }

  void forward(Team& team, const Samples<float>& batch) {
    for_sample_vectors<float>(team, batch.count, stages_[0].width, [&](Index first) {
      gather(batch.inputs, batch.order, batch.count, first, values_[0][0]);
      elementwise_forward(0, {0, stages_[0].width, first, first + 1});
    });
    for (std::size_t s = 1; s < stages_.size(); ++s)
      dense_outputs(team, scratch_.data(), stages_[s].weight.value, stages_[s].bias.value,
                    values_[s - 1].back(), values_[s][0], batch.count,
                    [&](Block block) { elementwise_forward(s, block); });
  }

  float measure(Team& team, const StepSettings& settings, const Samples<float>& batch, Index step) {
    seed_ = settings.seed;
    step_ = step;
    forward(team, batch);
    return mean_loss(team, settings.loss, batch, values_.back().back(), gradients_.back(), 1.f, partial_.data());
  }

  // The gradients at every dense layer's output. No parameter changes yet.
  void backward(Team& team, Index count) {
    const std::size_t top = stages_.size() - 1;
    elementwise_backward(top, gradients_[top], {0, stages_[top].width, 0, count});
    for (std::size_t s = top; s > lowest_; --s)
      dense_input_gradient(team, scratch_.data(), stages_[s].weight.value, gradients_[s], gradients_[s - 1], count,
                           [&](Block block) { elementwise_backward(s - 1, gradients_[s - 1], block); });
  }

  // A weight's gradient is a product of these, so it is finite if they are not huge. They are far fewer
  // than the weights, and are known before the first update.
  bool is_safe(Team& team, Index count) {
    factors_.clear();
    for (std::size_t s = lowest_; s < stages_.size(); ++s)
      for (const Panels<float>& each : {gradients_[s], values_[s - 1].back()})
        factors_.push_back({each.data, Panels<float>::size(each.rows, count)});
    return all_below<true>(team, factors_, 1e30f);
  }

  // With `rates`, each piece of a gradient updates its parameter at once and never reaches memory.
  void learn(Team& team, const StepSettings& settings, Index count, const double* rates) {
    for (std::size_t s = lowest_; s < stages_.size(); ++s) {
      const Parameter &weight = stages_[s].weight, &bias = stages_[s].bias;
      const Panels<float> dy = gradients_[s];
      const Index inputs = stages_[s - 1].width;
      if (bias.gradient) {
        dense_bias_gradient(team, dy, count, bias.gradient);
        if (rates) Update(settings, bias, rates[bias.group], 1)(0, bias.gradient, bias.size);
      }
      if (!weight.gradient) continue;
      const Panels<float> x{by_sample_, count};
      by_sample(team, values_[s - 1].back(), x);
      // Short rows would leave most of each vector idle, so they are updated as one run.
      if (rates && inputs >= 128) {
        std::array<const float*, 1 + kStates> tensors{weight.value};
        std::remove_copy(weight.state.begin(), weight.state.end(), tensors.begin() + 1, nullptr);
        auto fetch = [&](Block block) {
          for (const float* tensor : {tensors[0], tensors[1], tensors[2]})
            for (Index row = block.top; tensor && row < block.bottom; ++row)
              for (Index column = block.left; column < block.right; column += 16)
                __builtin_prefetch(tensor + row * inputs + column, 1, 2);
        };
        dense_weight_gradient(team, scratch_.data(), dy, x, inputs, fetch,
                              Update(settings, weight, rates[weight.group], 1));
        continue;
      }
      dense_weight_gradient(team, scratch_.data(), dy, x, inputs, [](Block) {},
                            [&](Index at, const float* values, Index n) {
                              std::memcpy(weight.gradient + at, values, n * sizeof(float));
                            });
      if (rates) update(team, settings, weight, rates, 1);
    }
  }

  template <class F>
  static void for_pieces(Team& team, const Parameter& p, F visit) {
    team.share(ceil_div(p.size, kPiece), 16 * p.size, [&](Index piece, int) {
      visit(piece, piece * kPiece, std::min(kPiece, p.size - piece * kPiece));
    });
  }

  void update(Team& team, const StepSettings& settings, const Parameter& p, const double* rates, float scale) {
    const Update step(settings, p, rates[p.group], scale);
    for_pieces(team, p, [&](Index, Index at, Index n) { step(at, p.gradient + at, n); });
  }

  void update(Team& team, const StepSettings& settings, const double* rates) {
    const float scale = settings.clip_norm > 0 ? std::min(settings.clip_norm / (norm(team) + 1e-6), 1.0) : 1;
    for (const Parameter* p : trained_) update(team, settings, *p, rates, scale);
  }

  double norm(Team& team) {
    double* squares = squares_.data();
    for (const Parameter* p : trained_) {
      for_pieces(team, *p, [&](Index piece, Index at, Index n) {
        Vec<float> sum{};
        for (Index i = 0; i < n; i += kLanes<float>) {
          const float* from = p->gradient + at + i;
          const Vec<float> g = n - i >= kLanes<float> ? load(from) : load(from, n - i);
          sum = multiply_add(g, g, sum);
        }
        squares[piece] = total(sum);
      });
      squares += ceil_div(p->size, kPiece);
    }
    double sum = 0;
    for (double square : squares_) sum += square;
    return std::sqrt(sum);
  }

  std::vector<Stage> stages_;
  std::vector<std::vector<Panels<float>>> values_;  // [stage][elementwise layers applied]
  Index capacity_, weights_ = 0, step_ = 0;
  std::uint64_t seed_ = 0;
  std::size_t lowest_ = stages_.size();  // the first stage that learns
  std::vector<const Parameter*> trained_;
  std::vector<double> partial_, squares_;
  std::vector<Buffer<float>> memory_;
  std::vector<Scratch<float>> scratch_;
  std::vector<Panels<float>> gradients_;  // [stage], at its dense layer's output
  std::vector<Span> factors_;
  float* by_sample_ = nullptr;
};

}  // namespace trainer::TRAINER_ISA
