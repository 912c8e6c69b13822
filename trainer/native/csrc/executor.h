// What the bindings see of a program. Each instruction set implements it once.
#pragma once

#include <functional>
#include <memory>

#include "api.h"
#include "instruction.h"

namespace trainer {

// What one pass needs besides the instructions.
struct Pass {
  char* const* buffers = nullptr;
  std::uint64_t seed = 0;
  int threads = 1;
  // Runs the instruction named "call" that has this place, which torch does. False if the pass must end there.
  std::function<bool(Index)> call;
  double* seconds = nullptr;  // if it is given, each instruction's time is added to it
};

class Executor {
 public:
  virtual ~Executor() = default;
  // Runs the instructions [begin, end), and returns the place of the one that failed, or -1.
  virtual Index run(const Pass&, Index begin, Index end) = 0;
};

}  // namespace trainer
