// Products of two values of the same sample, softmax, and attention, which is made of those.
#pragma once

#include "dropout.h"

namespace trainer::TRAINER_ISA {

// Element (i, k) is at data[i * row + k * step].
struct Strided {
  const Floats* data;
  Index row, step;
};

// Both operands differ from lane to lane, so this tile has no broadcasts.
constexpr int kLaneRows = TRAINER_BYTES == 64 ? 4 : 3, kLaneColumns = 4;

template <int R, int N>
void lane_tile(Strided a, Strided b, Index depth, Floats* c, Index c_row, bool adds) {
  Floats sums[R][N];
#pragma GCC unroll 16
  for (int i = 0; i < R * N; ++i) sums[i / N][i % N] = adds ? c[i / N * c_row + i % N] : Floats{};
  for (Index k = 0; k < depth; ++k, a.data += a.step, b.data += b.step) {
    Floats left[R];
#pragma GCC unroll 4
    for (int r = 0; r < R; ++r) left[r] = a.data[r * a.row];
#pragma GCC unroll 4
    for (int n = 0; n < N; ++n) {
      Floats right = b.data[n * b.row];
#if defined(TRAINER_X86)
      asm("" : "+v"(right));  // or it would be loaded again for each row
#endif
#pragma GCC unroll 4
      for (int r = 0; r < R; ++r) sums[r][n] = multiply_add(left[r], right, sums[r][n]);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < R * N; ++i) c[i / N * c_row + i % N] = sums[i / N][i % N];
}

template <int... I>
constexpr auto lane_tiles(std::integer_sequence<int, I...>) {
  return std::array{&lane_tile<I / kLaneColumns + 1, I % kLaneColumns + 1>...};
}

// c[i][j] is, or gains, the sum over k of a(i, k) b(j, k).
inline void multiply_lanes(Strided a, Strided b, Index rows, Index columns, Index depth, Floats* c, Index c_row, bool adds = false) {
  static constexpr auto tiles = lane_tiles(std::make_integer_sequence<int, kLaneRows * kLaneColumns>{});
  for (Index j = 0; j < columns; j += kLaneColumns)
    for (Index i = 0; i < rows; i += kLaneRows)
      tiles[(std::min<Index>(kLaneRows, rows - i) - 1) * kLaneColumns + std::min<Index>(kLaneColumns, columns - j) - 1](
          {a.data + i * a.row, a.row, a.step}, {b.data + j * b.row, b.row, b.step}, depth, c + i * c_row + j, c_row, adds);
}

constexpr Index kQueries = 12;  // rows of a product that are made at a time

struct Matmul final : Kernel<float> {
  explicit Matmul(const Operation& operation) : Kernel(operation) { work += 2 * op.writes[0].count * op.inputs; }
  void run(const Frame<float>& frame, Piece piece, float*) const override {
    const Index blocks = ceil_div(op.positions, kQueries);
    const Range tasks = piece.of(op.groups * blocks);
    for (Index v = piece.first; v < piece.last; ++v)
      for (Index task = tasks.begin; task < tasks.end; ++task) {
        const Index g = task / blocks, top = task % blocks * kQueries, row = g * op.positions + top;
        multiply_lanes({frame.at(v, op.reads[0]) + row * op.inputs, op.inputs, 1},
                       {frame.at(v, op.reads[1]) + g * op.outputs * op.inputs, op.inputs, 1},
                       std::min(kQueries, op.positions - top), op.outputs, op.inputs,
                       frame.at(v, op.writes[0]) + row * op.outputs, op.outputs);
      }
  }
};

TRAINER_INLINE Floats largest_of(const Floats* x, Index count) {
  Floats largest = x[0];
  for (Index i = 1; i < count; ++i) largest = at_least(largest, x[i]);
  return largest;
}

// With `function` log, the logarithm of softmax.
struct Softmax final : Kernel<float> {
  explicit Softmax(const Operation& operation) : Kernel(operation) { work *= 4; }
  void run(const Frame<float>& frame, Piece piece, float*) const override {
    const Range positions = piece.of(op.positions);
    for (Index v = piece.first; v < piece.last; ++v)
      for (Index p = positions.begin; p < positions.end; ++p) {
        const Floats *x = frame.at(v, op.reads[0]) + p * op.outputs, largest = largest_of(x, op.outputs);
        Floats* y = frame.at(v, op.writes[0]) + p * op.outputs;
        if (op.function == Function::log) {
          const Floats shift = logarithm(long_sum_of(op.outputs, [&](Index i) { return exp_nonpositive(x[i] - largest); }));
          for (Index i = 0; i < op.outputs; ++i) y[i] = x[i] - largest - shift;
        } else {
          const Floats scale = 1 / long_sum_of(op.outputs, [&](Index i) { return y[i] = exp_to_subnormal(x[i] - largest); });
          for (Index i = 0; i < op.outputs; ++i) y[i] *= scale;
        }
      }
  }
};

struct SoftmaxBack final : Kernel<float> {
  using Kernel::Kernel;
  void run(const Frame<float>& frame, Piece piece, float*) const override {
    const Range positions = piece.of(op.positions);
    const bool is_log = op.function == Function::log;
    for (Index v = piece.first; v < piece.last; ++v)
      for (Index p = positions.begin; p < positions.end; ++p) {
        const Floats *y = frame.at(v, op.reads[0]) + p * op.outputs, *dy = frame.at(v, op.reads[1]) + p * op.outputs;
        Floats* dx = frame.at(v, op.writes[0]) + p * op.outputs;
        const Floats sum = long_sum_of(op.outputs, [&](Index i) { return is_log ? dy[i] : dy[i] * y[i]; });
        for (Index i = 0; i < op.outputs; ++i) dx[i] = is_log ? dy[i] - exp_nonpositive(y[i]) * sum : y[i] * (dy[i] - sum);
      }
  }
};

// The scores of a few queries exist at a time, and are made again on the way back, so memory is linear in the
// length. `a` is the probability of dropout, and `b` scales the scores. For each query it keeps the largest score and
// the inverse of the sum.
class Attention final : public Kernel<float> {
 public:
  explicit Attention(const Operation& operation) : Kernel(operation), keys_(op.repeats), stride_(keys_ + 2) {
    const bool is_back = op.kind == Kind::attention_back;
    work += op.groups * op.positions * keys_ * ((is_back ? 4 : 2) * (op.inputs + op.outputs) + 40) / (op.is_causal ? 2 : 1);
    scratch = 2 * kQueries * stride_ * kLanes<float>;
  }

  void run(const Frame<float>& frame, Piece piece, float* memory) const override {
    const Range heads = piece.of(op.groups);
    for (Index v = piece.first; v < piece.last; ++v)
      for (Index head = heads.begin; head < heads.end; ++head)
        for (Index top = 0; top < op.positions; top += kQueries) {
          const Index rows = std::min(kQueries, op.positions - top);
          const Block block{v, head, top, rows, head * op.positions + top, seen_by(top + rows - 1)};
          Floats* scores = reinterpret_cast<Floats*>(memory);
          score(frame, block, scores);
          op.kind == Kind::attention ? forward(frame, block, scores) : backward(frame, block, scores);
        }
  }

 private:
  // Queries [top, top + rows) of a head, which are [query, ...) among all the heads', and the keys that they see.
  struct Block { Index v, head, top, rows, query, keys; };

  Index seen_by(Index query) const { return op.is_causal ? std::min(keys_, query + 1) : keys_; }
  Floats* of_queries(const Frame<float>& frame, Block b, Rows value, Index width) const { return frame.at(b.v, value) + b.query * width; }
  Floats* of_keys(const Frame<float>& frame, Block b, Rows value, Index width) const { return frame.at(b.v, value) + b.head * keys_ * width; }

  void score(const Frame<float>& frame, Block b, Floats* scores) const {
    multiply_lanes({of_queries(frame, b, op.reads[0], op.inputs), op.inputs, 1},
                   {of_keys(frame, b, op.reads[1], op.inputs), op.inputs, 1}, b.rows, b.keys, op.inputs, scores, stride_);
    const Floats scale = splat(float(op.b));
    for (Index i = 0; i < b.rows; ++i, scores += stride_) {
      const Index seen = seen_by(b.top + i);
      const Floats* mask = op.read(3) ? frame.at(b.v, op.reads[3]) + b.head * op.group_stride + (b.top + i) * op.output_stride : nullptr;
      for (Index j = 0; j < seen; ++j) scores[j] = multiply_add(scores[j], scale, mask ? mask[j] : Floats{});
      std::fill(scores + seen, scores + b.keys, Floats{});
    }
  }

  void forward(const Frame<float>& frame, Block b, Floats* scores) const {
    const DropoutMask dropout(frame.noise, op.index, op.a, b.v);
    Floats *y = of_queries(frame, b, op.writes[0], op.outputs), *kept = of_queries(frame, b, op.writes[1], 2);
    for (Index i = 0; i < b.rows; ++i) {
      const Index seen = seen_by(b.top + i);
      Floats *row = scores + i * stride_, largest = largest_of(row, seen);
      largest = largest == -kInfinity ? Floats{} : largest;  // with every key masked, the result is zero
      const Floats sum = sum_of(seen, [&](Index j) { return row[j] = exp_nonpositive(row[j] - largest); });
      kept[2 * i] = largest, kept[2 * i + 1] = sum == 0 ? Floats{} : 1 / sum;
      if (op.a > 0) dropout.each((b.query + i) * keys_, seen, [&](Index j, Floats by) { row[j] *= by; });
    }
    multiply_lanes({scores, stride_, 1}, {of_keys(frame, b, op.reads[2], op.outputs), 1, op.outputs}, b.rows, op.outputs, b.keys, y, op.outputs);
    for (Index i = 0; i < b.rows; ++i)
      for (Index j = 0; j < op.outputs; ++j) y[i * op.outputs + j] *= kept[2 * i + 1];
  }

  void backward(const Frame<float>& frame, Block b, Floats* scores) const {
    const DropoutMask dropout(frame.noise, op.index, op.a, b.v);
    const Index narrow = op.inputs, wide = op.outputs;
    const Floats *y = of_queries(frame, b, op.reads[4], wide), *kept = of_queries(frame, b, op.reads[5], 2);
    const Floats *dy = of_queries(frame, b, op.reads[6], wide), scale = splat(float(op.b));
    Floats *slopes = scores + kQueries * stride_, *dk = of_keys(frame, b, op.writes[1], narrow), *dv = of_keys(frame, b, op.writes[2], wide);
    if (b.top == 0) std::fill_n(dk, keys_ * narrow, Floats{}), std::fill_n(dv, keys_ * wide, Floats{});
    multiply_lanes({dy, wide, 1}, {of_keys(frame, b, op.reads[2], wide), wide, 1}, b.rows, b.keys, wide, slopes, stride_);
    for (Index i = 0; i < b.rows; ++i) {
      const Index seen = seen_by(b.top + i);
      Floats *row = scores + i * stride_, *slope = slopes + i * stride_;
      const Floats along = sum_of(wide, [&](Index j) { return dy[i * wide + j] * y[i * wide + j]; });
      const Floats largest = kept[2 * i], inverse = kept[2 * i + 1];
      auto one = [&](Index j, Floats by) __attribute__((always_inline)) {
        const Floats p = exp_nonpositive(row[j] - largest) * inverse;
        slope[j] = p * scale * multiply_add(slope[j], by, -along), row[j] = p * by;
      };
      if (op.a > 0) dropout.each((b.query + i) * keys_, seen, one);
      else for (Index j = 0; j < seen; ++j) one(j, splat(1.f));
      std::fill(slope + seen, slope + b.keys, Floats{});
    }
    multiply_lanes({slopes, stride_, 1}, {of_keys(frame, b, op.reads[1], narrow), 1, narrow}, b.rows, narrow, b.keys,
                   of_queries(frame, b, op.writes[0], narrow), narrow);
    multiply_lanes({slopes, 1, stride_}, {of_queries(frame, b, op.reads[0], narrow), 1, narrow}, b.keys, narrow, b.rows, dk, narrow, true);
    multiply_lanes({scores, 1, stride_}, {dy, 1, wide}, b.keys, wide, b.rows, dv, wide, true);
  }

  Index keys_, stride_;
};

}  // namespace trainer::TRAINER_ISA
