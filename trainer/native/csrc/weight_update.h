// One step of an optimizer over all its parameters: clipping, and the update itself.
#pragma once

#include <optional>

#include "finite.h"
#include "optimizers.h"

namespace trainer::TRAINER_ISA {

// All its memory is found by the constructor, since nothing may throw among the threads.
class WeightUpdate {
 public:
  explicit WeightUpdate(const Optimizer& optimizer) : optimizer_(optimizer), updates_(optimizer.parameters.size()) {
    for (std::size_t i = 0; i < optimizer.parameters.size(); ++i) {
      const Parameter& parameter = optimizer.parameters[i];
      if (!parameter.gradient) continue;
      squared_norm.add({parameter.gradient, parameter.size});
      for (Index at = 0; at < parameter.size; at += kPiece)
        pieces_.push_back({i, at, std::min(kPiece, parameter.size - at), parameter.gradient + at});
    }
  }

  Index work() const { return 32 * squared_norm.size(); }

  // `mode` is how the team's threads treat subnormal numbers. `norm` is that of the gradients, if the optimizer clips by it.
  void apply(Team& team, const double* rates, Subnormals mode, double norm) {
    const float scale = optimizer_.clip_norm > 0 ? std::min(optimizer_.clip_norm / (norm + 1e-6), 1.0) : 1;
    for (std::size_t i = 0; i < updates_.size(); ++i)
      if (const Parameter& parameter = optimizer_.parameters[i]; parameter.gradient)
        updates_[i].emplace(optimizer_, parameter, rates[parameter.group], scale, mode);
    team.share(pieces_.size(), work(), [&](Index task, int) {
      const Piece& piece = pieces_[task];
      (*updates_[piece.parameter])(piece.offset, piece.gradient, piece.count);
    });
  }

  SquaredNorm squared_norm;  // of the gradients

 private:
  static constexpr Index kPiece = 8192;  // elements of a parameter in one task

  struct Piece {
    std::size_t parameter;
    Index offset, count;
    float* gradient;
  };

  const Optimizer& optimizer_;
  std::vector<std::optional<Update>> updates_;  // by parameter
  std::vector<Piece> pieces_;
};

}  // namespace trainer::TRAINER_ISA
