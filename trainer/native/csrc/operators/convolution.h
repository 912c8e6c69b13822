// The shapes of a convolution of channels-last float32 images, and how its pixels are walked.
//
//   convolution                  reads [x, weight, bias or none], writes [y]
//   convolution_input_gradient   reads [dy, weight, bias over dx's channels or none], writes [dx]
//   convolution_weight_gradient  reads [dy, x], writes [dweight]
//
// All take the integers [sh, sw, ph, pw, dh, dw, groups]. A weight is (O, C / groups, KH, KW), with any strides.
#pragma once

#include <array>
#include <numeric>

#include "window.h"

namespace trainer::TRAINER_ISA {

// The input's gradient, which is also a transposed convolution, goes backwards: from y's shape to x's.
enum class Direction { forwards, backwards };

struct Convolution {
  Convolution(const View& x_view, const View& weight, const View& y_view, const std::vector<Index>& integers);

  Index taps() const { return down.kernel * across.kernel; }
  Index work() const { return y.pixels() * y.channels * (inputs * taps() + 4) + 4 * x.pixels() * x.channels; }
  bool is_depthwise() const { return groups > 1 && inputs == 1 && outputs == 1; }

  Images x, y;
  WindowAxis down, across;
  Index groups;
  Index inputs, outputs;  // channels in one group
};

// The `part`th of `parts` nearly equal shares of `count`.
inline Interval share_of(Index count, Index part, Index parts) { return {count * part / parts, count * (part + 1) / parts}; }

struct Box {
  Interval batch, rows, columns;

  Index pixels() const { return batch.size() * rows.size() * columns.size(); }
};

// Cuts images into boxes of at most `most` pixels, in the order of memory. Their number is a multiple of `multiple` if
// the images are large enough.
class Boxes {
 public:
  Boxes(const Images& images, Index most, Index multiple);

  Index size() const { return parts_[0] * parts_[1] * parts_[2]; }
  Box operator[](Index at) const;
  Box largest() const;

 private:
  std::array<Index, 3> sizes_, parts_;
};

// A line of this many pixels makes a tile's fixed costs small.
constexpr Index kLongLine = 12;

// Pixels that are evenly spaced in two tensors, along three axes. The offsets and the steps count floats.
struct Grid {
  struct Axis { Index count, source_step, target_step; };

  Index source, target;
  std::array<Axis, 3> axes;

  bool is_empty() const { return !axes[0].count || !axes[1].count || !axes[2].count; }

  // Joins axes that continue one another, and puts last the one that makes the longest lines. It leaves the last axis
  // in its place unless that is shorter than `enough`, since neighbours in memory are the fastest to walk.
  void straighten(Index enough);

  const Axis& line() const { return axes[2]; }

  // Calls `visit(source, target)` at the start of each line.
  template <class F>
  TRAINER_INLINE void for_each_line(F visit) const {
    for (Index i = 0; i < axes[0].count; ++i)
      for (Index j = 0; j < axes[1].count; ++j)
        visit(source + i * axes[0].source_step + j * axes[1].source_step,
              target + i * axes[0].target_step + j * axes[1].target_step);
  }
};

// Sorts the target's pixels into grids, within which all read the source through the same taps. So neither the padding
// nor the zeros that a stride would insert going backwards are ever multiplied.
//
// Taps are renumbered as slots, in an order that makes those of one grid consecutive along each axis.
class Stencil {
 public:
  Stencil(const Convolution& shape, Direction direction);

  // The taps of one grid. The first is at the grid's `source`, and the steps count floats from there.
  struct Taps {
    Interval rows, columns;
    Index row_step, column_step, slots_in_row;

    // Calls `visit(offset in the source, slot)`.
    template <class F>
    TRAINER_INLINE void for_each(F visit) const {
      for (Index i = 0; i < rows.size(); ++i)
        for (Index j = 0; j < columns.size(); ++j)
          visit(i * row_step + j * column_step, (rows.begin + i) * slots_in_row + columns.begin + j);
    }
  };

  Index slot(Index kh, Index kw) const { return down_.slots[kh] * across_.slots.size() + across_.slots[kw]; }

  // Calls `visit(grid, taps)` for each grid's part of the box.
  template <class F>
  void for_each_grid(const Box& box, F visit) const {
    for (const Band& whole_rows : down_.bands) {
      const Band rows = down_.clip(whole_rows, box.rows);
      if (!rows.count) continue;
      for (const Band& whole_columns : across_.bands) {
        const Band columns = across_.clip(whole_columns, box.columns);
        if (columns.count) visit(grid(box.batch, rows, columns), taps(rows, columns));
      }
    }
  }

  const Images source, target;

 private:
  // Evenly spaced places along one axis of the target that have the same slots.
  struct Band {
    Index source, target, count;
    Interval slots;
  };

  struct Axis {
    Axis(const WindowAxis& window, Direction direction, Index sources, Index targets);
    Band clip(const Band& band, Interval targets) const;

    Index source_step, target_step;  // from one place of a band to the next
    Index slot_step;                 // in the source, from one slot to the next
    std::vector<Index> slots;        // of each tap
    std::vector<Band> bands;
  };

  Grid grid(Interval batch, const Band& rows, const Band& columns) const;
  Taps taps(const Band& rows, const Band& columns) const;

  const Axis down_, across_;
};

// Copies a block of a weight to and from the layout [panel][slot][depth][column], in panels of `width` columns. Going
// forwards, the columns are the weight's first axis and the depth is its second. Going backwards they are swapped.
class WeightPacker {
 public:
  WeightPacker(const View& weight, const Stencil& stencil, Direction direction, Index depth, Index width);

  Index depth() const { return depth_; }
  Index slot_size() const { return slot_size_; }
  Index panel_size() const { return panel_size_; }

  // `weight` points to the block's first number.
  void pack(const float* weight, Index columns, float* packed) const;
  void unpack(const float* packed, Index columns, float* weight) const;

 private:
  // Up to a vector of rows that are neighbours in the weight, and so can be transposed together.
  struct Piece { Index offset, first_row, rows; };

  template <class F>
  void for_each_square(Index columns, F visit) const;

  Index depth_, width_, column_stride_;
  Index slot_size_, panel_size_;
  Index ahead_;  // in the weight, from what is being copied to what is prefetched
  std::vector<Index> rows_;  // where each begins in a panel, in the order of the weight's memory
  std::vector<Piece> pieces_;
};

std::unique_ptr<Operator> make_depthwise(const Instruction& instruction, const Convolution& shape, Direction direction);
std::unique_ptr<Operator> make_depthwise_weight_gradient(const Instruction& instruction, const Convolution& shape);

// These return an operator that uses Winograd's method (winograd.h), or `direct` if that does not fit or would be no faster.
std::unique_ptr<Operator> with_winograd(const Instruction& instruction, const Convolution& shape, Direction direction,
                                        std::unique_ptr<Operator> direct);
std::unique_ptr<Operator> with_winograd_gradient(const Instruction& instruction, const Convolution& shape,
                                                 std::unique_ptr<Operator> direct);

}  // namespace trainer::TRAINER_ISA
