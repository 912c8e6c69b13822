// torch.optim's update rules. Fused and split steps both come here, so they give the same bits.
#pragma once

#include "simd.h"

namespace trainer::TRAINER_ISA {

// One parameter's update for one step. Making it counts the step.
class Update {
 public:
  Update(const Recipe& recipe, const Parameter& parameter, double rate, float scale)
      : parameter_(parameter), group_(recipe.groups[parameter.group]), scale_(scale),
        limit_(recipe.clip_value) {
    const double step = parameter.step ? *parameter.step += 1 : 1;
    if (group_.decoupled) shrink_ = 1 - rate * group_.weight_decay;
    if (group_.rule == Rule::adam) {
      rate /= 1 - std::pow(group_.momentum, step);
      correction_ = 1 / std::sqrt(1 - std::pow(group_.memory, step));
    }
    if (group_.rule == Rule::adagrad) rate /= 1 + (step - 1) * group_.lr_decay;
    rate_ = rate;
  }

  // Updates elements [offset, offset + count) from their `gradient`.
  __attribute__((noinline)) void operator()(Index offset, const float* gradient, Index count) const {
    const V momentum = splat<float>(group_.momentum), fresh = splat<float>(1 - group_.momentum);
    const V memory = splat<float>(group_.memory), forget = splat<float>(1 - group_.memory);
    const V eps = splat<float>(group_.eps), correction = splat(correction_);
    const bool variant = group_.variant, heavy = group_.momentum != 0;
    auto average = [=](V old, V value) { return multiply_add(old, memory, value * forget); };
    auto run = [&](auto direction) { sweep(offset, gradient, count, direction); };
    switch (group_.rule) {
      case Rule::sgd:  // momentum_buffer
        return run([=](V g, auto s) {
          if (!heavy) return g;
          const V velocity = s.set(0, multiply_add(s.get(0), momentum, g));
          return variant ? multiply_add(velocity, momentum, g) : velocity;
        });
      case Rule::adam:  // exp_avg, exp_avg_sq, max_exp_avg_sq
        return run([=](V g, auto s) {
          const V old = s.get(0), mean = s.set(0, multiply_add(g - old, fresh, old));
          V square = s.set(1, average(s.get(1), g * g));
          if (variant) square = s.set(2, at_least(square, s.get(2)));
          return mean / multiply_add(square_root(square), correction, eps);
        });
      case Rule::adagrad:  // sum
        return run([=](V g, auto s) {
          return g / (square_root(s.set(0, multiply_add(g, g, s.get(0)))) + eps);
        });
      case Rule::adadelta:  // square_avg, acc_delta
        return run([=](V g, auto s) {
          const V square = s.set(0, average(s.get(0), g * g)), deltas = s.get(1);
          const V delta = square_root((deltas + eps) / (square + eps)) * g;
          s.set(1, average(deltas, delta * delta));
          return delta;
        });
      case Rule::rmsprop:  // square_avg, momentum_buffer, grad_avg
        return run([=](V g, auto s) {
          V square = s.set(0, average(s.get(0), g * g));
          if (variant) {
            const V mean = s.set(2, average(s.get(2), g));
            square = multiply_add(-mean, mean, square);
          }
          const V move = g / (square_root(square) + eps);
          return heavy ? s.set(1, multiply_add(s.get(1), momentum, move)) : move;
        });
    }
  }

 private:
  using V = Vec<float>;

  // A vector's worth of each state tensor, or `count` elements at the end of a run.
  template <class Count>
  struct State {
    std::array<float*, 3> tensors;
    Index at;
    Count count;
    TRAINER_INLINE V get(int i) const { return load(tensors[i] + at, count); }
    TRAINER_INLINE V set(int i, V v) const { store(tensors[i] + at, v, count); return v; }
  };

  template <class F>
  TRAINER_INLINE void sweep(Index offset, const float* gradient, Index count, F direction) const {
    const V descent = splat(-rate_), shrink = splat(shrink_), scale = splat(scale_);
    const V limit = splat(limit_), decay = splat<float>(group_.decoupled ? 0 : group_.weight_decay);
    const bool adjusts = scale_ != 1 || limit_ > 0 || group_.weight_decay != 0, clips = limit_ > 0;
    float* const values = parameter_.value + offset;
    const auto tensors = parameter_.state;
    auto one = [&](Index i, auto n) __attribute__((always_inline)) {
      V value = load(values + i, n), g = load(gradient + i, n);
      if (adjusts) {
        g *= scale;
        if (clips) g = at_most(at_least(g, -limit), limit);
        g = multiply_add(value, decay, g);
        value *= shrink;
      }
      const V move = direction(g, State<decltype(n)>{tensors, offset + i, n});
      store(values + i, multiply_add(move, descent, value), n);
    };
    Index i = 0;
    for (; i + kLanes<float> <= count; i += kLanes<float>)
      one(i, std::integral_constant<Index, kLanes<float>>{});
    if (i < count) one(i, count - i);
  }

  const Parameter& parameter_;
  const Group& group_;
  float scale_, limit_, rate_, shrink_ = 1, correction_ = 1;
};

}  // namespace trainer::TRAINER_ISA
