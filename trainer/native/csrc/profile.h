// With TRAINER_PROFILE, a program prints the time of each of its operations when it is freed.
#pragma once

#include <chrono>
#include <cstdio>

#include "kernel.h"

namespace trainer::TRAINER_ISA {

class Timed final : public Kernel<float> {
 public:
  explicit Timed(std::unique_ptr<Kernel<float>> inner) : Kernel(*inner), inner_(std::move(inner)) {}

  void run(const Frame<float>& frame, Piece piece, float* memory) const override {
    const auto began = std::chrono::steady_clock::now();
    inner_->run(frame, piece, memory);
    nanoseconds_ += std::chrono::nanoseconds(std::chrono::steady_clock::now() - began).count();
    passes_ += piece.first == 0 && piece.part == 0;
    samples_ = std::max<Index>(samples_, frame.batch.count);
  }

  ~Timed() override {
#define TRAINER_NAME(name) #name,
    static const char *kinds[] = {TRAINER_KINDS(TRAINER_NAME)}, *functions[] = {TRAINER_FUNCTIONS(TRAINER_NAME)};
    if (passes_ < 10) return;
    const double each = double(nanoseconds_) / passes_;
    std::fprintf(stderr, "%-18s %-10s P=%-5d G=%-4d I=%-5d O=%-5d taps=%-2d %9.1f us in all threads, %5.1f work/ns\n",
                 kinds[int(op.kind)], functions[int(op.function)], int(op.positions), int(op.groups), int(op.inputs),
                 int(op.outputs), int(op.taps), each / 1000, work * samples_ / each);
  }

 private:
  std::unique_ptr<Kernel<float>> inner_;
  mutable std::atomic<Index> nanoseconds_{0}, passes_{0}, samples_{0};
};

}  // namespace trainer::TRAINER_ISA
