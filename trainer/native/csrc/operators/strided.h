// Walks through a strided view, and copies runs of its elements to and from flat memory.
#pragma once

#include "operator.h"

namespace trainer::TRAINER_ISA {

constexpr Index kMostAxes = 16;

// Calls `visit(offset, done, count)` for each run along the last axis, in the elements [begin, begin + total) of `view`.
// `done` counts the elements before the run. The view has at least one axis.
template <class F>
TRAINER_INLINE void each_run(const View& view, Index begin, Index total, F visit) {
  const Index last = view.rank() - 1, *sizes = view.sizes.data(), *strides = view.strides.data();
  if (last == 0) return visit(begin * strides[0], 0, total);
  Index place[kMostAxes], offset = 0;
  for (Index axis = last; axis >= 0; --axis) {
    place[axis] = begin ? begin % sizes[axis] : 0;
    begin = begin ? begin / sizes[axis] : 0;
    if (axis < last) offset += place[axis] * strides[axis];
  }
  const Index width = sizes[last], height = sizes[last - 1], row_stride = strides[last - 1];
  Index column = place[last], row = place[last - 1];
  for (Index done = 0; done < total; column = 0) {
    const Index count = std::min(width - column, total - done);
    visit(offset + column * strides[last], done, count);
    done += count;
    offset += row_stride;
    if (++row < height) continue;
    row = 0;
    offset -= height * row_stride;
    for (Index axis = last - 2; axis >= 0; --axis) {
      offset += strides[axis];
      if (++place[axis] < sizes[axis]) break;
      offset -= sizes[axis] * strides[axis];
      place[axis] = 0;
    }
  }
}

// Faster than memcpy for the short runs that are usual here.
template <class T>
TRAINER_INLINE void copy_run(const T* from, T* to, Index count) {
  if (count < kLanes<T>) {
#ifdef TRAINER_HAS_MASKS
    if constexpr (sizeof(T) >= 4) return store(to, load(from, count), count);
#endif
#pragma GCC unroll 16
    for (Index i = 0; i < kLanes<T> - 1; ++i)
      if (i < count) to[i] = from[i];
    return;
  }
  for (Index i = 0; i < count - kLanes<T>; i += kLanes<T>) {
    store(to + i, load(from + i));
    asm("" : "+r"(i));  // Otherwise the compiler makes a call of memcpy out of the loop.
  }
  store(to + count - kLanes<T>, load(from + count - kLanes<T>));
}

// `to` has room for a vector beyond `total`.
template <class From, class To, class F>
void read_strided(const View& view, const From* from, Index begin, Index total, To* __restrict to, F convert) {
  const Index stride = view.strides.back();
  if (stride == 0)
    return each_run(view, begin, total, [&](Index offset, Index done, Index count) {
      const Vec<To> value = splat<To>(convert(from[offset]));
      for (Index i = 0; i < count; i += kLanes<To>) store(to + done + i, value);
    });
  each_run(view, begin, total, [&](Index offset, Index done, Index count) {
    if (stride != 1) for (Index i = 0; i < count; ++i) to[done + i] = convert(from[offset + i * stride]);
    else if constexpr (std::is_same_v<From, To>) copy_run(from + offset, to + done, count);
    else for (Index i = 0; i < count; ++i) to[done + i] = convert(from[offset + i]);
  });
}

template <class From, class To, class F>
void write_strided(const View& view, const From* __restrict from, Index begin, Index total, To* to, F convert) {
  const Index stride = view.strides.back();
  each_run(view, begin, total, [&](Index offset, Index done, Index count) {
    if (stride != 1) for (Index i = 0; i < count; ++i) to[offset + i * stride] = convert(from[done + i]);
    else if constexpr (std::is_same_v<From, To>) copy_run(from + done, to + offset, count);
    else for (Index i = 0; i < count; ++i) to[offset + i] = convert(from[done + i]);
  });
}

}  // namespace trainer::TRAINER_ISA
