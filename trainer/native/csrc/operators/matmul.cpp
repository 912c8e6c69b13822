// The matrix product, which stands for aten's mm, addmm and bmm.
//
// reads = [a (..., M, K), b (..., K, N), addend or none, gate or none], writes = [c (..., M, N)], integers = [relu].
// c = a @ b + addend, then max(c, 0) if relu, then 0 where gate <= 0. All have the same rank, with up to two batch axes. What is
// read may have any strides, including 0. c has a unit stride along M or N, and overlaps nothing that is read.
// A fifth read, labels (M), and a second integer say that a row whose label is that integer may be left as zeros.
#include "matmul_plan.h"

namespace trainer::TRAINER_ISA {
namespace {

using Method = MatmulPlan::Method;
constexpr Index kBand = MatmulPlan::kBand;

// c[i * c_row + j] is the dot product of row i of `a` and column j of `b`, whose terms are adjacent.
void multiply_by_dots(Matrix a, Matrix b, Index rows, Index columns, Index terms, float* c, Index c_row) {
  const Index whole = terms / kWidth * kWidth;
  const FirstLanes rest(std::max<Index>(terms - whole, 1));
  for (Index j = 0; j < columns; j += kWidth) {
    const Index count = std::min(kWidth, columns - j);
    const float* right[kWidth];
#pragma GCC unroll 16
    for (Index n = 0; n < kWidth; ++n) right[n] = b.data + (j + std::min(n, count - 1)) * b.column;
    for (Index i = 0; i < rows; ++i) {
      const float* left = a.data + i * a.row;
      Floats sums[kWidth];
      const Floats last = whole < terms ? rest.load(left + whole) : Floats{};
#pragma GCC unroll 16
      for (Index n = 0; n < kWidth; ++n) sums[n] = whole < terms ? last * rest.load(right[n] + whole) : Floats{};
      for (Index k = 0; k < whole; k += kWidth) {
        const Floats value = load(left + k);
#pragma GCC unroll 16
        for (Index n = 0; n < kWidth; ++n) sums[n] = multiply_add(value, load(right[n] + k), sums[n]);
      }
      FirstLanes(count).store(c + i * c_row + j, totals<float>(sums));
    }
  }
}

// Replaces each vector of c with `change(it, the same place in other)`.
template <class F>
void combine(float* c, Index c_row, Index rows, Index columns, Matrix other, F change) {
  if (c_row == columns && other.row == columns * other.column) columns *= std::exchange(rows, 1);
  if (other.column > 1 || columns <= 2) {
    for (Index j = 0; j < columns; ++j)
      for (Index i = 0; i < rows; ++i) c[i * c_row + j] = change(c[i * c_row + j], other.data[i * other.row + j * other.column]);
    return;
  }
  for (Index i = 0; i < rows; ++i) {
    float* row = c + i * c_row;
    const float* from = other.data + i * other.row;
    for_each_vector(columns, [&](Index j, auto lanes) {
      lanes.write(row + j, change(lanes.read(row + j), other.column ? lanes.read(from + j) : splat(*from)));
    });
  }
}

constexpr auto kAdd = [](auto sum, auto addend) { return sum + addend; };

// A view as a batch of matrices. An axis of size 1 counts as adjacent.
struct Operand {
  const View* view = nullptr;
  Index outer = 0, inner = 0, row = 0, column = 0;

  Operand() = default;
  Operand(const View& source, bool transposes) : view(&source) {
    if (!source) return;
    auto stride = [&](Index back) { return source.sizes.end()[-back] == 1 ? 1 : source.strides.end()[-back]; };
    outer = source.rank() > 3 ? stride(4) : 0;
    inner = source.rank() > 2 ? stride(3) : 0;
    row = stride(transposes ? 1 : 2);
    column = stride(transposes ? 2 : 1);
  }

  Matrix strides() const { return {nullptr, row, column}; }

  float* data(const Context& context, Index i, Index j) const {
    return *view ? context.data(*view) + i * outer + j * inner : nullptr;
  }

  Matrix matrix(const Context& context, Index i, Index j) const { return {data(context, i, j), row, column}; }
};

// One product of the batch. `a` and `b` are as the plan takes them, and the rest have the columns of c adjacent.
struct Product {
  Matrix a, b, addend, gate;
  float* c;
};

class Matmul final : public Operator {
 public:
  explicit Matmul(const Instruction& instruction) {
    check(instruction);
    const View &a = instruction.reads[0], &b = instruction.reads[1], &c = instruction.writes[0];
    const Index m = c.sizes.end()[-2], n = c.sizes.back(), terms = a.sizes.back();
    const Operand given(c, false);
    expect(given.row == 1 || given.column == 1, "matmul needs a result with a unit stride");
    const bool is_column_major = given.column != 1 || (n == 1 && given.row == 1);
    c_ = Operand(c, is_column_major);
    addend_ = Operand(instruction.reads[2], is_column_major);
    gate_ = Operand(instruction.reads[3], is_column_major);
    relu_ = instruction.integers[0];
    inner_ = c.rank() > 2 ? c.sizes.end()[-3] : 1;
    batches_ = c.numel() / (m * n);

    auto plan = [&](bool transposes) {
      a_ = Operand(transposes ? b : a, transposes);
      b_ = Operand(transposes ? a : b, transposes);
      return MatmulPlan(transposes ? n : m, transposes ? m : n, terms, a_.strides(), b_.strides(), batches_ == 1);
    };
    const MatmulPlan flipped = plan(!is_column_major);
    flips_ = flipped.cycles + flipped.flipping_cycles() < plan(is_column_major).cycles;
    plan_ = plan(is_column_major != flips_);
    is_fused_ = !flips_ && plan_.parts == 1 && plan_.method != Method::dots;
    is_fused_ &= (!*addend_.view || addend_.column == 1) && (!*gate_.view || gate_.column == 1);

    keeps_sums_ = flips_ && plan_.parts == 1 && plan_.depth < terms;
    most_rows_ = keeps_sums_ ? round_up(kMostSums / plan_.width, kBand) : plan_.rows;
    a_offset_ = plan_.method == Method::packed ? plan_.width / kTileColumns * panel_size(plan_.depth) : 0;
    sums_offset_ = a_offset_ + (plan_.packs_a ? round_up(kBand / kTileRows * strip_size(plan_.depth), 16) : 0);
    scratch = sums_offset_ + flips_ * (keeps_sums_ ? std::min(most_rows_, plan_.rows) : kBand) * plan_.width;
    shared = plan_.parts > 1 ? plan_.parts * m * n : 0;
    // With few rows, columns or terms, the time goes to moving each element and not to multiplying it.
    work = batches_ * std::max(m * n * terms, 4 * (m * n + m * terms + n * terms));
  }

  void run(const Context& context) const override {
    const Index threads = work < Team::kWorthSharing ? 1 : context.team.size();
    if (plan_.parts > 1) return run_in_parts(context, threads);
    if (threads == 1) return run_batches(context, 0, batches_, 0);
    if (batches_ < 4 * threads && batches_ % threads) return run_in_blocks(context, threads);
    const Index tasks = std::min(batches_, 4 * threads);
    context.team.share(tasks, work, [&](Index task, int thread) {
      run_batches(context, batches_ * task / tasks, batches_ * (task + 1) / tasks, thread);
    });
  }

  SumOrder sum_order() const { return {plan_.parts == 1 && plan_.method != Method::dots ? plan_.depth : 0, is_fused_}; }

 private:
  static constexpr Index kMostSums = 128 << 10;  // floats that a thread keeps between the blocks of a flipped product

  static void check(const Instruction& instruction) {
    const std::size_t integers = instruction.integers.size();
    expect((integers == 1 || integers == 2) && instruction.reads.size() == 3 + integers && instruction.writes.size() == 1,
           "matmul needs four reads, one write and one integer, or one more read and integer");
    const View &a = instruction.reads[0], &b = instruction.reads[1], &c = instruction.writes[0];
    expect(a && b && c && c.rank() >= 2 && c.rank() <= 4 && a.rank() == c.rank(), "matmul needs tensors of rank 2 to 4");
    auto expect_like_c = [&](const View& view, Index rows, Index columns) {
      std::vector<Index> sizes = c.sizes;
      sizes.end()[-2] = rows;
      sizes.back() = columns;
      expect(!view || (view.dtype == DType::float32 && view.sizes == sizes), "matmul needs float32 tensors whose sizes agree");
    };
    const Index m = c.sizes.end()[-2], n = c.sizes.back();
    expect_like_c(a, m, a.sizes.back());
    expect_like_c(b, a.sizes.back(), n);
    for (const View* view : {&instruction.reads[2], &instruction.reads[3], &c}) expect_like_c(*view, m, n);
  }

  TRAINER_INLINE Product product_at(const Context& context, Index batch) const {
    const Index i = batch < inner_ ? 0 : batch / inner_, j = batch - i * inner_;
    return {a_.matrix(context, i, j), b_.matrix(context, i, j), addend_.matrix(context, i, j), gate_.matrix(context, i, j),
            c_.data(context, i, j)};
  }

  void run_batches(const Context& context, Index begin, Index end, int thread) const {
    for (Index batch = begin; batch < end; ++batch)
      make(product_at(context, batch), {0, 0, plan_.rows, plan_.columns}, context.scratch(thread));
  }

  void run_in_blocks(const Context& context, Index threads) const {
    const BlockGrid grid(plan_.rows, plan_.columns, plan_.width, flips_ ? 16 : 2, threads);  // 16 floats of c are a cache line
    context.team.share(batches_ * grid.size(), work, [&](Index task, int thread) {
      make(product_at(context, task / grid.size()), grid[task % grid.size()], context.scratch(thread));
    });
  }

  // Each part of the terms gives a whole result, and these are added in order.
  void run_in_parts(const Context& context, Index threads) const {
    const Product product = product_at(context, 0);
    const Index rows = plan_.rows, columns = plan_.columns, size = rows * columns, length = plan_.part_length();
    const Index down = std::min(ceil_div(threads, plan_.parts), ceil_div(rows, kTileRows));
    context.team.share(plan_.parts * down, work, [&](Index task, int thread) {
      const Index part = task / down, top = rows * (task % down) / down, bottom = rows * (task % down + 1) / down;
      for (Index left = 0; left < columns; left += plan_.width) {
        const Block block{top, left, bottom - top, std::min(plan_.width, columns - left)};
        float* sums = context.shared + part * size + top * columns + left;
        sum(product, block, part * length, std::min(plan_.terms, (part + 1) * length), sums, columns, context.scratch(thread));
      }
    });
    const Index tasks = std::min(threads, ceil_div(rows, kWidth));
    context.team.share(tasks, 8 * size * plan_.parts, [&](Index task, int) {
      const Index top = rows * task / tasks, count = rows * (task + 1) / tasks - top;
      float* sums = context.shared + top * columns;
      for (Index part = 1; part < plan_.parts; ++part) combine(sums, 0, 1, count * columns, {sums + part * size, 0, 1}, kAdd);
      finish(product, {top, 0, count, columns}, sums, columns);
    });
  }

  // Makes a region of the result, in the plan's rows and columns.
  TRAINER_INLINE void make(const Product& product, Block region, float* memory) const {
    for (Index j = 0; j < region.columns; j += plan_.width)
      for (Index i = 0; i < region.rows; i += most_rows_) {
        const Index rows = std::min(most_rows_, region.rows - i), columns = std::min(plan_.width, region.columns - j);
        const Block block{region.top + i, region.left + j, rows, columns};
        float* sums = flips_ ? memory + sums_offset_ : product.c + block.top * c_.row + block.left;
        sum(product, block, 0, plan_.terms, sums, flips_ ? plan_.width : c_.row, memory);
      }
  }

  // Sums the terms from `begin` to `end` for one block, and finishes it if those are all. A block of B stays in the far cache
  // while each strip of A, in the near one, goes along it.
  void sum(const Product& product, const Block& block, Index begin, Index end, float* sums, Index sums_row, float* memory) const {
    const bool is_whole = plan_.parts == 1, reuses_band = is_whole && flips_ && !keeps_sums_;
    for (Index k = begin; k < end; k += plan_.depth) {
      const Index depth = std::min(plan_.depth, end - k);
      const Matrix b = product.b.from(k, block.left);
      if (plan_.method == Method::packed) pack_panels(b, depth, block.columns, memory, panel_size(depth));
      for (Index i = 0; i < block.rows; i += kBand) {
        const Block band{block.top + i, block.left, std::min(kBand, block.rows - i), block.columns};
        float* to = reuses_band ? sums : sums + i * sums_row;
        if (plan_.method == Method::dots)
          multiply_by_dots(product.a.from(band.top, k), b, band.rows, band.columns, depth, to, sums_row);
        else
          multiply_by_tiles(product, band, k, depth, k > begin, to, sums_row, memory);
        if (is_whole && k + depth == end) finish(product, band, to, sums_row);
      }
    }
  }

  TRAINER_INLINE void multiply_by_tiles(const Product& product, const Block& band, Index k, Index depth, bool resumes, float* sums,
                                        Index sums_row, float* memory) const {
    const bool packs_b = plan_.method == Method::packed, is_last = is_fused_ && k + depth == plan_.terms;
    const Matrix a = product.a.from(band.top, k);
    const Matrix addend = resumes ? Matrix{sums, sums_row, 1} : is_fused_ ? product.addend.from(band.top, band.left) : Matrix{};
    const Matrix gate = is_last ? product.gate.from(band.top, band.left) : Matrix{};
    const Matrix b = packs_b ? Matrix{memory, kTileColumns, 1} : product.b.from(k, band.left);
    const Run run{0, 0, depth};
    Tile tile{a.data, a.row, a.column, b.data, b.row, sums, sums_row, &run, 1, addend.data, addend.row, gate.data, gate.row};
    tile.relu = is_last && relu_;
    if (packs_b) tile.b_panel = panel_size(depth);
    if (!plan_.packs_a) return multiply(tile, band.rows, band.columns);
    pack_strips(a, band.rows, depth, memory + a_offset_, strip_size(depth));
    tile.a_step = kTileRows;
    for (Index i = 0; i < band.rows; i += kTileRows) {
      tile.a = memory + a_offset_ + i / kTileRows * strip_size(depth);
      tile.c = sums + i * sums_row;
      tile.addend = addend.from(i, 0).data;
      tile.gate = gate.from(i, 0).data;
      multiply(tile, std::min<Index>(kTileRows, band.rows - i), band.columns);
    }
  }

  // Every piece of the result passes through here once, when its sums are complete and still in the cache.
  // A fused tile has already put them in c, and left nothing to do.
  TRAINER_INLINE void finish(const Product& product, const Block& block, const float* sums, Index sums_row) const {
    const Block piece = flips_ ? Block{block.left, block.top, block.columns, block.rows} : block;
    float* c = product.c + piece.top * c_.row + piece.left;
    const Matrix from{sums, sums_row, 1};
    if (sums != c) copy_matrix(flips_ ? from.transposed() : from, piece.rows, piece.columns, c, c_.row);
    if (!is_fused_) apply_epilogue(product, piece, c);
  }

  void apply_epilogue(const Product& product, const Block& piece, float* c) const {
    auto apply = [&](Matrix other, auto change) { combine(c, c_.row, piece.rows, piece.columns, other, change); };
    static constexpr float kZero = 0;
    if (product.addend.data) apply(product.addend.from(piece.top, piece.left), kAdd);
    if (relu_) apply({&kZero, 0, 0}, [](auto value, auto zero) { return at_least(value, zero); });
    if (product.gate.data)
      apply(product.gate.from(piece.top, piece.left), [](auto value, auto gate) { return gate <= 0 ? decltype(value){} : value; });
  }

  MatmulPlan plan_;
  Operand a_, b_, addend_, gate_, c_;
  Index batches_, inner_;  // all the products, and those along the second batch axis
  bool relu_;
  bool flips_;       // whether the plan makes the transpose of c, which is cheaper than packing a large B
  bool is_fused_;    // whether the tile applies the addend, the ReLU and the gate
  bool keeps_sums_;  // whether a flipped product has several blocks of terms
  Index most_rows_;  // of a block
  Index a_offset_, sums_offset_;  // in a thread's working memory, which begins with the packed B
};

}  // namespace

std::unique_ptr<Operator> make_matmul(const Instruction& instruction) {
  auto plain = std::make_unique<Matmul>(instruction);
  const SumOrder order = plain->sum_order();
  auto product = with_zeros_skipped(instruction, std::move(plain));
  return instruction.reads.size() == 4 ? std::move(product) : with_ignored_rows_skipped(instruction, order, std::move(product));
}

}  // namespace trainer::TRAINER_ISA
