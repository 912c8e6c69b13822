// One instruction of a program, as Python plans it: an operator, and the strided tensors that it reads and writes.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace trainer {

using Index = std::int64_t;

enum class DType { float32, bfloat16, int64, int32, uint8, boolean, float64 };  // float64 is only read, as float32.

constexpr Index size_of(DType dtype) {
  if (dtype == DType::int64 || dtype == DType::float64) return 8;
  return dtype == DType::float32 || dtype == DType::int32 ? 4 : dtype == DType::bfloat16 ? 2 : 1;
}

// A tensor in one of the program's buffers. The offset and the strides count elements, and none is negative.
struct View {
  Index buffer = -1;  // -1 stands for an optional tensor that is left out
  DType dtype = DType::float32;
  Index offset = 0;
  std::vector<Index> sizes, strides;

  explicit operator bool() const { return buffer >= 0; }
  Index rank() const { return sizes.size(); }

  Index numel() const {
    Index count = 1;
    for (Index size : sizes) count *= size;
    return count;
  }

  bool is_contiguous() const {
    Index expected = 1;
    for (Index axis = rank() - 1; axis >= 0; expected *= sizes[axis--])
      if (sizes[axis] != 1 && strides[axis] != expected) return false;
    return true;
  }
};

// What the lists mean is for each operator to say, in its file in operators/.
struct Instruction {
  std::string name;
  std::vector<View> reads, writes;
  std::vector<Index> integers;
  std::vector<double> numbers;
};

// What dropout's masks are made from. A step's later passes count their samples on from those of its earlier ones.
struct Noise {
  std::uint64_t seed = 0;
  Index step = 0, first_sample = 0;
};

// Python sees the exception as a ValueError.
inline void expect(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

}  // namespace trainer
