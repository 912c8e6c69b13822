// The functions of trainer.ops, in float32 and float64: short programs that are put together on each call.
#pragma once

#include <deque>

#include "elementwise.h"
#include "losses.h"
#include "product.h"
#include "stage.h"
#include "weight_gradient.h"

namespace trainer::TRAINER_ISA {

inline int dense_threads(Index rows, Index inputs, Index outputs, int offered) {
  return Team::threads_for(std::max<Index>(rows, 16) * inputs * outputs, offered);
}

template <class T>
class Call {
 public:
  Rows value(Index count) { return {(rows_ += count) - count, count}; }

  Place tensor(const T* data) {
    tensors_.push_back(const_cast<T*>(data));
    return {data ? Index(tensors_.size()) - 1 : -1};
  }

  Index source(Source source) {
    sources_.push_back(source);
    return sources_.size() - 1;
  }

  Rows gather(const T* data, Index width) {
    Operation op{Kind::gather, {}, {}, {value(width)}};
    op.source = source({data, Type::floating, width});
    return add<Gather<T>>(op).op.writes[0];
  }

  void scatter(Rows rows, T* to) {
    Operation op{Kind::scatter, {}, {rows}};
    op.source = tensor(to).tensor;
    if (to) add<Scatter<T>>(op);
  }

  template <class K>
  const K& add(Operation op) {
    auto kernel = std::make_unique<K>(operations_.emplace_back(std::move(op)));
    const K& made = *kernel;
    (is_across_samples(made.op.kind) ? across_ : within_).add(std::move(kernel));
    return made;
  }

  // Memory is kept between calls by each calling thread, because fresh pages cost as much as the arithmetic.
  Frame<T>& frame(Index samples) {
    static thread_local Buffer<T> arena;
    frame_.batch = {sources_.data(), nullptr, 0, samples};
    frame_.stride = Frame<T>::stride_for(rows_);
    frame_.arena = arena.reserve(std::max<Index>(1, frame_.vectors()) * frame_.stride);
    frame_.results = frame_.tensors = tensors_.data();
    return frame_;
  }

  void run(const Frame<T>& frame, int threads) {
    static thread_local Scratch<T> kept;
    Scratch<T>& scratch = kept;
    scratch.reserve(threads, std::max(within_.scratch, across_.scratch));
    Team::assemble(threads, Subnormals::kept, [&](Team& team) {
      within_.run(team, frame, scratch);
      across_.run(team, frame, scratch);
    });
  }

 private:
  std::deque<Operation> operations_;
  std::vector<T*> tensors_;
  std::vector<Source> sources_;
  Stage<T> within_, across_;
  Frame<T> frame_;
  Index rows_ = 0;
};

inline Operation shaped(Operation op, Index outputs, Index inputs, Index output_stride, Index input_stride) {
  op.outputs = outputs, op.inputs = inputs, op.output_stride = output_stride, op.input_stride = input_stride;
  return op;
}

template <class T>
void dense_forward(const DenseCall<T>& dense, const T* bias, T* out, int threads) {
  Call<T> call;
  const Rows x = call.gather(dense.x, dense.inputs), y = call.value(dense.outputs);
  const Operation product{Kind::product, {}, {x}, {y}, {call.tensor(dense.weight), call.tensor(bias)}};
  call.template add<Product<T>>(shaped(product, dense.outputs, dense.inputs, dense.inputs, 1));
  if (dense.activation != Function::none) call.template add<Map<T>>({Kind::map, dense.activation, {y}, {y}});
  call.scatter(y, out);
  call.run(call.frame(dense.rows), dense_threads(dense.rows, dense.inputs, dense.outputs, threads));
}

template <class T>
void dense_backward(const DenseCall<T>& dense, const T* out, const T* dout, T* dinput, T* dweight, T* dbias, int threads) {
  Call<T> call;
  const Rows dy = call.gather(dout, dense.outputs);
  if (dense.activation != Function::none)
    call.template add<MapBack<T>>({Kind::map_back, dense.activation, {call.gather(out, dense.outputs), dy}, {dy}});
  if (dinput) {
    const Operation product{Kind::product, {}, {dy}, {call.value(dense.inputs)}, {call.tensor(dense.weight)}};
    call.template add<Product<T>>(shaped(product, dense.inputs, dense.outputs, 1, dense.inputs));
    call.scatter(product.writes[0], dinput);
  }
  if (dweight) {
    const Operation gradient{Kind::weight_gradient, {}, {call.gather(dense.x, dense.inputs), dy}, {}, {call.tensor(dweight), call.tensor(dbias)}};
    call.template add<WeightGradient<T>>(shaped(gradient, dense.outputs, dense.inputs, dense.inputs, 1));
  } else if (dbias) {
    call.template add<Collect<T>>({Kind::collect, {}, {dy}, {}, {call.tensor(dbias)}});
  }
  call.run(call.frame(dense.rows), dense_threads(dense.rows, dense.inputs, dense.outputs, threads));
}

template <class T>
double softmax_cross_entropy(const T* logits, const Index* labels, Index rows, Index classes, T* dlogits, int threads) {
  Call<T> call;
  Operation op{Kind::loss, Function::cross_entropy, {call.gather(logits, classes)}, {call.value(1), call.value(classes)}};
  op.outputs = classes, op.index = -100, op.source = call.source({labels, Type::int64, 1});
  const Loss<T>& loss = call.template add<Loss<T>>(op);
  call.scatter(op.writes[1], dlogits);
  Frame<T>& frame = call.frame(rows);
  const double divisor = loss.divisor(frame);
  if (frame.has_fault) return std::numeric_limits<double>::quiet_NaN();
  frame.scale = divisor == 0 ? 0 : 1 / divisor;
  call.run(frame, Team::threads_for(64 * rows * classes, threads));
  return loss.sum(frame) / divisor;
}

}  // namespace trainer::TRAINER_ISA
