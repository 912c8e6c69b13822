// A dense layer or a convolution, and the gradient at its input, which is the same with other strides.
//
// Weights are broadcast from where torch keeps them. A block of them stays in the far cache while it meets each
// tile's columns, which stay in the near one.
#pragma once

#include <map>

#include "tile.h"

namespace trainer::TRAINER_ISA {

template <class T>
class Product final : public Kernel<T> {
 public:
  using Kernel<T>::op;

  explicit Product(const Operation& operation) : Kernel<T>(operation) {
    const Caches& caches = Caches::get();
    // A convolution sums a block of channels for all its taps, so its blocks must not follow the machine.
    const Index deepest = op.taps > 1 ? std::max<Index>(16, 320 / op.taps)
                                      : std::max<Index>(128, caches.near * 5 / 8 / (kTileVectors * TRAINER_BYTES));
    depth_ = even_blocks(op.inputs, deepest);
    height_ = even_blocks(op.outputs, caches.far / 4 / (depth_ * op.taps * sizeof(T)), kTileRows);
    // Read in place, each term of a transposed weight would cost a cache line.
    packs_ = op.input_stride > 16 && op.input_stride * depth_ * Index(sizeof(T)) > caches.near / 2;
    packs_ |= op.taps > 1 && op.input_stride > 1 && op.inputs > 1 && op.positions >= 64;
    strip_ = kTileRows * depth_ * op.taps + kLanes<T>;
    packed_ = packs_ ? round_up(strip_ * (height_ / kTileRows + 1), 16) : 0;
    folds_ = op.windows.starts.empty() && op.positions >= 8 && depth_ >= 32;
    this->scratch = packed_ + folds_ * (depth_ + kTileRows) * (kFolded + kTileVectors * kLanes<T>);
    this->weights = op.groups * op.outputs * op.inputs * op.taps;
    find_patterns();
  }

  void run(const Frame<T>& frame, Piece piece, T* scratch) const override {
    const Index vectors = piece.last - piece.first;
    const bool by_column = op.positions * vectors >= 8 * kTileVectors * piece.parts && op.positions > 1;
    const bool by_group = !by_column && op.groups >= piece.parts;
    const Piece whole{piece.first, piece.last};
    const Range groups = (by_group ? piece : whole).of(op.groups);
    const Range rows = (by_column || by_group ? whole : piece).of(op.outputs, kTileRows);
    for (Index g = groups.begin; g < groups.end; ++g)
      for (Index top = rows.begin; top < rows.end; top += height_)
        for (Index k = 0; k == 0 || k < op.inputs; k += depth_)
          block(frame, by_column ? piece : whole, g, {top, std::min(rows.end, top + height_)}, k, scratch);
  }

 private:
  static constexpr Index kFolded = (kTileVectors + 1) * kLanes<T>;  // room for a folded row

  // Positions that use the same taps, at the same distances. So padding costs nothing.
  struct Pattern {
    std::vector<Run> runs;
    std::vector<std::pair<Index, Index>> places;  // the first row of each, in x and in y
  };

  void find_patterns() {
    const Windows& w = op.windows;
    const Index reads = op.groups * op.inputs, writes = op.groups * op.outputs;
    std::map<std::vector<Index>, std::size_t> known;
    std::vector<Index> key{0, 0};
    for (Index p = 0; p < op.positions; ++p) {
      Index base = p;
      if (!w.starts.empty()) {
        key.clear();
        base = w.starts[p] < w.starts[p + 1] ? w.sources[w.starts[p]] : 0;
        for (Index e = w.starts[p]; e < w.starts[p + 1]; ++e) key.insert(key.end(), {w.taps[e], w.sources[e] - base});
      }
      const auto [found, is_new] = known.try_emplace(key, patterns_.size());
      if (is_new) {
        Pattern& pattern = patterns_.emplace_back();
        for (std::size_t i = 0; i < key.size(); i += 2)
          append(pattern.runs, {packs_ ? slot(key[i]) * kTileRows * depth_ : key[i] * op.tap_stride, key[i + 1] * reads});
      }
      patterns_[found->second].places.emplace_back(base * reads, p * writes);
      this->work += key.size() / 2 * reads * op.outputs;
    }
  }

  // From one term of the weight to the next.
  Index step() const { return packs_ ? kTileRows : op.inputs > 1 ? op.input_stride : op.tap_stride; }

  // Neighbouring taps often continue each other in both operands.
  void append(std::vector<Run>& runs, Run run) const {
    if (!runs.empty() && depth_ == op.inputs) {
      const Index terms = runs.back().length * depth_;
      if (run.a == runs.back().a + terms * step() && run.b == runs.back().b + terms) return void(++runs.back().length);
    }
    runs.push_back(run);
  }

  // Where a tap is packed. On the way back, windows meet their taps in reverse.
  Index slot(Index tap) const { return op.output_stride < op.input_stride ? op.taps - 1 - tap : tap; }

  // [strip][tap][term][row]
  void pack(const T* weight, Index rows, Index depth, T* to) const {
    constexpr Index kCopy = 8;  // a strip's rows and two more, which the next term overwrites
    for (Index tap = 0; tap < op.taps; ++tap)
      for (Index k = 0; k < depth; ++k) {
        const T* from = weight + tap * op.tap_stride + k * op.input_stride;
        T* strip = to + (slot(tap) * depth_ + k) * kTileRows;
        Index m = 0;
        if (op.output_stride == 1 && op.taps == 1) {
          for (Index line = 0; line < rows + 15; line += 16) __builtin_prefetch(from + 8 * op.input_stride + line);
          for (; rows - m > kCopy; m += kTileRows, strip += strip_) std::memcpy(strip, from + m, kCopy * sizeof(T));
        }
        for (Index height; m < rows; m += height, strip += strip_) {
          height = strip_height(rows - m);
          for (Index r = 0; r < height; ++r) strip[r] = from[(m + r) * op.output_stride];
        }
      }
  }

  void block(const Frame<T>& frame, Piece piece, Index group, Range rows, Index k, T* scratch) const {
    const T* weight = frame.at(op.tensors[0]) + group * op.group_stride + rows.begin * op.output_stride + k * op.input_stride;
    const T* bias = op.tensor(1) ? frame.at(op.tensor(1)) + group * op.outputs + rows.begin : nullptr;
    const Rows x = op.reads[0], y = op.writes[0];
    Tile<T> tile;
    tile.depth = std::min(depth_, op.inputs - k);
    tile.row = packs_ ? 1 : op.output_stride;
    tile.step = step();
    tile.resumes = k > 0;
    if (k + depth_ >= op.inputs) {
      tile.has_addend = bool(op.read(1)), tile.addend = op.read(1).start - y.start;
      tile.has_gate = bool(op.read(2)), tile.gate = op.read(2).start - y.start;
      tile.has_relu = op.function == Function::relu;
    }
    if (packs_) pack(weight, rows.size(), tile.depth, scratch);
    auto strips = [&](auto multiply_strip) __attribute__((always_inline)) {
      tile.a = packs_ ? scratch : weight;
      for (Index m = 0, height; m < rows.size(); m += height) {
        height = strip_height(rows.size() - m);
        tile.bias = bias ? bias + m : nullptr;
        multiply_strip(m, height);
        if (m + height < rows.size()) tile.a += packs_ ? strip_ : height * op.output_stride;
      }
    };
    const bool folds = folds_ && frame.is_sparse(piece.last - 1);
    piece.last -= folds;
    for (const Pattern& pattern : patterns_) {
      tile.runs = pattern.runs.data(), tile.count = pattern.runs.size();
      const Range places = piece.of(pattern.places.size(), kTileVectors);
      Index v = piece.first, p = places.begin;
      for (Index left = places.size() * (piece.last - piece.first); left > 0; left -= kTileVectors) {
        const Index columns = std::min<Index>(left, kTileVectors);
        for (Index n = 0; n < columns; ++n) {
          tile.b[n] = frame.at(v, x) + pattern.places[p].first + group * op.inputs + k;
          tile.c[n] = frame.at(v, y) + pattern.places[p].second + group * op.outputs + rows.begin;
          if (++p == places.end) p = places.begin, ++v;
        }
        strips([&](Index, Index height) {
          multiply(tile, height, columns);
          for (Index n = 0; n < columns; ++n) tile.c[n] += height;
        });
      }
    }
    if (!folds) return;
    const Index v = piece.last, live = frame.live(v), reads = op.groups * op.inputs, writes = op.groups * op.outputs;
    const Tile<T> ending = tile;
    const Range positions = piece.of(op.positions, kTileVectors);
    tile.has_addend = tile.has_gate = tile.has_relu = false;
    T* flat = scratch + packed_;
    Vec<T>*b = reinterpret_cast<Vec<T>*>(flat + (depth_ + kTileRows) * kFolded), *c = b + depth_ * kTileVectors;
    for (Index n = 0; n < kTileVectors; ++n) tile.b[n] = b + n * depth_, tile.c[n] = c + n * kTileRows;
    for (Index p = positions.begin, count; p < positions.end; p += count) {
      count = std::min(positions.end - p, kTileVectors * kLanes<T> / live);
      const Index columns = ceil_div(count * live, kLanes<T>);
      fold(frame.at(v, x) + p * reads + group * op.inputs + k, reads, count, live, tile.depth, flat, b, depth_);
      strips([&](Index m, Index height) {
        Vec<T>* to = frame.at(v, y) + p * writes + group * op.outputs + rows.begin + m;
        if (tile.resumes) fold(to, writes, count, live, height, flat, c, kTileRows);
        multiply(tile, height, columns);
        unfold(ending, c, count, live, height, flat, to, writes);
      });
    }
  }

  // In a vector with few samples, the lanes of `count` positions that are `stride` rows apart are put side by side,
  // so that no multiply-add is spent on an empty lane.
  static TRAINER_INLINE void fold(const Vec<T>* from, Index stride, Index count, Index live, Index rows, T* flat, Vec<T>* to, Index to_stride) {
    for (Index p = 0; p < count; ++p)
      for (Index r = 0; r < rows; ++r) store(flat + r * kFolded + p * live, from[p * stride + r]);
    for (Index n = 0; n * kLanes<T> < count * live; ++n)
      for (Index r = 0; r < rows; ++r) to[n * to_stride + r] = load(flat + r * kFolded + n * kLanes<T>);
  }

  static TRAINER_INLINE void unfold(const Tile<T>& ending, const Vec<T>* from, Index count, Index live, Index rows, T* flat, Vec<T>* to, Index stride) {
    for (Index n = 0; n < kTileVectors; ++n)
      for (Index r = 0; r < kTileRows; ++r) store(flat + r * kFolded + n * kLanes<T>, from[n * kTileRows + r]);
    const Mask<T> is_live = lane_numbers<T>() < Int<T>(live);
    const bool has_addend = ending.has_addend, has_relu = ending.has_relu, has_gate = ending.has_gate;
    for (Index p = 0; p < count; ++p, to += stride)
      for (Index r = 0; r < rows; ++r) {
        Vec<T> sum = is_live ? load(flat + r * kFolded + p * live) : Vec<T>{};
        if (has_addend) sum += to[r + ending.addend];
        if (has_relu) sum = at_least(sum, Vec<T>{});
        to[r] = has_gate ? (to[r + ending.gate] <= 0 ? Vec<T>{} : sum) : sum;
      }
  }

  std::vector<Pattern> patterns_;
  Index depth_, height_, strip_, packed_;
  bool packs_, folds_;
};

}  // namespace trainer::TRAINER_ISA
