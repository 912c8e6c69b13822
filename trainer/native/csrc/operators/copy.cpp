// `copy` reads one flat view and writes its bytes to another. It saves and restores what a pass changes for good.
#include "operator.h"

namespace trainer::TRAINER_ISA {
namespace {

class Copy final : public Operator {
 public:
  explicit Copy(const Instruction& instruction) : from_(instruction.reads.at(0)), to_(instruction.writes.at(0)) {
    expect(from_ && to_ && from_.dtype == DType::uint8 && to_.dtype == DType::uint8, "a copy is of bytes");
    expect(from_.is_contiguous() && to_.is_contiguous() && from_.numel() == to_.numel(), "a copy's views are flat and alike");
  }

  void run(const Context& context) const override { std::memcpy(context.data<char>(to_), context.data<char>(from_), to_.numel()); }

 private:
  const View &from_, &to_;
};

}  // namespace

std::unique_ptr<Operator> make_copy(const Instruction& instruction) { return std::make_unique<Copy>(instruction); }

}  // namespace trainer::TRAINER_ISA
