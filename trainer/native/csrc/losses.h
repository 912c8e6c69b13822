// The three losses with their gradients, on outputs of [class][sample].
#pragma once

#include "functions.h"

namespace trainer::TRAINER_ISA {

// Each works on samples [first, first + kLanes), writes `gradient` and returns their losses.
// `targets` may be `gradient` itself. Lanes whose `scale` is 0 hold no sample.

template <class T>
Vec<T> cross_entropy(const Loss<T>& loss, const Samples<T>& samples, Index first, Panels<T> z,
                     Panels<T> gradient, Vec<T> scale) {
  using V = Vec<T>;
  Vec<Int<T>> label = splat(Int<T>(-1));
  if (samples.labels)
    for (Index i = 0; i < std::min(kLanes<T>, samples.count - first); ++i)
      if (Index y = samples.labels[samples.row(first + i)]; y != loss.ignore) label[i] = y;
  V largest = load(z.at(0, first));
  for (Index c = 1; c < z.rows; ++c) largest = at_least(largest, load(z.at(c, first)));
  auto share = [&](Index c) {  // of the loss that class c carries
    V target = samples.labels ? (label == Int<T>(c) ? splat(T(1)) : V{}) : load(gradient.at(c, first));
    target = multiply_add(target, splat(T(1 - loss.smoothing)), splat(T(loss.smoothing / z.rows)));
    if (samples.labels) target = label < 0 ? V{} : target;
    return loss.weights ? target * loss.weights[c] : target;
  };
  V sum{}, shares{}, value{};
  for (Index c = 0; c < z.rows; ++c) {
    const V shifted = load(z.at(c, first)) - largest, q = share(c);
    sum += exp_nonpositive(shifted);
    shares += q;
    value -= q == 0 ? V{} : q * shifted;  // a class ruled out by -inf costs nothing
  }
  const V spread = shares / sum;
  for (Index c = 0; c < z.rows; ++c) {
    const V slope = exp_nonpositive(load(z.at(c, first)) - largest) * spread - share(c);
    store(gradient.at(c, first), scale == 0 ? V{} : slope * scale);
  }
  for (Index i = 0; i < kLanes<T>; ++i)
    if (shares[i] != 0) value[i] += shares[i] * std::log(sum[i]);
  return value;
}

template <class T>
Vec<T> pointwise_loss(const Loss<T>& loss, Index first, Panels<T> z, Panels<T> gradient,
                      Vec<T> scale) {
  using V = Vec<T>;
  V value{};
  for (Index c = 0; c < z.rows; ++c) {
    const V x = load(z.at(c, first)), target = load(gradient.at(c, first));
    V slope;
    if (loss.kind == LossKind::squared_error) {
      value += (x - target) * (x - target);
      slope = 2 * (x - target);
    } else {
      const V smooth = multiply_add(target, splat(T(1 - loss.smoothing)), splat(T(loss.smoothing / 2)));
      const V positive = loss.weights ? smooth * loss.weights[c] : smooth, negative = 1 - smooth;
      V softplus = exp_nonpositive(-magnitude(x));
      for (Index i = 0; i < kLanes<T>; ++i) softplus[i] = std::log1p(softplus[i]);
      value += negative * (softplus + at_least(x, V{})) + positive * (softplus + at_least(-x, V{}));
      slope = negative * sigmoid(x) - positive * sigmoid(-x);
    }
    store(gradient.at(c, first), scale == 0 ? V{} : slope * scale);
  }
  return value;
}

// The mean loss; `gradient` gets its gradient times `scale`. `partial` has room for one value
// for each vector of samples. A label out of range gives NaN, and is never used as an index.
template <class T>
double mean_loss(Team& team, const Loss<T>& loss, const Samples<T>& samples, Panels<T> z,
                 Panels<T> gradient, T scale, double* partial) {
  const Index count = samples.count;
  double divisor = loss.kind == LossKind::cross_entropy ? count : count * z.rows;
  if (samples.labels) {
    divisor = 0;
    for (Index i = 0; i < count; ++i) {
      const Index y = samples.labels[samples.row(i)];
      if (y == loss.ignore) continue;
      if (y < 0 || y >= z.rows) return std::numeric_limits<double>::quiet_NaN();
      divisor += loss.weights ? loss.weights[y] : 1;
    }
  }
  for_sample_vectors<T>(team, count, 4 * z.rows, [&](Index first) {
    const Index present = std::min(kLanes<T>, count - first);
    Vec<T> scales{};
    for (Index i = 0; i < present && divisor != 0; ++i) scales[i] = T(scale / divisor);
    if (!samples.labels) gather(samples.targets, samples.order, count, first, gradient);
    const Vec<T> values = loss.kind == LossKind::cross_entropy
                              ? cross_entropy(loss, samples, first, z, gradient, scales)
                              : pointwise_loss(loss, first, z, gradient, scales);
    double sum = 0;
    for (Index i = 0; i < present; ++i) sum += values[i];
    partial[first / kLanes<T>] = sum;
  });
  double sum = 0;
  for (Index i = 0; i < ceil_div(count, kLanes<T>); ++i) sum += partial[i];
  return sum / divisor;
}

}  // namespace trainer::TRAINER_ISA
