// The gradient of a dense layer's or a convolution's weight, and of its bias.
//
// Its sums run across samples, so a block of the layer's input is first turned to have its features in the lanes,
// in the order of the weight's memory. Lanes without a sample are left out then, and cost nothing.
#pragma once

#include "optimizers.h"
#include "tile.h"
#include "transfers.h"

namespace trainer::TRAINER_ISA {

template <class T>
class WeightGradient final : public Kernel<T> {
 public:
  using Kernel<T>::op;

  explicit WeightGradient(const Operation& operation) : Kernel<T>(operation), columns_(op.inputs * op.taps) {
    this->weights = op.groups * op.outputs * columns_;
    this->work += op.positions * op.groups * op.outputs * round_up(columns_, lanes);
    room_ = Caches::get().far * 3 / 8 / sizeof(T);
    this->scratch = 3 * room_ + kRows * kRowStride + 4 * kDeepest * kPanel;
    if (this->weights <= kMostShared) partial_.reset(new T[kMostShares * share_size()]);
    const Windows& w = op.windows;
    if (w.starts.empty()) return;
    sources_.assign(op.positions * op.taps, -1);
    for (Index p = 0; p < op.positions; ++p)
      for (Index e = w.starts[p]; e < w.starts[p + 1]; ++e) sources_[p * op.taps + w.taps[e]] = w.sources[e];
    const bool is_by_tap = op.input_stride == 1 && op.inputs > 1;
    has_whole_taps_ = is_by_tap && op.inputs % lanes == 0;
    for (Index j = 0; j < round_up(columns_, lanes); ++j) {
      const Index at = std::min(j, columns_ - 1);
      column_.push_back(is_by_tap ? Column{at / op.inputs, at % op.inputs} : Column{at % op.taps, at / op.taps});
    }
  }

  void run(const Frame<T>& frame, Piece piece, T* scratch) const override {
    // A small weight's long sums are cut into shares, by their length alone, so that threads can read their own samples.
    const Index steps = frame.vectors() * op.positions;
    Index shares = 1;
    while (partial_ && shares < kMostShares && steps * lanes >= 2 * shares * kShortestShare) shares *= 2;
    Piece rest = piece;
    auto take = [&rest](Index most) {  // as many of the parts as `most` allows, for one way of cutting the work
      Index parts = std::clamp<Index>(most, 1, rest.parts);
      while (rest.parts % parts) --parts;
      rest.parts /= parts;
      const Piece own{0, 0, rest.part / rest.parts, parts};
      rest.part %= rest.parts;
      return own;
    };
    // Parts that share columns each turn them, which pays only to update the rows that a thread has in its cache.
    const Range own = take(shares).of(shares), groups = take(op.groups).of(op.groups);
    const Range block = take(frame.updates ? op.outputs / (kNarrowest / 2) : 1).of(op.outputs, kTileRows);
    const Range columns = take(columns_ / kNarrowest).of(columns_, kPanel), within = rest.of(block.size(), kTileRows);
    const Range rows{block.begin + within.begin, block.begin + within.end};
    for (Index share = own.begin; share < own.end; ++share)
      for (Index g = groups.begin; g < groups.end; ++g)
        sum_up(frame, {g, Piece{0, 0, share, shares}.of(steps), shares > 1 ? &partial_[share * share_size()] : nullptr}, rows, columns, scratch);
    if (shares > 1 && ++finished_ == piece.parts) finished_ = 0, join(frame, shares);
  }

 private:
  static constexpr Index lanes = kLanes<T>, kPanel = kTileVectors * lanes;
  static constexpr Index kDeepest = 256, kWidest = 1024, kNarrowest = 128;  // terms and columns of a block
  static constexpr Index kRows = 4 * kTileRows, kRowStride = kDeepest + 16;  // of the copy of dy
  static constexpr Index kMostShares = 8, kShortestShare = 512, kMostShared = 1 << 17;  // the last in weights
  struct Column { Index tap, input; };
  // One group's sums over some steps, each of which is a vector of samples at one position.
  struct Sums { Index group; Range steps; T* partial; };

  // A share is [group][output][column, and then the bias].
  Index share_size() const { return op.groups * op.outputs * (columns_ + 1); }

  void sum_up(const Frame<T>& frame, Sums sums, Range rows, Range columns, T* scratch) const {
    const Range steps = sums.steps;
    const Index at_once = even_blocks(steps.size(), kDeepest / lanes);
    const Index width = even_blocks(columns.size(), std::min(kWidest, room_ / (at_once * lanes)), kPanel);
    const Index height = at_once < steps.size() ? even_blocks(rows.size(), room_ / (width + lanes), kTileRows) : rows.size();
    for (Index left = columns.begin; left == 0 || left < columns.end; left += width)
      for (Index top = rows.begin; top < rows.end; top += height)
        for (Index step = steps.begin; step == 0 || step < steps.end; step += at_once)
          block(frame, sums, {top, std::min(rows.end, top + height)}, {left, std::min(columns.end, left + width)},
                {step, std::min(steps.end, step + at_once)}, at_once * lanes + 2, scratch);
  }

  // Hands on a finished piece of a row, whose vectors are `stride` vectors apart.
  void finish(const Frame<T>& frame, Index group, Index row, Range columns, const T* sums, Index stride, T bias) const {
    const bool adds = op.adds || frame.adds;
    if (op.tensor(1) && columns.begin == 0) {
      T& to = frame.at(op.tensors[1])[group * op.outputs + row];
      to = adds ? to + bias : bias;
    }
    const Index offset = group * op.group_stride + row * op.output_stride + columns.begin;
    if constexpr (sizeof(T) == 4)
      if (frame.updates && frame.updates[op.tensors[0].tensor])
        return (*frame.updates[op.tensors[0].tensor])(offset, sums, stride, columns.size());
    T* to = frame.at(op.tensors[0]) + offset;
    for (Index j = 0; j < columns.size(); j += lanes)
      deposit(to + j, load_up_to(sums + j * stride, columns.size() - j), columns.size() - j, adds);
  }

  void join(const Frame<T>& frame, Index shares) const {
    const Index size = share_size();
    for (Index share = 1; share < shares; ++share)
      for (Index i = 0; i < size; ++i) partial_[i] += partial_[share * size + i];
    for (Index row = 0; row < op.groups * op.outputs; ++row) {
      const T* sums = &partial_[row * (columns_ + 1)];
      finish(frame, row / op.outputs, row % op.outputs, {0, columns_}, sums, 1, sums[columns_]);
    }
  }

  // Calls `visit(vector, position, terms before it)` for each step, and returns the terms.
  template <class F>
  TRAINER_INLINE Index each(const Frame<T>& frame, Range steps, F visit) const {
    Index v = steps.begin / op.positions, p = steps.begin % op.positions, terms = 0;
    for (Index step = steps.begin; step < steps.end; ++step) {
      visit(v, p, terms);
      terms += frame.live(v);
      if (++p == op.positions) p = 0, ++v;
    }
    return terms;
  }

  // [vector of columns][term]
  Index turn(const Frame<T>& frame, Index group, Range columns, Range steps, Vec<T>* turned, Index stride) const {
    const Index reads = op.groups * op.inputs;
    return each(frame, steps, [&](Index v, Index p, Index k) {
      const Vec<T>* x = frame.at(v, op.reads[0]) + group * op.inputs;
      const std::int32_t* sources = sources_.empty() ? nullptr : &sources_[p * op.taps];
      Vec<T>* to = turned + k;
      for (Index j = columns.begin; j < columns.end; j += lanes, to += stride) {
        Vec<T> square[lanes];
        if (has_whole_taps_) {
          const Index source = sources[column_[j].tap], first = source * reads + column_[j].input;
#pragma GCC unroll 16
          for (Index i = 0; i < lanes; ++i) square[i] = source < 0 ? Vec<T>{} : x[first + i];
        } else if (sources) {
#pragma GCC unroll 16
          for (Index i = 0; i < lanes; ++i) {
            const Index source = sources[column_[j + i].tap];
            square[i] = source < 0 ? Vec<T>{} : x[source * reads + column_[j + i].input];
          }
        } else if (j + lanes <= columns_) {
#pragma GCC unroll 16
          for (Index i = 0; i < lanes; ++i) square[i] = x[p * reads + j + i];
        } else {
#pragma GCC unroll 16
          for (Index i = 0; i < lanes; ++i) square[i] = x[p * reads + std::min(j + i, columns_ - 1)];
        }
        transpose<T>(square);
#pragma GCC unroll 16
        for (Index i = 0; i < lanes; ++i) to[i] = square[i];
      }
    });
  }

  void block(const Frame<T>& frame, Sums all, Range rows, Range columns, Range steps, Index stride, T* scratch) const {
    const Index group = all.group;
    const bool is_first = steps.begin == all.steps.begin, is_last = steps.end == all.steps.end, is_whole = is_first && is_last;
    const Index vectors = ceil_div(columns.size(), lanes);
    T* copied = scratch;
    Vec<T>* turned = reinterpret_cast<Vec<T>*>(copied + kRows * kRowStride);
    Vec<T>* sums = turned + vectors * stride;  // [strip][vector, and one for the bias][row]
    const Index strip_size = (vectors + 1) * kTileRows;
    const bool has_bias = op.tensor(1) && columns.begin == 0;
    const Update* update = frame.updates ? frame.updates[op.tensors[0].tensor] : nullptr;
    const Run run{0, 0};
    Tile<T> tile;
    tile.row = kRowStride, tile.step = 1, tile.runs = &run, tile.count = 1, tile.resumes = !is_first;
    tile.depth = turn(frame, group, columns, steps, turned, stride);
    for (Index top = rows.begin; top < rows.end; top += kRows) {
      const Index count = std::min(kRows, rows.end - top);
      each(frame, steps, [&](Index v, Index p, Index k) {
        const Vec<T>* dy = frame.at(v, op.reads[1]) + (p * op.groups + group) * op.outputs + top;
        for (Index r = 0; r < count; ++r) store(copied + r * kRowStride + k, dy[r]);
      });
      for (Index m = 0, height; m < count; m += height, sums += is_whole ? 0 : strip_size) {
        height = strip_height(count - m);
        tile.a = copied + m * kRowStride;
        const Index offset = group * op.group_stride + (top + m) * op.output_stride + columns.begin;
        for (Index j = 0; j < vectors; j += kTileVectors) {
          const Index across = std::min<Index>(kTileVectors, vectors - j);
          for (Index n = 0; n < across; ++n) tile.b[n] = turned + (j + n) * stride, tile.c[n] = sums + (j + n) * kTileRows;
          if (update && is_last)
            for (Index r = 0; r < height; ++r) update->prefetch(offset + r * op.output_stride + j * lanes, kPanel);
          multiply(tile, height, across);
        }
        Vec<T>* bias = sums + vectors * kTileRows;
        if (has_bias) add_up(frame, steps, tile.a, height, is_first, bias);
        if (!is_last) continue;
        for (Index r = 0; r < height; ++r) {
          const T own_bias = has_bias ? total(bias[r]) : 0;
          if (!all.partial) {
            finish(frame, group, top + m + r, columns, reinterpret_cast<T*>(sums + r), kTileRows, own_bias);
            continue;
          }
          T* to = all.partial + (group * op.outputs + top + m + r) * (columns_ + 1);
          for (Index j = 0; j < vectors; ++j) store_up_to(to + columns.begin + j * lanes, sums[j * kTileRows + r], columns.size() - j * lanes);
          if (columns.begin == 0) to[columns_] = own_bias;
        }
      }
    }
  }

  void add_up(const Frame<T>& frame, Range steps, const T* copied, Index height, bool is_first, Vec<T>* to) const {
    Vec<T> sums[kTileRows];
#pragma GCC unroll 8
    for (Index r = 0; r < kTileRows; ++r) sums[r] = is_first ? Vec<T>{} : to[r];
    each(frame, steps, [&](Index v, Index, Index k) __attribute__((always_inline)) {
      const Mask<T> is_live = frame.is_live(v);
#pragma GCC unroll 8
      for (Index r = 0; r < kTileRows; ++r) sums[r] += is_live ? load(copied + std::min(r, height - 1) * kRowStride + k) : Vec<T>{};
    });
#pragma GCC unroll 8
    for (Index r = 0; r < kTileRows; ++r) to[r] = sums[r];
  }

  Index columns_, room_;
  std::vector<std::int32_t> sources_;  // [position][tap], or -1 in the padding
  std::vector<Column> column_;
  bool has_whole_taps_ = false;  // whether each vector of columns is of one tap
  std::unique_ptr<T[]> partial_;
  mutable std::atomic<Index> finished_{0};  // parts. The last of them adds the shares up, in order
};

}  // namespace trainer::TRAINER_ISA
