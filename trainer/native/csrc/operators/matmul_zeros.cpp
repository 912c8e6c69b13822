// A matrix product that passes over rows of zeros, such as the gradients of padding and of tokens that no loss reads.
//
// It finds them in the data at each run, so it needs to know nothing about the model. A gradient's rows are the rows of A
// when it goes on to a layer's input, and the terms when it goes to a weight. Zero times an infinity is NaN, so what the
// zeros would have multiplied is checked. If that is not finite, or the zeros are few, the plain product runs.
#include "live_rows.h"
#include "matmul_plan.h"

namespace trainer::TRAINER_ISA {
namespace {

// The product, transposed if need be so that the columns of the result are adjacent.
struct Shape {
  explicit Shape(const Instruction& instruction) : is_transposed(instruction.writes[0].strides[1] != 1) {
    a = &instruction.reads[is_transposed];
    b = &instruction.reads[!is_transposed];
    gate = &instruction.reads[3];
    c = &instruction.writes[0];
    rows = c->sizes[is_transposed];
    columns = c->sizes[!is_transposed];
    terms = instruction.reads[0].sizes[1];
  }

  Matrix strides(const View* view) const { return {nullptr, view->strides[is_transposed], view->strides[!is_transposed]}; }

  Matrix matrix(const Context& context, const View* view) const {
    return *view ? Matrix{context.data(*view), strides(view).row, strides(view).column} : Matrix{};
  }

  bool may_skip_rows() const { return strides(a).column == 1 && (strides(b).column == 1 || strides(b).row == 1); }
  bool may_skip_terms() const { return strides(a).row == 1 && strides(b).column == 1; }

  bool is_transposed;
  const View *a, *b, *gate, *c;
  Index rows, columns, terms;
};

class ZeroSkippingMatmul final : public Operator {
 public:
  ZeroSkippingMatmul(const Shape& shape, bool relu, std::unique_ptr<Operator> plain)
      : shape_(shape),
        relu_(relu),
        skips_rows_(shape.may_skip_rows()),
        candidates_(skips_rows_ ? shape.rows : shape.terms),
        width_(block_size(round_up(shape.columns, kTileColumns), Caches::get().far / 2 / sizeof(float) / kDepth, kTileColumns)),
        strips_(width_ / kTileColumns * panel_size(kDepth)),
        plain_(std::move(plain)) {
    work = plain_->work;
    scratch = std::max(plain_->scratch, strips_ + kBand / kTileRows * strip_size(kDepth));
    shared = std::max(plain_->shared, floats_for<bool>(candidates_) + floats_for<LiveRows::Stretch>(candidates_ + 1));
  }

  void run(const Context& context) const override {
    if (!(skips_rows_ ? skip_rows(context) : skip_terms(context))) plain_->run(context);
  }

 private:
  static constexpr Index kDepth = 256, kBand = MatmulPlan::kBand;

  // Tries a few rows, which the golden ratio spreads so that they fall in step with no sequence's length.
  bool may_have_zeros(Matrix matrix, Index length) const {
    int found = 0;
    for (std::uint32_t i = 1; i <= 32 && found < 2; ++i)
      found += is_zero(matrix.data + Index(std::uint64_t(i * 0x9e3779b9u) * candidates_ >> 32) * matrix.row, length);
    return found == 2;
  }

  // Calls `on_zero(row)` for each row of zeros.
  template <class F>
  LiveRows find_live(const Context& context, Matrix matrix, Index length, Index shortest_gap, F on_zero) const {
    bool* is_live = reinterpret_cast<bool*>(context.shared);
    const Index parts = context.team.size();
    context.team.share(parts, 4 * candidates_ * length, [&](Index part, int) {
      for (Index row = candidates_ * part / parts; row < candidates_ * (part + 1) / parts; ++row)
        if (!(is_live[row] = !is_zero(matrix.data + row * matrix.row, length))) on_zero(row);
    });
    return {is_live, candidates_, shortest_gap, reinterpret_cast<LiveRows::Stretch*>(context.shared + floats_for<bool>(candidates_))};
  }

  bool skip_rows(const Context& context) const {
    const Matrix a = shape_.matrix(context, shape_.a), b = shape_.matrix(context, shape_.b);
    if (!may_have_zeros(a, shape_.terms)) return false;
    const LiveRows live = find_live(context, a, shape_.terms, 3, [&](Index row) { std::fill_n(result(context, row, 0), shape_.columns, 0.f); });
    if (!live.saves_enough()) return false;
    std::atomic<bool> holds{true};
    share(context, std::max<Index>(live.count(), 1), shape_.terms, [&](const Block& block, Index k, Index depth, float* memory) {
      if (block.top == 0 && !is_finite(b.from(k, block.left), depth, block.columns)) holds = false;
      pack_panels(b.from(k, block.left), depth, block.columns, memory, panel_size(depth));
      live.each(block.top, std::min(live.count(), block.top + block.rows), [&](Index row, Index, Index rows) {
        add_product(context, a.from(row, k), memory, {row, block.left, rows, block.columns}, depth, k == 0, k + depth == shape_.terms);
      });
    });
    return holds;
  }

  bool skip_terms(const Context& context) const {
    const Matrix a = shape_.matrix(context, shape_.a), b = shape_.matrix(context, shape_.b);
    const bool are_in_a = may_have_zeros(a.transposed(), shape_.rows);
    if (!are_in_a && !may_have_zeros(b, shape_.columns)) return false;
    const Matrix zeros = are_in_a ? a.transposed() : b, other = are_in_a ? b : a.transposed();
    std::atomic<bool> holds{true};
    const LiveRows live = find_live(context, zeros, are_in_a ? shape_.rows : shape_.columns, 1, [&](Index term) {
      if (!is_finite(other.from(term, 0), 1, are_in_a ? shape_.columns : shape_.rows)) holds = false;
    });
    if (!holds || !live.count() || !live.saves_enough()) return false;
    share(context, shape_.rows, live.count(), [&](const Block& block, Index k, Index depth, float* memory) {
      live.each(k, k + depth, [&](Index term, Index done, Index terms) {
        pack_panels(b.from(term, block.left), terms, block.columns, memory + done * kTileColumns, panel_size(depth));
      });
      for (Index top = block.top, bottom = top + block.rows; top < bottom; top += kBand) {
        const Index rows = std::min(kBand, bottom - top);
        live.each(k, k + depth, [&](Index term, Index done, Index terms) {
          pack_strips(a.from(top, term), rows, terms, memory + strips_ + done * kTileRows, strip_size(depth));
        });
        for (Index i = 0; i < rows; i += kTileRows) {
          const Matrix strip{memory + strips_ + i / kTileRows * strip_size(depth), 1, kTileRows};
          const Block piece{top + i, block.left, std::min<Index>(kTileRows, rows - i), block.columns};
          add_product(context, strip, memory, piece, depth, k == 0, k + depth == live.count());
        }
      }
    });
    return true;
  }

  // Calls `visit(block of the result, first term, terms, working memory)`, with each block's terms in order.
  template <class F>
  void share(const Context& context, Index rows, Index terms, F visit) const {
    const BlockGrid grid(rows, shape_.columns, width_, 2, context.team.size());
    const Index depth = block_size(terms, kDepth, 8);
    context.team.share(grid.size(), work, [&](Index task, int thread) {
      const Block block = grid[task];
      for (Index k = 0; block.rows && k < terms; k += depth) visit(block, k, std::min(depth, terms - k), context.scratch(thread));
    });
  }

  float* result(const Context& context, Index row, Index column) const {
    return context.data(*shape_.c) + row * shape_.strides(shape_.c).row + column;
  }

  void add_product(const Context& context, Matrix a, const float* panels, const Block& block, Index depth, bool is_first,
                   bool is_last) const {
    float* c = result(context, block.top, block.left);
    const Index c_row = shape_.strides(shape_.c).row;
    const Matrix gate = is_last ? shape_.matrix(context, shape_.gate).from(block.top, block.left) : Matrix{};
    const Run run{0, 0, depth};
    const Tile tile{a.data, a.row, a.column, panels, kTileColumns, c, c_row, &run, 1, is_first ? nullptr : c, c_row,
                    gate.data, gate.row, is_last && relu_, panel_size(depth)};
    multiply(tile, block.rows, block.columns);
  }

  const Shape shape_;
  const bool relu_, skips_rows_;
  const Index candidates_;  // the rows or the terms, of which some may be zero
  const Index width_;       // the most columns in a block
  const Index strips_;      // where a thread's packed A begins, after its packed B
  const std::unique_ptr<Operator> plain_;
};

}  // namespace

std::unique_ptr<Operator> with_zeros_skipped(const Instruction& instruction, std::unique_ptr<Operator> plain) {
  constexpr Index kSmallest = 32, kLeastWork = 4'000'000;  // below which the search would cost over a hundredth
  if (instruction.writes[0].rank() != 2 || instruction.reads[2]) return plain;
  const Shape shape(instruction);
  const bool is_large = std::min({shape.rows, shape.columns, shape.terms}) >= kSmallest && plain->work >= kLeastWork;
  const bool fits = (shape.may_skip_rows() || shape.may_skip_terms()) && (!*shape.gate || shape.strides(shape.gate).column == 1);
  if (!is_large || !fits) return plain;
  return std::make_unique<ZeroSkippingMatmul>(shape, instruction.integers[0], std::move(plain));
}

}  // namespace trainer::TRAINER_ISA
