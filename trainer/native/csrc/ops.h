// The kernels behind trainer.ops: row-major in, row-major out.
#pragma once

#include "losses.h"
#include "product.h"

namespace trainer::TRAINER_ISA {

struct KeepDenormals {};

// Kept between calls by each calling thread, because fresh pages cost as much as the arithmetic.
template <class T>
struct Workspace {
  Buffer<T> buffers[4];
  std::vector<Scratch<T>> scratch;

  static Workspace& get(int threads) {
    static thread_local Workspace space;
    if (int(space.scratch.size()) < threads) space.scratch.resize(threads);
    return space;
  }
};

inline int dense_threads(Index rows, Index inputs, Index outputs, int offered) {
  return Team::threads_for(std::max<Index>(rows, 16) * inputs * outputs, offered);
}

template <class T>
void gather_all(Team& team, const T* rows, Index count, Panels<T> to) {
  for_sample_vectors<T>(team, count, to.rows, [&](Index first) { gather<T>(rows, nullptr, count, first, to); });
}

template <class T>
void dense_forward(const DenseCall<T>& call, const T* bias, T* out, int threads) {
  threads = dense_threads(call.rows, call.inputs, call.outputs, threads);
  auto& space = Workspace<T>::get(threads);
  const Panels<T> x = space.buffers[0].panels(call.inputs, call.rows);
  const Panels<T> y = space.buffers[1].panels(call.outputs, call.rows);
  Team::assemble<KeepDenormals>(threads, [&](Team& team) {
    gather_all(team, call.x, call.rows, x);
    dense_outputs(team, space.scratch.data(), call.weight, bias, x, y, call.rows,
                  [&](Block block) { activate({call.activation}, y, y, block); });
    scatter(team, y, call.rows, out);
  });
}

template <class T>
void dense_backward(const DenseCall<T>& call, const T* out, const T* dout, T* dinput, T* dweight,
                    T* dbias, int threads) {
  const Index rows = call.rows, inputs = call.inputs;
  threads = dense_threads(rows, inputs, call.outputs, threads);
  auto& space = Workspace<T>::get(threads);
  const Panels<T> dx = space.buffers[0].panels(inputs, rows);
  const Panels<T> y = space.buffers[1].panels(call.outputs, rows);
  const Panels<T> dy = space.buffers[2].panels(call.outputs, rows);
  const Panels<T> x = space.buffers[3].panels(rows, inputs);
  Team::assemble<KeepDenormals>(threads, [&](Team& team) {
    for_sample_vectors<T>(team, rows, call.outputs, [&](Index first) {
      gather<T>(dout, nullptr, rows, first, dy);
      if (call.activation == Function::none) return;
      gather<T>(out, nullptr, rows, first, y);
      pull_back({call.activation}, y, y, dy, {0, call.outputs, first, first + 1});
    });
    if (dbias) dense_bias_gradient(team, dy, rows, dbias);
    if (dinput) {
      dense_input_gradient(team, space.scratch.data(), call.weight, dy, dx, rows, [](Block) {});
      scatter(team, dx, rows, dinput);
    }
    if (!dweight) return;
    team.share(rows, 8 * rows * inputs, [&](Index row, int) {
      for (Index f = 0; f < inputs; f += kLanes<T>) {
        const T* from = call.x + row * inputs + f;
        store(x.at(row, f), inputs - f >= kLanes<T> ? load(from) : load(from, inputs - f));
      }
    });
    dense_weight_gradient(team, space.scratch.data(), dy, x, inputs, [](Block) {},
                          [&](Index at, const T* values, Index n) {
                            std::memcpy(dweight + at, values, n * sizeof(T));
                          });
  });
}

template <class T>
double softmax_cross_entropy(const Samples<T>& samples, Index classes, T scale, T* dlogits, int threads) {
  auto& space = Workspace<T>::get(1);
  const Panels<T> z = space.buffers[0].panels(classes, samples.count);
  const Panels<T> gradient = space.buffers[1].panels(classes, samples.count);
  std::vector<double> partial(ceil_div(samples.count, kLanes<T>));
  double loss = 0;
  Team::assemble<KeepDenormals>(Team::threads_for(64 * samples.count * classes, threads), [&](Team& team) {
    gather_all(team, samples.inputs, samples.count, z);
    loss = mean_loss(team, Loss<T>{}, samples, z, gradient, scale, partial.data());
    if (dlogits) scatter(team, gradient, samples.count, dlogits);
  });
  return loss;
}

}  // namespace trainer::TRAINER_ISA
