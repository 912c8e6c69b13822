// Reads a fused loop's instruction: checks its steps, cuts its elements into blocks, and gives each step a register.
//
// The integers are the number of elements, the length of a row, and then five for each step: its opcode, its level and its
// three operands. A view lists its elements in the loop's order, so its own shape is of no account.
#pragma once

#include <numeric>

#include "loop_steps.h"
#include "strided.h"

namespace trainer::TRAINER_ISA {

// What a step has a value for. A uniform one is the same throughout the loop.
enum class Level { element, row, uniform };

struct LoopStep {
  Opcode op;
  Level level;
  Index operands[3];
  StepFunction function = nullptr;
  const View* view = nullptr;  // what it reads or writes
  bool is_integer = false;
  bool repeats = false;                // whether every block gives the same values, which are then computed once
  const View* in_place = nullptr;      // flat floats in memory that can serve as its register
  Index slot = 0;                      // where its register is in the working memory, in floats
  // A column sum adds each segment of its elements into `width` partial sums, which start at `sums` in the shared memory.
  Index width = 0, segment = 0, segments = 0, sums = 0;

  // How many of the operands are registers.
  int arity() const {
    if (op < Opcode::store) return 0;
    if (op == Opcode::where || op == Opcode::multiply_then_add || op == Opcode::int_where) return 3;
    return op < Opcode::add || op == Opcode::to_float ? 1 : 2;
  }
  bool has_result() const { return op != Opcode::store && op != Opcode::column_sum && op != Opcode::require; }
  bool reduces_rows() const { return op == Opcode::row_sum || op == Opcode::row_max || op == Opcode::int_row_sum; }
};

// The order of a sum follows from its own sizes alone, so its bits depend neither on the machine nor on what it is fused with.
class LoopPlan {
 public:
  explicit LoopPlan(const Instruction& instruction) : instruction_(instruction) {
    const auto& integers = instruction.integers;
    expect(integers.size() > 2 && (integers.size() - 2) % 5 == 0, "a loop is malformed");
    count = integers[0];
    length = integers[1];
    expect(count > 0 && length > 0 && count % length == 0, "a loop's rows do not divide its elements");
    for (std::size_t at = 2; at < integers.size(); at += 5) add_step(&integers[at]);
    choose_blocks();
    find_shortcuts();
    assign_registers();
  }

  std::vector<LoopStep> steps;
  Index count, length;       // of the elements, and of a row
  Index block = 0;           // elements that go through all the steps together
  Index grain = 0, tasks = 0;  // A task takes a whole number of grains, each of so many elements.
  Index work = 0;
  Index register_floats = 0;  // the working memory of a task
  Index sum_floats = 0;       // the memory that the tasks share

 private:
  static constexpr Index kBlock = 1024, kLargestBlock = 1536, kMostTasks = 128, kMostSums = 1 << 20, kShortestSegment = 2048;

  Index count_at(Level level) const { return level == Level::element ? count : level == Level::row ? count / length : 1; }

  const View* view_at(const std::vector<View>& views, Index place, bool has_buffer) const {
    expect(place >= 0 && place < Index(views.size()) && bool(views[place]) == has_buffer, "a loop's view is missing");
    expect(views[place].rank() > 0 && views[place].rank() <= kMostAxes, "a loop's view has no axis, or too many");
    return &views[place];
  }

  static bool holds_integers(const View& view) {
    return view.dtype == DType::int64 || view.dtype == DType::int32 || view.dtype == DType::uint8;
  }

  void add_step(const Index* fields) {
    expect(fields[0] >= 0 && fields[0] < Index(Opcode::count) && fields[1] >= 0 && fields[1] <= 2, "a loop's step is unknown");
    LoopStep step{Opcode(fields[0]), Level(fields[1]), {fields[2], fields[3], fields[4]}};
    const Opcode op = step.op;
    step.function = step_function(op);
    if (op == Opcode::load || op == Opcode::position || op == Opcode::random)
      step.view = view_at(instruction_.reads, fields[2], op == Opcode::load);
    if (op == Opcode::store || op == Opcode::column_sum) step.view = view_at(instruction_.writes, fields[3], true);
    if (op == Opcode::random) expect(fields[4] > 0 && fields[4] <= INT32_MAX, "a mask's samples are empty or huge");
    if (op == Opcode::number) expect(fields[2] >= 0 && fields[2] < Index(instruction_.numbers.size()), "a number is missing");
    if (op == Opcode::number || op == Opcode::integer) expect(step.level == Level::uniform, "a number is uniform");
    expect(step.has_result() || step.level != Level::uniform, "a loop's results are not uniform");
    if (op == Opcode::column_sum)
      expect(count_at(step.level) % step.view->numel() == 0 && step.view->dtype == DType::float32, "columns do not fit their loop");
    else if (step.view) expect(step.view->numel() == count_at(step.level), "a view does not fit its loop");
    step.is_integer = (op == Opcode::load && holds_integers(*step.view)) || op == Opcode::integer || op == Opcode::to_int ||
                      op == Opcode::int_row_sum || op == Opcode::int_where || (op >= Opcode::int_add && op <= Opcode::int_minimum);
    for (int i = 0; i < step.arity(); ++i) check_operand(step, i);
    if (op == Opcode::expand) step.is_integer = steps[fields[2]].is_integer;
    work += count_at(step.reduces_rows() ? Level::element : step.level) * cost_of(step);
    steps.push_back(step);
  }

  void check_operand(const LoopStep& step, int i) const {
    expect(step.operands[i] >= 0 && step.operands[i] < Index(steps.size()), "a step reads a later one");
    const LoopStep& operand = steps[step.operands[i]];
    expect(operand.has_result(), "a step reads one that has no result");
    if (step.op == Opcode::expand) return expect(step.level == Level::element || operand.level == Level::uniform, "nothing to expand");
    const Level level = step.reduces_rows() ? Level::element : step.level;
    expect(operand.level == level || (operand.level == Level::uniform && step.function), "a step mixes its levels");
    expect(!step.reduces_rows() || step.level == Level::row, "a row's reduction has a value for each row");
    const bool takes_integers = step.op == Opcode::store ? holds_integers(*step.view)
                                : step.op == Opcode::int_where ? i > 0
                                                               : step.op >= Opcode::to_float || step.op == Opcode::int_row_sum;
    expect(operand.is_integer == takes_integers, "a step reads the wrong type");
  }

  static Index cost_of(const LoopStep& step) {
    const bool is_slow = (step.op >= Opcode::sqrt && step.op <= Opcode::cos) || step.op == Opcode::random;
    return step.is_integer || step.op == Opcode::remainder || is_slow ? 16 : step.view ? 6 : 3;
  }

  // After how many of the loop's elements a view repeats itself.
  static Index period_of(const LoopStep& step) {
    const bool may_repeat = (step.op == Opcode::load || step.op == Opcode::position) && step.level == Level::element;
    return may_repeat && step.view->strides[0] == 0 ? step.view->numel() / step.view->sizes[0] : 0;
  }

  void choose_segments(LoopStep& step) {
    const Index columns = step.view->numel(), elements = count_at(step.level);
    step.width = std::min(elements, columns >= 32 ? columns : std::lcm(columns, 16));
    const Index floats = round_up(step.width, 16);
    const Index most = std::min({kMostTasks, elements / std::max(kShortestSegment, 8 * floats), kMostSums / floats});
    step.segment = step.width * ceil_div(ceil_div(elements, step.width), most > 1 ? most / 2 * 2 : 1);
    step.segments = ceil_div(elements, step.segment);
    step.sums = sum_floats;
    sum_floats += step.segments * floats;
  }

  void choose_blocks() {
    Index unit = length;
    auto include = [&unit](Index period) {
      if (period && std::lcm(unit, period) <= kLargestBlock) unit = std::lcm(unit, period);
    };
    for (LoopStep& step : steps) {
      include(period_of(step));
      if (step.op != Opcode::column_sum) continue;
      choose_segments(step);
      if (step.level == Level::element) include(step.width);
    }
    include(16);
    block = std::min(count, unit * std::max<Index>(1, kBlock / unit));
    grain = sum_floats && block < count ? unit : block;
    for (const LoopStep& step : steps) {
      if (step.op != Opcode::column_sum || grain == count) continue;
      const Index segment = step.segment * (count / count_at(step.level)), factor = segment / std::gcd(grain, segment);
      grain = factor > count / grain ? count : grain * factor;
    }
    tasks = std::min({ceil_div(count, grain), kMostTasks, 2 * work / Team::kWorthSharing});
    tasks = tasks > 1 ? tasks / 2 * 2 : 1;
  }

  Index uses_of(const std::vector<View>& views, Index buffer) const {
    return std::count_if(views.begin(), views.end(), [buffer](const View& view) { return view.buffer == buffer; });
  }

  void find_shortcuts() {
    for (LoopStep& step : steps) {
      const bool is_flat = step.view && *step.view && step.view->dtype == DType::float32 && step.view->is_contiguous() &&
                           step.level != Level::uniform;
      const bool is_unchanged = step.op != Opcode::load || !uses_of(instruction_.writes, step.view->buffer);
      step.repeats = step.level == Level::uniform || (period_of(step) && block % period_of(step) == 0 && is_unchanged);
      if (step.function || (step.op == Opcode::expand && steps[step.operands[0]].level == Level::uniform))
        step.repeats = std::all_of(step.operands, step.operands + step.arity(), [&](Index i) { return steps[i].repeats; });
      if (step.op == Opcode::load && is_flat && is_unchanged) step.in_place = step.view;
      if (step.op != Opcode::store || !is_flat) continue;
      LoopStep& source = steps[step.operands[0]];
      const bool is_only_use = uses_of(instruction_.writes, step.view->buffer) == 1 && !uses_of(instruction_.reads, step.view->buffer);
      if (source.function && !source.repeats && !source.in_place && is_only_use) source.in_place = step.view;
    }
  }

  void assign_registers() {
    std::vector<Index> last_use(steps.size());
    for (std::size_t i = 0; i < steps.size(); ++i) {
      last_use[i] = i;
      for (int k = 0; k < steps[i].arity(); ++k) last_use[steps[i].operands[k]] = i;
    }
    auto floats_of = [this](const LoopStep& step) {
      const Index elements = step.level == Level::element ? block : step.level == Level::row ? block / length : 0;
      return (round_up(elements, 16) + 16) * (step.is_integer ? 2 : 1);
    };
    std::vector<Index> holders;  // for each register that can be used again, the step that has it now
    for (std::size_t i = 0; i < steps.size(); ++i) {
      LoopStep& step = steps[i];
      if (!step.has_result()) continue;
      auto is_free = [&](Index holder) { return last_use[holder] < Index(i) && floats_of(steps[holder]) == floats_of(step); };
      const auto found = step.repeats ? holders.end() : std::find_if(holders.begin(), holders.end(), is_free);
      if (found != holders.end()) {
        step.slot = steps[*found].slot;
        *found = i;
        continue;
      }
      step.slot = register_floats;
      register_floats += floats_of(step);
      if (!step.repeats) holders.push_back(i);
    }
  }

  const Instruction& instruction_;
};

}  // namespace trainer::TRAINER_ISA
