// What every operator is given, and what it must promise.
#pragma once

#include <atomic>
#include <memory>

#include "../instruction.h"
#include "../memory.h"
#include "../team.h"

namespace trainer::TRAINER_ISA {

struct Context {
  Team& team;
  char* const* buffers;
  Noise noise;
  float* shared;  // `Operator::shared` floats for all the threads, aligned to 64 bytes
  float* scratches;
  Index scratch_stride;
  std::atomic<bool>& has_failed;

  // Null for a view that is left out. Only the alignment of its type is promised.
  template <class T = float>
  T* data(const View& view) const { return view ? reinterpret_cast<T*>(buffers[view.buffer]) + view.offset : nullptr; }

  // `Operator::scratch` floats for one thread, aligned to 64 bytes.
  float* scratch(int thread) const { return scratches + thread * scratch_stride; }

  // Ends the pass after this operator, as for an index out of range. Torch then makes the step, and raises its own error.
  void fail() const { has_failed.store(true, std::memory_order_relaxed); }
};

inline void expect_dense(const View& view, const std::vector<Index>& sizes, DType dtype = DType::float32) {
  expect(view && view.dtype == dtype && view.sizes == sizes && view.is_contiguous(), "a tensor has gaps, or the wrong sizes or type");
}

// Working memory is handed out as floats. This many of them hold `count` of T, and keep what follows aligned.
template <class T>
constexpr Index floats_for(Index count) { return round_up(ceil_div(count * sizeof(T), sizeof(float)), 16); }

// The size of the fewest equal blocks of `count` that are about `most` or less, in whole units unless there is one.
inline Index block_size(Index count, Index most, Index unit) {
  return std::min(count, round_up(ceil_div(count, ceil_div(count, std::max(unit, most / unit * unit))), unit));
}

// Its constructor checks the instruction with `expect`, and does all the work that depends only on shapes. Every view is
// known to lie inside its buffer and to have elements. The instruction outlives the operator.
class Operator {
 public:
  virtual ~Operator() = default;

  // Runs on the team's first thread, which shares the work with `context.team.share`. It neither throws nor allocates,
  // touches no memory outside its views, and gives the same bits however many threads there are. Working memory and
  // what it writes may hold anything beforehand, NaN included.
  virtual void run(const Context& context) const = 0;

  Index work = 0;                 // in the time of multiply-adds
  Index scratch = 0, shared = 0;  // floats of working memory, which keeps nothing from one run to the next
};

// Each has a function `make_<name>`, in the file of that name or of its family.
#define TRAINER_OPERATORS(X) \
  /* products */             \
  X(matmul)                  \
  X(attention)               \
  X(attention_backward)      \
  X(lstm) X(lstm_backward)   \
                             \
  /* windows */              \
  X(max_pool)                \
  X(max_pool_backward)       \
  X(avg_pool)                \
  X(avg_pool_backward)       \
  X(convolution)             \
  X(convolution_input_gradient) \
  X(convolution_weight_gradient) \
                             \
  /* indexing */             \
  X(gather) X(scatter_add)   \
  X(bag) X(bag_backward)     \
  X(flip) X(cumsum)          \
                             \
  /* loops */                \
  X(loop) X(copy)

#define TRAINER_DECLARE(name) std::unique_ptr<Operator> make_##name(const Instruction&);
TRAINER_OPERATORS(TRAINER_DECLARE)
#undef TRAINER_DECLARE

}  // namespace trainer::TRAINER_ISA
