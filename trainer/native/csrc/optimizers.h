// torch.optim's update rules. Fused and split steps both come here, so they give the same bits.
#pragma once

#include "simd.h"

namespace trainer::TRAINER_ISA {

// One parameter's update for one step. Making it counts the step. `outer` is the mode of the threads that will call it.
class Update {
 public:
  Update(const Optimizer& optimizer, const Parameter& parameter, double rate, float scale, Subnormals outer)
      : parameter_(parameter), group_(optimizer.groups[parameter.group]), value_(parameter.value), scale_(scale),
        limit_(optimizer.clip_value) {
    const double step = parameter.step ? *parameter.step += 1 : 1;
    if (group_.decoupled_weight_decay) shrink_ = 1 - rate * group_.weight_decay;
    if (group_.kind == OptimizerKind::adam) {
      rate /= 1 - std::pow(group_.beta1, step);
      correction_ = 1 / std::sqrt(1 - std::pow(group_.beta2, step));
    }
    if (group_.kind == OptimizerKind::adagrad) rate /= 1 + (step - 1) * group_.lr_decay;
    rate_ = rate;
    // The moments of a weight without a gradient decay into subnormal numbers and stay there. Any usual epsilon hides them.
    subnormals_ = group_.kind == OptimizerKind::sgd || group_.eps >= 1e-15 ? Subnormals::flushed : Subnormals::kept;
    changes_mode_ = subnormals_ != outer;
  }

  // Updates elements [offset, offset + count) from their `gradient`, which it clips in place as torch does.
  TRAINER_INLINE void operator()(Index offset, float* gradient, Index count) const {
    if (!changes_mode_) return apply(offset, gradient, count);
    const SubnormalMode mode(subnormals_);
    apply(offset, gradient, count);
  }

 private:
  using V = Vec<float>;

  __attribute__((noinline)) void apply(Index offset, float* gradient, Index count) const {
    const V momentum = splat<float>(group_.momentum), eps = splat<float>(group_.eps);
    const bool has_momentum = group_.momentum != 0;
    auto decaying = [](double decay) {
      return [kept = splat<float>(decay), fresh = splat<float>(1 - decay)](V old, V value) {
        return multiply_add(old, kept, value * fresh);
      };
    };
    auto run = [&](auto direction) { sweep(offset, gradient, count, direction); };
    switch (group_.kind) {
      case OptimizerKind::sgd:
        return run([=, nesterov = group_.nesterov](V g, auto s) {
          if (!has_momentum) return g;
          const V velocity = s.set(momentum_buffer, multiply_add(s.get(momentum_buffer), momentum, g));
          return nesterov ? multiply_add(velocity, momentum, g) : velocity;
        });
      case OptimizerKind::adam:
        return run([=, fresh = splat<float>(1 - group_.beta1), average = decaying(group_.beta2),
                    correction = splat(correction_), amsgrad = group_.amsgrad](V g, auto s) {
          const V old = s.get(exp_avg), mean = s.set(exp_avg, multiply_add(g - old, fresh, old));
          V square = s.set(exp_avg_sq, average(s.get(exp_avg_sq), g * g));
          if (amsgrad) square = s.set(max_exp_avg_sq, at_least(square, s.get(max_exp_avg_sq)));
          return mean / multiply_add(square_root(square), correction, eps);
        });
      case OptimizerKind::adagrad:
        return run([=](V g, auto s) {
          return g / (square_root(s.set(sum, multiply_add(g, g, s.get(sum)))) + eps);
        });
      case OptimizerKind::adadelta:
        return run([=, average = decaying(group_.rho)](V g, auto s) {
          const V square = s.set(square_avg, average(s.get(square_avg), g * g)), deltas = s.get(acc_delta);
          const V delta = square_root((deltas + eps) / (square + eps)) * g;
          s.set(acc_delta, average(deltas, delta * delta));
          return delta;
        });
      case OptimizerKind::rmsprop:
        return run([=, average = decaying(group_.alpha), centered = group_.centered](V g, auto s) {
          V square = s.set(square_avg, average(s.get(square_avg), g * g));
          if (centered) {
            const V mean = s.set(grad_avg, average(s.get(grad_avg), g));
            square = multiply_add(-mean, mean, square);
          }
          const V move = g / (square_root(square) + eps);
          return has_momentum ? s.set(momentum_buffer, multiply_add(s.get(momentum_buffer), momentum, move)) : move;
        });
    }
  }

  // A vector's worth of each state tensor, or `count` elements at the end of a run.
  template <class Count>
  struct StateAt {
    const std::array<float*, kStates>& tensors;
    Index at;
    Count count;
    TRAINER_INLINE V get(State i) const { return load(tensors[i] + at, count); }
    TRAINER_INLINE V set(State i, V v) const { store(tensors[i] + at, v, count); return v; }
  };

  template <class F>
  TRAINER_INLINE void sweep(Index offset, float* gradient, Index count, F direction) const {
    const V descent = splat(-rate_), shrink = splat(shrink_), scale = splat(scale_);
    const V limit = splat(limit_), decay = splat<float>(group_.decoupled_weight_decay ? 0 : group_.weight_decay);
    const bool has_limit = limit_ > 0, clips = scale_ != 1 || has_limit, adjusts = clips || group_.weight_decay != 0;
    float* const values = value_ + offset;
    const auto tensors = parameter_.state;
    auto one = [&](Index i, auto n) __attribute__((always_inline)) {
      V value = load(values + i, n), g = load(gradient + i, n);
      if (adjusts) {
        g *= scale;
        if (has_limit) g = at_most(at_least(g, -limit), limit);
        if (clips) store(gradient + i, g, n);
        g = multiply_add(value, decay, g);
        value *= shrink;
      }
      const V move = direction(g, StateAt<decltype(n)>{tensors, offset + i, n});
      store(values + i, multiply_add(move, descent, value), n);
    };
    Index i = 0;
    for (; i + kLanes<float> <= count; i += kLanes<float>)
      one(i, std::integral_constant<Index, kLanes<float>>{});
    if (i < count) one(i, count - i);
  }

  const Parameter& parameter_;
  const Group& group_;
  float* value_;
  Subnormals subnormals_;
  bool changes_mode_;
  float scale_, limit_, rate_, shrink_ = 1, correction_ = 1;
};

}  // namespace trainer::TRAINER_ISA
