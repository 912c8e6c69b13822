// The losses with their gradients, on outputs of [position][class]. `a` is the label smoothing, where there is any.
#pragma once

#include "functions.h"
#include "kernel.h"

namespace trainer::TRAINER_ISA {

template <class T>
class Loss final : public Kernel<T> {
 public:
  using Kernel<T>::op;
  using V = Vec<T>;
  explicit Loss(const Operation& operation) : Kernel<T>(operation) { this->work *= 4; }

  // What the sum of the losses is divided by. A label out of range is a fault, and is never used as an index.
  double divisor(const Frame<T>& frame) const {
    const T* classes = frame.at(op.tensor(0));
    const double unlabelled = op.positions * (op.function == Function::cross_entropy ? 1 : op.outputs);
    double sum = 0, weights = 0;
    for (Index i = 0; i < frame.batch.count; ++i) {
      const Index row = frame.batch.row(i);
      double own = op.source < 0 ? unlabelled : 0;
      for (Index p = 0; op.source >= 0 && p < op.positions; ++p) {
        const Index y = label(frame, row, p);
        if (y == op.index) continue;
        if (y < 0 || y >= op.outputs) frame.has_fault = true;
        else own += classes ? classes[y] : 1;
      }
      sum += own * weight(frame, row), weights += weight(frame, row);
    }
    return op.weights >= 0 && weights == 0 ? 1 : sum;  // a batch whose samples all weigh nothing has no loss
  }

  double sum(const Frame<T>& frame) const {
    double sum = 0;
    for (Index v = 0; v < frame.vectors(); ++v)
      for (Index p = 0; p < op.positions; ++p)
        for (Index i = 0; i < frame.live(v); ++i) sum += frame.at(v, op.writes[0])[p][i];
    return sum;
  }

  void run(const Frame<T>& frame, Piece piece, T*) const override {
    const Range positions = piece.of(op.positions);
    for (Index v = piece.first; v < piece.last; ++v) {
      V weights;
      for (Index i = 0; i < kLanes<T>; ++i) weights[i] = weight(frame, frame.row(v, i));
      for (Index p = positions.begin; p < positions.end; ++p) {
        const Index row = p * op.outputs;
        const Operands at{frame.at(v, op.reads[0]) + row, op.read(1) ? frame.at(v, op.reads[1]) + row : nullptr,
                          frame.at(v, op.writes[1]) + row, frame.at(op.tensor(0)), weights * frame.scale};
        Mask<T> labels = splat(Int<T>(-1));
        for (Index i = 0; op.source >= 0 && i < kLanes<T>; ++i)
          if (const Index y = label(frame, frame.row(v, i), p); y != op.index && y >= 0 && y < op.outputs) labels[i] = y;
        V& value = frame.at(v, op.writes[0])[p];
        if (op.function == Function::cross_entropy) value = weights * cross_entropy(at, labels);
        else value = weights * pointwise(at);
      }
    }
  }

 private:
  struct Operands {
    const V *z, *targets;
    V* gradient;
    const T* classes;  // their weights; for binary cross-entropy, of the positives
    V scale;
  };

  Index label(const Frame<T>& frame, Index row, Index position) const {
    const Source& labels = frame.batch.sources[op.source];
    return static_cast<const Index*>(labels.data)[labels.start(row) + position];
  }
  T weight(const Frame<T>& frame, Index row) const {
    if (op.weights < 0) return 1;
    const Source& weights = frame.batch.sources[op.weights];
    return static_cast<const T*>(weights.data)[weights.start(row)];
  }

  V cross_entropy(const Operands& at, Mask<T> labels) const {
    const V kept = splat(T(1 - op.a)), even = splat(T(op.a / op.outputs));
    const V hit = labels < 0 ? V{} : kept + even, miss = labels < 0 ? V{} : even;
    V largest = at.z[0];
    for (Index c = 1; c < op.outputs; ++c) largest = at_least(largest, at.z[c]);
    auto share = [&](Index c) {  // of the loss that class c carries
      const V target = at.targets ? multiply_add(at.targets[c], kept, even) : labels == Int<T>(c) ? hit : miss;
      return at.classes ? target * at.classes[c] : target;
    };
    V sum{}, shares{}, value{};
    for (Index top = 0; top < op.outputs; top += 256) {  // a vocabulary's sum would lose its small terms in one go
      V part{}, its_shares{}, its_value{};
      for (Index c = top; c < std::min(op.outputs, top + 256); ++c) {
        const V shifted = at.z[c] - largest, q = share(c);
        part += at.gradient[c] = exp_nonpositive(shifted);
        its_shares += q;
        its_value -= q == 0 ? V{} : q * shifted;  // a class ruled out by -inf costs nothing
      }
      sum += part, shares += its_shares, value += its_value;
    }
    const V spread = shares / sum;
    for (Index c = 0; c < op.outputs; ++c) at.gradient[c] = (at.gradient[c] * spread - share(c)) * at.scale;
    for (Index i = 0; i < kLanes<T>; ++i)
      if (shares[i] != 0) value[i] += shares[i] * std::log(sum[i]);
    return value;
  }

  V pointwise(const Operands& at) const {
    const float a = op.a, b = op.b;
    V value{};
    for (Index c = 0; c < op.outputs; ++c) {
      const V x = at.z[c], error = x - at.targets[c];
      V slope;
      if (op.function == Function::squared_error) {
        value += error * error;
        slope = 2 * error;
      } else if (op.function == Function::huber) {
        const V size = magnitude(error), sign = error > 0 ? splat(1.f) : error < 0 ? splat(-1.f) : error;
        value += b * (size < a ? 0.5f * size * size / a : size - 0.5f * a);
        slope = b * (size < a ? error / a : sign);
      } else {
        const V smooth = multiply_add(at.targets[c], splat(1 - a), splat(a / 2));
        const V positive = at.classes ? smooth * at.classes[c] : smooth, negative = 1 - smooth;
        value += negative * softplus(x) + positive * softplus(-x);
        slope = negative * sigmoid(x) - positive * sigmoid(-x);
      }
      at.gradient[c] = slope * at.scale;
    }
    return value;
  }
};

}  // namespace trainer::TRAINER_ISA
