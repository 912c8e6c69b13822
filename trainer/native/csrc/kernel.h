// What every kernel is given, and how its work is cut up.
//
// The arena has a slab for each vector of samples: [vector][row][lane]. Lanes past the last sample may hold
// anything: every sum across samples, and every check, leaves them out.
#pragma once

#include <atomic>

#include "memory.h"

namespace trainer::TRAINER_ISA {

class Update;

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// The vectors [first, last), and one of `parts` shares of what there is to do for them.
struct Piece {
  Index first, last, part = 0, parts = 1;

  Range of(Index count, Index unit = 1) const {
    if (parts == 1) return {0, count};
    const Index units = ceil_div(count, unit);
    return {std::min(count, units * part / parts * unit), std::min(count, units * (part + 1) / parts * unit)};
  }
};

template <class T>
struct Frame {
  T* arena = nullptr;
  Index stride = 0;  // between slabs
  T* const* tensors = nullptr;
  T* const* results = nullptr;
  Batch batch;
  Noise noise;
  T scale = 1;                             // of the loss's gradient
  bool adds = false;                       // to the gradients of the batch before
  const Update* const* updates = nullptr;  // by gradient: where its pieces go, and never reach memory
  mutable std::atomic<bool> has_fault{false}, has_doubt{false};

  // So that the same row of successive slabs meets different sets of the caches.
  static Index stride_for(Index rows) { return (round_up(rows * TRAINER_BYTES, 4096) + 9 * 64) / sizeof(T); }

  Index vectors() const { return ceil_div(batch.count, kLanes<T>); }
  Index live(Index vector) const { return std::min(kLanes<T>, batch.count - vector * kLanes<T>); }
  Vec<T>* at(Index vector, Rows rows) const { return reinterpret_cast<Vec<T>*>(arena + vector * stride) + rows.start; }
  T* at(Place place) const { return place ? tensors[place.tensor] + place.offset : nullptr; }
  // The row of the sources that a lane holds.
  Index row(Index vector, Index lane) const { return batch.row(std::min(vector * kLanes<T> + lane, batch.count - 1)); }
  bool is_sparse(Index vector) const { return 4 * live(vector) <= 3 * kLanes<T>; }
  Mask<T> is_live(Index vector) const { return lane_numbers<T>() < Int<T>(live(vector)); }
};

template <class T>
class Kernel {
 public:
  explicit Kernel(const Operation& operation) : op(operation) {
    for (const Rows& rows : op.reads) work += 3 * rows.count;
    for (const Rows& rows : op.writes) work += 3 * rows.count;
  }
  virtual ~Kernel() = default;
  // Results must not depend on how the work is cut into pieces.
  virtual void run(const Frame<T>&, Piece, T* scratch) const = 0;

  const Operation& op;
  Index work = 0;     // for one sample, in the time of multiply-adds
  Index weights = 0;  // how many it reads, whatever the number of samples
  Index scratch = 0;  // elements that `run` needs
};

}  // namespace trainer::TRAINER_ISA
