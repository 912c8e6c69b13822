// Where a convolution's pixels and weights lie. The arithmetic is in the other files of the family.
#include "convolution.h"

namespace trainer::TRAINER_ISA {
namespace {

// The place may lie beyond the tensor, so it is not reached by a pointer's arithmetic.
TRAINER_INLINE void prefetch(const float* from, Index distance) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(from) + distance * sizeof(float)));
}

void check_axis(const WindowAxis& axis, Index inputs, Index outputs) {
  axis.check();
  // A transposed convolution's output_padding may be anything below its stride or its dilation.
  const Index unread = inputs + 2 * axis.padding - axis.span() - (outputs - 1) * axis.stride;
  expect(unread >= 0 && unread < std::max(axis.stride, axis.dilation), "a convolution's sizes do not follow from its window");
}

}  // namespace

Convolution::Convolution(const View& x_view, const View& weight, const View& y_view, const std::vector<Index>& integers)
    : x(x_view), y(y_view) {
  expect(integers.size() == 7, "a convolution takes seven integers");
  expect(weight && weight.rank() == 4 && weight.dtype == DType::float32, "a convolution's weight needs four axes of float32");
  down = {weight.sizes[2], integers[0], integers[2], integers[4]};
  across = {weight.sizes[3], integers[1], integers[3], integers[5]};
  check_axis(down, x.height, y.height);
  check_axis(across, x.width, y.width);
  groups = integers[6];
  expect(groups > 0 && x.channels % groups == 0 && y.channels % groups == 0, "the groups must divide the channels");
  inputs = x.channels / groups;
  outputs = y.channels / groups;
  expect(x.batch == y.batch && weight.sizes[0] == y.channels && weight.sizes[1] == inputs,
         "a convolution's tensors do not match");
}

Boxes::Boxes(const Images& images, Index most, Index multiple) : sizes_{images.batch, images.height, images.width} {
  for (int axis = 2; axis >= 0; --axis) {
    parts_[axis] = ceil_div(sizes_[axis], most);
    most = std::max<Index>(most / sizes_[axis], 1);
  }
  // An axis is cut only once those outside it are cut wholly, which keeps a box's pixels consecutive.
  for (int axis = 0; axis < 3; ++axis) {
    if (parts_[axis] == sizes_[axis]) continue;
    const Index missing = multiple / std::gcd(multiple, size() / parts_[axis]);
    parts_[axis] = std::min(sizes_[axis], round_up(parts_[axis], missing));
    if (size() >= multiple) break;
  }
}

Box Boxes::operator[](Index at) const {
  return {share_of(sizes_[0], at / parts_[2] / parts_[1], parts_[0]),
          share_of(sizes_[1], at / parts_[2] % parts_[1], parts_[1]),
          share_of(sizes_[2], at % parts_[2], parts_[2])};
}

Box Boxes::largest() const {
  return {{0, ceil_div(sizes_[0], parts_[0])}, {0, ceil_div(sizes_[1], parts_[1])}, {0, ceil_div(sizes_[2], parts_[2])}};
}

void Grid::straighten(Index enough) {
  for (int inner = 2, outer = 1; outer >= 0; --outer) {
    Axis &a = axes[inner], &b = axes[outer];
    if (b.count == 1) continue;
    if (a.count == 1) {
      std::swap(a, b);
    } else if (b.source_step == a.count * a.source_step && b.target_step == a.count * a.target_step) {
      a.count *= std::exchange(b.count, 1);
    } else {
      inner = outer;
    }
  }
  for (int outer = 1; outer >= 0; --outer)
    if (axes[2].count < enough && axes[outer].count > axes[2].count) std::swap(axes[outer], axes[2]);
}

Stencil::Stencil(const Convolution& shape, Direction direction)
    : source(direction == Direction::forwards ? shape.x : shape.y),
      target(direction == Direction::forwards ? shape.y : shape.x),
      down_(shape.down, direction, source.height, target.height),
      across_(shape.across, direction, source.width, target.width) {}

Stencil::Axis::Axis(const WindowAxis& window, Direction direction, Index sources, Index targets) : slots(window.kernel) {
  const bool is_forwards = direction == Direction::forwards;
  const Index divisor = std::gcd(window.stride, window.dilation), period = window.stride / divisor;
  source_step = is_forwards ? window.stride : 1;
  target_step = is_forwards ? 1 : window.stride;
  slot_step = is_forwards ? window.dilation : window.dilation / divisor;

  // Going backwards, a pixel meets only every `period`th tap, and meets later taps earlier in the source.
  std::vector<Index> taps(window.kernel);
  std::iota(taps.begin(), taps.end(), 0);
  if (!is_forwards)
    std::sort(taps.begin(), taps.end(), [&](Index a, Index b) { return std::pair(a % period, b) < std::pair(b % period, a); });
  for (Index slot = 0; slot < window.kernel; ++slot) slots[taps[slot]] = slot;

  // Negative where the tap meets nothing.
  auto source_of = [&](Index target, Index tap) -> Index {
    if (is_forwards) return window.input(target, tap);
    const Index distance = target - window.input(0, tap);
    return distance % window.stride ? -1 : distance / window.stride;
  };
  for (Index phase = 0; phase < std::min(target_step, targets); ++phase)
    for (Index target = phase; target < targets; target += target_step) {
      Band band{0, target, 1, {0, 0}};
      for (Index slot = 0; slot < window.kernel; ++slot) {
        const Index source = source_of(target, taps[slot]);
        if (source < 0 || source >= sources) continue;
        if (!band.slots.size()) band = {source, target, 1, {slot, slot}};
        ++band.slots.end;
      }
      if (target > phase && bands.back().slots.begin == band.slots.begin && bands.back().slots.end == band.slots.end)
        ++bands.back().count;
      else
        bands.push_back(band);
    }
}

Stencil::Band Stencil::Axis::clip(const Band& band, Interval targets) const {
  const Interval kept = steps_inside(band.target - targets.begin, target_step, targets.size()).within({0, band.count});
  return {band.source + kept.begin * source_step, band.target + kept.begin * target_step, kept.size(), band.slots};
}

Grid Stencil::grid(Interval batch, const Band& rows, const Band& columns) const {
  return {source.offset(batch.begin, rows.source, columns.source),
          target.offset(batch.begin, rows.target, columns.target),
          {{{batch.size(), source.offset(1, 0, 0), target.offset(1, 0, 0)},
            {rows.count, source.offset(0, down_.source_step, 0), target.offset(0, down_.target_step, 0)},
            {columns.count, source.offset(0, 0, across_.source_step), target.offset(0, 0, across_.target_step)}}}};
}

Stencil::Taps Stencil::taps(const Band& rows, const Band& columns) const {
  const Index row_step = source.offset(0, down_.slot_step, 0), column_step = source.offset(0, 0, across_.slot_step);
  return {rows.slots, columns.slots, row_step, column_step, Index(across_.slots.size())};
}

WeightPacker::WeightPacker(const View& weight, const Stencil& stencil, Direction direction, Index depth, Index width)
    : depth_(depth), width_(width), column_stride_(weight.strides[direction == Direction::forwards ? 0 : 1]) {
  const Index depth_stride = weight.strides[direction == Direction::forwards ? 1 : 0];
  // Slots that were a multiple of 4 KB apart would all meet in one set of the cache, so these get a gap.
  slot_size_ = (depth + (depth * width % 1024 == 0)) * width;
  panel_size_ = weight.sizes[2] * weight.sizes[3] * slot_size_;
  ahead_ = column_stride_ > depth_stride ? kWidth * column_stride_ : 4 * depth_stride;
  std::vector<std::pair<Index, Index>> places;  // in the weight, and in a panel
  for (Index k = 0; k < depth; ++k)
    for (Index kh = 0; kh < weight.sizes[2]; ++kh)
      for (Index kw = 0; kw < weight.sizes[3]; ++kw) {
        const Index offset = k * depth_stride + kh * weight.strides[2] + kw * weight.strides[3];
        places.emplace_back(offset, stencil.slot(kh, kw) * slot_size_ + k * width);
      }
  std::sort(places.begin(), places.end());
  for (const auto& [offset, row] : places) {
    if (pieces_.empty() || pieces_.back().rows == kWidth || pieces_.back().offset + pieces_.back().rows != offset)
      pieces_.push_back({offset, Index(rows_.size()), 0});
    ++pieces_.back().rows;
    rows_.push_back(row);
  }
}

// Calls `visit(offset in the weight, offset in the panels, rows, their number, columns)` for each piece and each vector
// of columns, in about the order of the weight's memory.
template <class F>
TRAINER_INLINE void WeightPacker::for_each_square(Index columns, F visit) const {
  const Index step = std::min(width_, kWidth), stride = column_stride_, panel = panel_size();
  const bool are_columns_outermost = stride > pieces_.back().offset;
  const Index at_once = are_columns_outermost ? pieces_.size() : 2;
  for (const Piece *first = pieces_.data(), *end = first + pieces_.size(); first < end; first += std::min(at_once, end - first))
    for (Index left = 0, start = 0; left < columns; left += width_, start += panel)
      for (Index column = left, right = std::min(columns, left + width_); column < right; column += step)
        for (const Piece *piece = first, *last = first + std::min(at_once, end - first); piece < last; ++piece)
          visit(piece->offset + column * stride, start + column - left, &rows_[piece->first_row], piece->rows,
                std::min(step, right - column));
}

void WeightPacker::pack(const float* weight, Index columns, float* packed) const {
  const Index stride = column_stride_, ahead = ahead_;
  for_each_square(columns, [=](Index offset, Index start, const Index* rows, Index count, Index lanes) {
    const float* from = weight + offset;
    float* to = packed + start;
    Vec<float> square[kWidth];
    if (lanes < kWidth) {
      for (Index row = 0; row < count; ++row)
        for (Index lane = 0; lane < lanes; ++lane) to[rows[row] + lane] = from[row + lane * stride];
    } else if (count == kWidth) {
      for (Index lane = 0; lane < kWidth; ++lane) square[lane] = load(from + lane * stride);
      for (Index lane = 0; lane < kWidth; ++lane) prefetch(from, ahead + lane * stride);
      transpose<float>(square);
      for (Index row = 0; row < kWidth; ++row) store(to + rows[row], square[row]);
    } else if (count == 1 && stride == 1) {
      store(to + rows[0], load(from));
      prefetch(from, ahead);
    } else if (count == 1) {
      for (Index lane = 0; lane < kWidth; ++lane) to[rows[0] + lane] = from[lane * stride];
    } else {
      for (Index lane = 0; lane < kWidth; ++lane) square[lane] = FirstLanes(count).load(from + lane * stride);
      transpose<float>(square);
      for (Index row = 0; row < count; ++row) store(to + rows[row], square[row]);
    }
  });
}

void WeightPacker::unpack(const float* packed, Index columns, float* weight) const {
  const Index stride = column_stride_, ahead = ahead_;
  for_each_square(columns, [=](Index offset, Index start, const Index* rows, Index count, Index lanes) {
    const float* from = packed + start;
    float* to = weight + offset;
    if (lanes == kWidth && count == kWidth) {
      Vec<float> square[kWidth];
      for (Index row = 0; row < kWidth; ++row) square[row] = load(from + rows[row]);
      transpose<float>(square);
      for (Index lane = 0; lane < kWidth; ++lane) store(to + lane * stride, square[lane]);
      for (Index lane = 0; lane < kWidth; ++lane) prefetch(to, ahead + lane * stride);
    } else {
      for (Index row = 0; row < count; ++row)
        for (Index lane = 0; lane < lanes; ++lane) to[row + lane * stride] = from[rows[row] + lane];
    }
  });
}

}  // namespace trainer::TRAINER_ISA
