// `flip` and `cumsum`, along the middle axis of a dense tensor that has three. Both read [x] and write [y], of floats or of
// 64-bit integers.
#include "operator.h"

namespace trainer::TRAINER_ISA {
namespace {

// `Sum` is the type of a running sum, or void for a flip.
template <class T, class Sum>
class AlongAxis final : public Operator {
 public:
  explicit AlongAxis(const Instruction& instruction) : x_(instruction.reads[0]), y_(instruction.writes.at(0)) {
    expect(x_.rank() == 3, "an operator along an axis needs three");
    expect_dense(x_, x_.sizes, std::is_same_v<T, float> ? DType::float32 : DType::int64);
    expect_dense(y_, x_.sizes, x_.dtype);
    work = 16 * x_.numel();
    if constexpr (!std::is_void_v<Sum>) scratch = floats_for<Sum>(x_.sizes[2]);
  }

  void run(const Context& context) const override {
    const Index parts = context.team.size(), outer = x_.sizes[0], length = x_.sizes[1], inner = x_.sizes[2];
    context.team.share(parts, work, [&](Index part, int thread) {
      for (Index at = outer * part / parts, end = outer * (part + 1) / parts; at < end; ++at) {
        const T* x = context.data<T>(x_) + at * length * inner;
        make(x, context.data<T>(y_) + at * length * inner, length, inner, reinterpret_cast<Sum*>(context.scratch(thread)));
      }
    });
  }

 private:
  static void make(const T* __restrict x, T* __restrict y, Index length, Index inner, Sum* __restrict sums) {
    if constexpr (std::is_void_v<Sum>) {
      if (inner == 1) return void(std::reverse_copy(x, x + length, y));
      for (Index i = 0; i < length; ++i) std::copy_n(x + i * inner, inner, y + (length - 1 - i) * inner);
    } else if (inner == 1) {
      Sum sum = 0;
      for (Index i = 0; i < length; ++i) y[i] = T(sum += x[i]);
    } else {
      std::fill_n(sums, inner, 0);
      for (Index i = 0; i < length * inner; i += inner)
        for (Index j = 0; j < inner; ++j) y[i + j] = T(sums[j] += x[i + j]);
    }
  }

  const View &x_, &y_;
};

}  // namespace

std::unique_ptr<Operator> make_flip(const Instruction& instruction) {
  if (instruction.reads.at(0).dtype == DType::float32) return std::make_unique<AlongAxis<float, void>>(instruction);
  return std::make_unique<AlongAxis<Index, void>>(instruction);
}

// As in torch, floats are summed as doubles, and integers wrap around.
std::unique_ptr<Operator> make_cumsum(const Instruction& instruction) {
  if (instruction.reads.at(0).dtype == DType::float32) return std::make_unique<AlongAxis<float, double>>(instruction);
  return std::make_unique<AlongAxis<Index, std::uint64_t>>(instruction);
}

}  // namespace trainer::TRAINER_ISA
