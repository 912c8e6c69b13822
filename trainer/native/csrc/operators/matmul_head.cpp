// A product that only a cross-entropy reads. It leaves out the rows whose label is ignored, and fills them with zeros.
//
// The other rows get the plain product's bits, so nothing changes when a hook asks for all of them. If an ignored row of A is
// not finite, the plain product runs, since torch's gradients would not be finite either.
#include "live_rows.h"
#include "matmul_plan.h"

namespace trainer::TRAINER_ISA {
namespace {

class Head final : public Operator {
 public:
  Head(const Instruction& instruction, SumOrder order, std::unique_ptr<Operator> plain)
      : a_(instruction.reads[0]),
        b_(instruction.reads[1]),
        bias_(instruction.reads[2]),
        labels_(instruction.reads[4]),
        c_(instruction.writes[0]),
        ignored_(instruction.integers[1]),
        rows_(c_.sizes[0]),
        columns_(c_.sizes[1]),
        terms_(a_.sizes[1]),
        order_(order),
        width_(block_size(round_up(columns_, kTileColumns), Caches::get().far / 2 / sizeof(float) / order.depth, kTileColumns)),
        plain_(std::move(plain)) {
    work = plain_->work;
    scratch = std::max(plain_->scratch, width_ / kTileColumns * panel_size(order.depth));
    shared = std::max(plain_->shared, floats_for<bool>(rows_) + floats_for<LiveRows::Stretch>(rows_ + 1));
  }

  void run(const Context& context) const override {
    const Matrix a = matrix(context, a_);
    bool* is_live = reinterpret_cast<bool*>(context.shared);
    for (Index row = 0; row < rows_; ++row) {
      is_live[row] = context.data<std::int64_t>(labels_)[row * labels_.strides[0]] != ignored_;
      if (!bias_ && is_zero(a.from(row, 0).data, terms_)) return plain_->run(context);  // which may skip it, in another order
      if (!is_live[row] && !is_finite(a.from(row, 0), 1, terms_)) return plain_->run(context);
    }
    const LiveRows live(is_live, rows_, 1, reinterpret_cast<LiveRows::Stretch*>(context.shared + floats_for<bool>(rows_)));
    if (!live.count() || !live.saves_enough()) return plain_->run(context);
    context.team.share(rows_, rows_ * columns_, [&](Index row, int) {
      if (!is_live[row]) std::fill_n(context.data(c_) + row * c_.strides[0], columns_, 0.f);
    });
    const BlockGrid grid(live.count(), columns_, width_, 2, context.team.size());
    context.team.share(grid.size(), work, [&](Index task, int thread) { make(context, live, grid[task], context.scratch(thread)); });
  }

 private:
  static Matrix matrix(const Context& context, const View& view) {
    return view ? Matrix{context.data(view), view.strides[0], view.strides[1]} : Matrix{};
  }

  void make(const Context& context, const LiveRows& live, const Block& block, float* panels) const {
    const Index c_row = c_.strides[0];
    for (Index k = 0; block.rows && k < terms_; k += order_.depth) {
      const Index depth = std::min(order_.depth, terms_ - k);
      pack_panels(matrix(context, b_).from(k, block.left), depth, block.columns, panels, panel_size(depth));
      live.each(block.top, block.top + block.rows, [&](Index row, Index, Index rows) {
        float* c = context.data(c_) + row * c_row + block.left;
        const Matrix a = matrix(context, a_).from(row, k), bias = matrix(context, bias_).from(row, block.left);
        const Matrix addend = k ? Matrix{c, c_row, 1} : order_.adds_first ? bias : Matrix{};
        const Run run{0, 0, depth};
        Tile tile{a.data, a.row, a.column, panels, kTileColumns, c, c_row, &run, 1, addend.data, addend.row};
        tile.b_panel = panel_size(depth);
        multiply(tile, rows, block.columns);
        if (!bias.data || order_.adds_first || k + depth < terms_) return;
        for (Index i = 0; i < rows; ++i)
          for_each_vector(block.columns, [&](Index j, auto lanes) {
            lanes.write(c + i * c_row + j, lanes.read(c + i * c_row + j) + lanes.read(bias.data + i * bias.row + j));
          });
      });
    }
  }

  const View &a_, &b_, &bias_, &labels_, &c_;
  const Index ignored_, rows_, columns_, terms_;
  const SumOrder order_;
  const Index width_;  // the most columns in a block
  const std::unique_ptr<Operator> plain_;
};

}  // namespace

std::unique_ptr<Operator> with_ignored_rows_skipped(const Instruction& instruction, SumOrder order, std::unique_ptr<Operator> plain) {
  constexpr Index kFewestRows = 32, kLeastWork = 1'000'000;  // below which the plain product's own methods are faster
  const View &a = instruction.reads[0], &bias = instruction.reads[2], &labels = instruction.reads[4], &c = instruction.writes[0];
  expect(c.rank() == 2 && !instruction.reads[3] && !instruction.integers[0], "a head is one product, with no ReLU or gate");
  expect(labels && labels.dtype == DType::int64 && labels.sizes == std::vector{c.sizes[0]}, "a head needs a label for each row");
  const bool fits = order.depth && a.strides[1] == 1 && c.strides[1] == 1 && (!bias || bias.strides[1] == 1);
  if (!fits || c.sizes[0] < kFewestRows || plain->work < kLeastWork) return plain;
  return std::make_unique<Head>(instruction, order, std::move(plain));
}

}  // namespace trainer::TRAINER_ISA
