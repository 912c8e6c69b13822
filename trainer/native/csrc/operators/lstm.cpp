// The part of an LSTM layer that must go step by step. The products with its inputs, for all steps at once, are `matmul`s.
//
//   lstm           reads [weight (4 H, H)], and changes [gates (T, B, 4 H), hidden (T + 1, B, H), cells (T + 1, B, H)]
//   lstm_backward  reads [weight, gates, cells, dout (T, B, H)], writes [dgates], and changes [dhidden (B, H), dcell (B, H)]
//
// All are dense, and integers = [is_reversed]. The gates come in as the inputs' share, and leave activated, in torch's order:
// input, forget, candidate and output. Step t goes from the state t to t + 1, or if reversed from t + 1 to t, and the first
// state is given. `dhidden` and `dcell` come in as the last state's gradients, and leave as the first one's.
#include "../functions.h"
#include "operator.h"
#include "packing.h"

namespace trainer::TRAINER_ISA {
namespace {

// A task takes some of the hidden units for the whole batch, so its share of the weight stays in its thread's cache.
class Recurrence : public Operator {
 protected:
  static constexpr Index kUnits = std::max<Index>(32, kTileColumns);  // of a task

  Recurrence(const Instruction& instruction, const View& gates, const View& cells)
      : weight_(instruction.reads.at(0)), gates_(gates), cells_(cells), is_reversed_(instruction.integers.at(0)) {
    expect(gates.rank() == 3, "an LSTM's gates have three axes");
    steps_ = gates.sizes[0];
    batch_ = gates.sizes[1];
    units_ = gates.sizes[2] / 4;
    expect_dense(weight_, {4 * units_, units_});
    expect_dense(gates, {steps_, batch_, 4 * units_});
    expect_dense(cells, {steps_ + 1, batch_, units_});
    gate_size_ = ceil_div(units_, kTileColumns) * panel_size(units_);
    step_work_ = 4 * std::max<Index>(batch_, 4) * units_ * (units_ + 32);
    work = steps_ * step_work_;
    shared = 4 * gate_size_;
  }

  // Calls `visit(first unit, units)` for each task.
  template <class F>
  void share(const Context& context, F visit) const {
    context.team.share(ceil_div(units_, kUnits), step_work_, [&](Index task, int) {
      visit(task * kUnits, std::min(kUnits, units_ - task * kUnits));
    });
  }

  float* panels(const Context& context, Index gate, Index unit) const {
    return context.shared + gate * gate_size_ + unit / kTileColumns * panel_size(units_);
  }

  void pack(const Context& context, bool transposes) const {
    share(context, [&](Index unit, Index count) {
      for (Index gate = 0; gate < 4; ++gate) {
        const Matrix weight{context.data(weight_) + gate * units_ * units_, units_, 1};
        pack_panels((transposes ? weight.transposed() : weight).from(0, unit), units_, count, panels(context, gate, unit), panel_size(units_));
      }
    });
  }

  // c = a @ b, or c += a @ b, for the whole batch and `count` units.
  void product(const float* a, Index a_row, const float* b, float* c, Index c_row, Index count, bool adds) const {
    const Run run{0, 0, units_};
    Tile tile{a, a_row, 1, b, kTileColumns, c, c_row, &run, 1, adds ? c : nullptr, c_row};
    tile.b_panel = panel_size(units_);
    multiply(tile, batch_, count);
  }

  // The step that is made `number`th, as where its first row lies among the gates and among the states on either side.
  struct Rows { Index own, before, after; };

  Rows rows_of(Index number) const {
    const Index t = is_reversed_ ? steps_ - 1 - number : number;
    return {t * batch_, (t + is_reversed_) * batch_, (t + !is_reversed_) * batch_};
  }

  const View &weight_, &gates_, &cells_;
  const bool is_reversed_;
  Index steps_, batch_, units_;
  Index gate_size_;  // of one gate's packed weight
  Index step_work_;
};

class Lstm final : public Recurrence {
 public:
  explicit Lstm(const Instruction& instruction)
      : Recurrence(instruction, instruction.writes.at(0), instruction.writes.at(2)), hidden_(instruction.writes[1]) {
    expect_dense(hidden_, cells_.sizes);
  }

  void run(const Context& context) const override {
    pack(context, true);
    for (Index number = 0; number < steps_; ++number)
      share(context, [&](Index unit, Index count) { step(context, rows_of(number), unit, count); });
  }

 private:
  void step(const Context& context, Rows rows, Index unit, Index count) const {
    const Index n = units_;
    float* gates = context.data(gates_) + rows.own * 4 * n + unit;
    float *hidden = context.data(hidden_), *cells = context.data(cells_);
    for (Index gate = 0; gate < 4; ++gate)
      product(hidden + rows.before * n, n, panels(context, gate, unit), gates + gate * n, 4 * n, count, true);
    for (Index row = 0; row < batch_; ++row, gates += 4 * n)
      for_each_vector(count, [&](Index i, auto lanes) {
        const Floats input = sigmoid(lanes.read(gates + i)), forget = sigmoid(lanes.read(gates + n + i));
        const Floats candidate = hyperbolic_tangent(lanes.read(gates + 2 * n + i)), output = sigmoid(lanes.read(gates + 3 * n + i));
        const Floats cell = multiply_add(forget, lanes.read(cells + (rows.before + row) * n + unit + i), input * candidate);
        lanes.write(gates + i, input);
        lanes.write(gates + n + i, forget);
        lanes.write(gates + 2 * n + i, candidate);
        lanes.write(gates + 3 * n + i, output);
        lanes.write(cells + (rows.after + row) * n + unit + i, cell);
        lanes.write(hidden + (rows.after + row) * n + unit + i, output * hyperbolic_tangent(cell));
      });
  }

  const View& hidden_;
};

class LstmBackward final : public Recurrence {
 public:
  explicit LstmBackward(const Instruction& instruction)
      : Recurrence(instruction, instruction.reads.at(1), instruction.reads.at(2)),
        dout_(instruction.reads.at(3)),
        dgates_(instruction.writes.at(0)),
        dhidden_(instruction.writes.at(1)),
        dcell_(instruction.writes.at(2)) {
    expect_dense(dout_, {steps_, batch_, units_});
    expect_dense(dgates_, gates_.sizes);
    expect_dense(dhidden_, {batch_, units_});
    expect_dense(dcell_, {batch_, units_});
  }

  void run(const Context& context) const override {
    pack(context, false);
    for (Index number = steps_ - 1; number >= -1; --number)
      share(context, [&](Index unit, Index count) {
        if (number + 1 < steps_) pass_back(context, rows_of(number + 1), unit, count);
        if (number >= 0) differentiate(context, rows_of(number), unit, count);
      });
  }

 private:
  // From the gradients at a step's gates to those at the state before it.
  void pass_back(const Context& context, Rows rows, Index unit, Index count) const {
    const float* dgates = context.data(dgates_) + rows.own * 4 * units_;
    for (Index gate = 0; gate < 4; ++gate)
      product(dgates + gate * units_, 4 * units_, panels(context, gate, unit), context.data(dhidden_) + unit, units_, count, gate > 0);
  }

  void differentiate(const Context& context, Rows rows, Index unit, Index count) const {
    const Index n = units_;
    const float *gates = context.data(gates_) + rows.own * 4 * n + unit, *cells = context.data(cells_) + unit;
    const float *dout = context.data(dout_) + rows.own * n + unit, *dhidden = context.data(dhidden_) + unit;
    float *dgates = context.data(dgates_) + rows.own * 4 * n + unit, *dcells = context.data(dcell_) + unit;
    for (Index row = 0; row < batch_; ++row, gates += 4 * n, dgates += 4 * n)
      for_each_vector(count, [&](Index i, auto lanes) {
        const Floats input = lanes.read(gates + i), forget = lanes.read(gates + n + i);
        const Floats candidate = lanes.read(gates + 2 * n + i), output = lanes.read(gates + 3 * n + i);
        const Floats squashed = hyperbolic_tangent(lanes.read(cells + (rows.after + row) * n + i));
        const Floats given = lanes.read(dout + row * n + i) + lanes.read(dhidden + row * n + i);
        const Floats dcell = multiply_add(given * output, 1 - squashed * squashed, lanes.read(dcells + row * n + i));
        lanes.write(dgates + i, dcell * candidate * (input * (1 - input)));
        lanes.write(dgates + n + i, dcell * lanes.read(cells + (rows.before + row) * n + i) * (forget * (1 - forget)));
        lanes.write(dgates + 2 * n + i, dcell * input * (1 - candidate * candidate));
        lanes.write(dgates + 3 * n + i, given * squashed * (output * (1 - output)));
        lanes.write(dcells + row * n + i, dcell * forget);
      });
  }

  const View &dout_, &dgates_, &dhidden_, &dcell_;
};

}  // namespace

std::unique_ptr<Operator> make_lstm(const Instruction& instruction) { return std::make_unique<Lstm>(instruction); }
std::unique_ptr<Operator> make_lstm_backward(const Instruction& instruction) { return std::make_unique<LstmBackward>(instruction); }

}  // namespace trainer::TRAINER_ISA
