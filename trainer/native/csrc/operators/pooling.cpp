// Max and average pooling of channels-last float32 images, and their gradients.
//
//   max_pool           reads [x], writes [y, indices or none], integers [kh, kw, sh, sw, ph, pw, dh, dw]
//   max_pool_backward  reads [dy, indices], writes [dx], the same integers
//   avg_pool           reads [x], writes [y], integers [kh, kw, sh, sw, ph, pw, count_include_pad, divisor_override or 0]
//   avg_pool_backward  reads [dy], writes [dx], the same integers
//
// An index is h * W + w, as int64 or int32. The output's sizes say whether ceil_mode is on.
#include "window.h"

namespace trainer::TRAINER_ISA {
namespace {

using Ints = Vec<std::int32_t>;
typedef std::int64_t Longs __attribute__((vector_size(2 * TRAINER_BYTES)));

class Pooling : public Operator {
 protected:
  Pooling(const Instruction& instruction, const View& x, const View& y, bool has_dilation)
      : instruction_(instruction), x_(x), y_(y) {
    const auto& integers = instruction.integers;
    down_ = {integers[0], integers[2], integers[4], has_dilation ? integers[6] : 1};
    across_ = {integers[1], integers[3], integers[5], has_dilation ? integers[7] : 1};
    expect(x_.batch == y_.batch && x_.channels == y_.channels, "pooling keeps the batch and the channels");
    expect(x_.height * x_.width <= std::numeric_limits<std::int32_t>::max(), "an image is too large to pool");
    row_taps_ = taps(down_, x_.height, y_.height);
    column_taps_ = taps(across_, x_.width, y_.width);
    work = 4 * (x.numel() + y.numel() * down_.kernel * across_.kernel);
  }

  // Calls `visit(n, h)` for each row of the output.
  template <class F>
  void share_rows(const Context& context, F visit) const {
    const Index rows = y_.batch * y_.height, each = ceil_div(rows, 64);
    context.team.share(ceil_div(rows, each), work, [&](Index task, int) {
      for (Index row = task * each; row < std::min(rows, (task + 1) * each); ++row) visit(row / y_.height, row % y_.height);
    });
  }

  // The pixels of an image that one output reads, numbered as h * W + w.
  struct Window {
    Index first, rows, columns, row_step, column_step;

    template <class F>
    TRAINER_INLINE void for_each(F visit) const {
      for (Index i = 0; i < rows; ++i)
        for (Index j = 0; j < columns; ++j) visit(first + i * row_step + j * column_step);
    }
  };

  // Calls `visit(w, window)` along a row of the output. The commonest sizes are spelt out so that their loops unroll.
  template <class F>
  TRAINER_INLINE void for_each_window(Index h, F visit) const {
    const Index rows = row_taps_[h].size(), top = down_.input(h, row_taps_[h].begin) * x_.width;
    const Index row_step = down_.dilation * x_.width, column_step = across_.dilation;
    for (Index w = 0; w < y_.width; ++w) {
      const Index columns = column_taps_[w].size(), first = top + across_.input(w, column_taps_[w].begin);
      if (rows == 2 && columns == 2) visit(w, Window{first, 2, 2, row_step, column_step});
      else if (rows == 3 && columns == 3) visit(w, Window{first, 3, 3, row_step, column_step});
      else visit(w, Window{first, rows, columns, row_step, column_step});
    }
  }

  // Calls `visit(h)` for each row of the output, having cleared the rows of one image's `dx` that it reaches, which
  // are then still in the cache.
  template <class F>
  void clear_ahead(float* dx, F visit) const {
    Index cleared = 0;
    for (Index h = 0; h < y_.height; ++h) {
      const Index reached = h + 1 == y_.height ? x_.height : std::clamp(down_.input(h, down_.kernel - 1) + 1, cleared, x_.height);
      std::fill(dx + x_.offset(0, cleared, 0), dx + x_.offset(0, reached, 0), 0.f);
      cleared = reached;
      visit(h);
    }
  }

  const Instruction& instruction_;
  const Images x_, y_;
  WindowAxis down_, across_;

 private:
  static std::vector<Interval> taps(const WindowAxis& axis, Index inputs, Index outputs) {
    axis.check();
    const Index room = inputs + 2 * axis.padding - axis.span(), last = (outputs - 1) * axis.stride;
    expect(std::abs(room - last) < axis.stride, "the pooled size does not follow from the window");
    std::vector<Interval> all;
    for (Index output = 0; output < outputs; ++output) all.push_back(axis.taps_of(output, inputs));
    return all;
  }

  std::vector<Interval> row_taps_, column_taps_;
};

void check_indices(const View& indices, const View& y, DType dtype) {
  Images{indices, dtype};
  expect(indices.sizes == y.sizes, "there must be one index for each output");
}

template <class I>
constexpr DType kIndexType = sizeof(I) == 4 ? DType::int32 : DType::int64;

template <class I>
class MaxPool final : public Pooling {
 public:
  explicit MaxPool(const Instruction& instruction) : Pooling(instruction, instruction.reads[0], instruction.writes[0], true) {
    if (instruction.writes[1]) check_indices(instruction.writes[1], instruction.writes[0], kIndexType<I>);
  }

  void run(const Context& context) const override {
    const float* x = context.data(instruction_.reads[0]);
    float* y = context.data(instruction_.writes[0]);
    I* indices = context.data<I>(instruction_.writes[1]);
    share_rows(context, [&](Index n, Index h) {
      const Index row = y_.offset(n, h, 0);
      pool_row(x + x_.offset(n, 0, 0), h, y + row, indices ? indices + row : nullptr);
    });
  }

 private:
  // As in torch, the first of equal values wins, and so does the last NaN.
  __attribute__((flatten)) void pool_row(const float* x, Index h, float* y, I* indices) const {
    const Index channels = x_.channels;
    for_each_window(h, [&](Index w, Window window) {
      for_each_vector(channels, [&](Index c, auto lanes) {
        Floats best = splat(-std::numeric_limits<float>::infinity());
        Ints where = splat(std::int32_t(window.first));
        window.for_each([&](Index pixel) {
          const Floats value = lanes.read(x + pixel * channels + c);
          const Ints wins = (value > best) | (value != value);
          best = wins ? value : best;
          where = wins ? splat(std::int32_t(pixel)) : where;
        });
        lanes.write(y + w * channels + c, best);
        if (!indices) return;
        if constexpr (sizeof(I) == 4) {
          lanes.write(indices + w * channels + c, where);
        } else {
          const Longs wide = __builtin_convertvector(where, Longs);
          std::memcpy(indices + w * channels + c, &wide, lanes.count * sizeof(I));
        }
      });
    });
  }
};

template <class I>
class MaxPoolBackward final : public Pooling {
 public:
  explicit MaxPoolBackward(const Instruction& instruction)
      : Pooling(instruction, instruction.writes[0], instruction.reads[0], true) {
    check_indices(instruction.reads[1], instruction.reads[0], kIndexType<I>);
  }

  void run(const Context& context) const override {
    context.team.share(x_.batch, work, [&](Index n, int) {
      const float* dy = context.data(instruction_.reads[0]) + y_.offset(n, 0, 0);
      const I* indices = context.data<I>(instruction_.reads[1]) + y_.offset(n, 0, 0);
      float* dx = context.data(instruction_.writes[0]) + x_.offset(n, 0, 0);
      bool has_strays = false;
      clear_ahead(dx, [&](Index h) { has_strays |= !add_row(dy + y_.offset(0, h, 0), indices + y_.offset(0, h, 0), h, dx); });
      if (has_strays && !scatter(dy, indices, dx)) context.fail();
    });
  }

 private:
  // Compares whole vectors of indices with each pixel of their window. Returns whether all were found there.
  __attribute__((flatten)) bool add_row(const float* dy, const I* indices, Index h, float* dx) const {
    const Index channels = x_.channels;
    Ints strays{};
    for_each_window(h, [&](Index w, Window window) {
      for_each_vector(channels, [&](Index c, auto lanes) {
        const Floats gradient = lanes.read(dy + w * channels + c);
        Ints where, found = lane_numbers<float>() >= int(lanes.count);
        if constexpr (sizeof(I) == 4) {
          where = lanes.read(indices + w * channels + c);
        } else {
          Longs wide{};
          std::memcpy(&wide, indices + w * channels + c, lanes.count * sizeof(I));
          where = __builtin_convertvector(wide, Ints);
          strays |= __builtin_convertvector(wide >> 32, Ints);
        }
        window.for_each([&](Index pixel) {
          const Ints is_here = where == std::int32_t(pixel);
          float* to = dx + pixel * channels + c;
          lanes.write(to, lanes.read(to) + (Floats)((Ints)gradient & is_here));
          found |= is_here;
        });
        strays |= ~found;
      });
    });
    return !any(strays);
  }

  // Follows indices that point anywhere in the image. Returns whether they all do.
  bool scatter(const float* dy, const I* indices, float* dx) const {
    std::fill_n(dx, x_.offset(1, 0, 0), 0.f);
    for (Index at = 0; at < y_.offset(1, 0, 0); ++at) {
      if (indices[at] < 0 || indices[at] >= x_.height * x_.width) return false;
      dx[indices[at] * x_.channels + at % x_.channels] += dy[at];
    }
    return true;
  }
};

class AveragePooling : public Pooling {
 protected:
  AveragePooling(const Instruction& instruction, const View& x, const View& y)
      : Pooling(instruction, x, y, false), counts_padding_(instruction.integers[6]), divisor_(instruction.integers[7]) {}

  float divisor(Index h, Index w, const Window& window) const {
    if (divisor_) return divisor_;
    if (!counts_padding_) return std::max<Index>(window.rows * window.columns, 1);
    return std::max<Index>(padded_taps(down_, h, x_.height) * padded_taps(across_, w, x_.width), 1);
  }

 private:
  // With ceil_mode a window can reach beyond the padding, and that part never counts.
  static Index padded_taps(const WindowAxis& axis, Index output, Index inputs) {
    return std::min(axis.kernel, inputs + axis.padding - axis.input(output, 0));
  }

  const bool counts_padding_;
  const Index divisor_;
};

class AvgPool final : public AveragePooling {
 public:
  explicit AvgPool(const Instruction& instruction) : AveragePooling(instruction, instruction.reads[0], instruction.writes[0]) {}

  void run(const Context& context) const override {
    const float* x = context.data(instruction_.reads[0]);
    float* y = context.data(instruction_.writes[0]);
    share_rows(context, [&](Index n, Index h) { pool_row(x + x_.offset(n, 0, 0), h, y + y_.offset(n, h, 0)); });
  }

 private:
  __attribute__((flatten)) void pool_row(const float* x, Index h, float* y) const {
    const Index channels = x_.channels;
    for_each_window(h, [&](Index w, Window window) {
      const float count = divisor(h, w, window);
      for_each_vector(channels, [&](Index c, auto lanes) {
        Floats sum{};
        window.for_each([&](Index pixel) { sum += lanes.read(x + pixel * channels + c); });
        lanes.write(y + w * channels + c, sum / count);
      });
    });
  }
};

class AvgPoolBackward final : public AveragePooling {
 public:
  explicit AvgPoolBackward(const Instruction& instruction)
      : AveragePooling(instruction, instruction.writes[0], instruction.reads[0]) {}

  void run(const Context& context) const override {
    context.team.share(x_.batch, work, [&](Index n, int) {
      const float* dy = context.data(instruction_.reads[0]);
      float* dx = context.data(instruction_.writes[0]) + x_.offset(n, 0, 0);
      clear_ahead(dx, [&](Index h) { add_row(dy + y_.offset(n, h, 0), h, dx); });
    });
  }

 private:
  __attribute__((flatten)) void add_row(const float* dy, Index h, float* dx) const {
    const Index channels = x_.channels;
    for_each_window(h, [&](Index w, Window window) {
      const float count = divisor(h, w, window);
      for_each_vector(channels, [&](Index c, auto lanes) {
        const Floats share = lanes.read(dy + w * channels + c) / count;
        window.for_each([&](Index pixel) {
          float* to = dx + pixel * channels + c;
          lanes.write(to, lanes.read(to) + share);
        });
      });
    });
  }
};

void check_counts(const Instruction& instruction, std::size_t reads, std::size_t writes) {
  expect(instruction.reads.size() == reads && instruction.writes.size() == writes, "pooling has the wrong number of tensors");
  expect(instruction.integers.size() == 8, "pooling takes eight integers");
}

}  // namespace

std::unique_ptr<Operator> make_max_pool(const Instruction& instruction) {
  check_counts(instruction, 1, 2);
  if (instruction.writes[1].dtype == DType::int64) return std::make_unique<MaxPool<std::int64_t>>(instruction);
  return std::make_unique<MaxPool<std::int32_t>>(instruction);
}

std::unique_ptr<Operator> make_max_pool_backward(const Instruction& instruction) {
  check_counts(instruction, 2, 1);
  if (instruction.reads[1].dtype == DType::int64) return std::make_unique<MaxPoolBackward<std::int64_t>>(instruction);
  return std::make_unique<MaxPoolBackward<std::int32_t>>(instruction);
}

std::unique_ptr<Operator> make_avg_pool(const Instruction& instruction) {
  check_counts(instruction, 1, 1);
  return std::make_unique<AvgPool>(instruction);
}

std::unique_ptr<Operator> make_avg_pool_backward(const Instruction& instruction) {
  check_counts(instruction, 1, 1);
  return std::make_unique<AvgPoolBackward>(instruction);
}

}  // namespace trainer::TRAINER_ISA
