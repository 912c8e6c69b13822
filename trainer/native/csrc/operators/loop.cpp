// A fused loop: any chain of element-wise operations and reductions, in one pass over memory.
//
// It takes a block of elements through one step after another, in registers that stay in the nearest cache. So nothing is
// compiled at run time, and choosing the next step costs little beside a block's arithmetic.
#include "loop_plan.h"

namespace trainer::TRAINER_ISA {
namespace {

float from_bfloat16(std::uint16_t half) {
  const std::uint32_t bits = std::uint32_t(half) << 16;
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

// The value has been rounded already.
std::uint16_t to_bfloat16(float value) {
  std::uint32_t bits;
  std::memcpy(&bits, &value, 4);
  return bits >> 16;
}

void load_block(const Context& context, const View& view, Index first, Index count, char* out) {
  float* floats = reinterpret_cast<float*>(out);
  Index* integers = reinterpret_cast<Index*>(out);
  auto same = [](auto value) { return value; };
  switch (view.dtype) {
    case DType::float32: return read_strided(view, context.data(view), first, count, floats, same);
    case DType::bfloat16:
      return read_strided(view, context.data<std::uint16_t>(view), first, count, floats, [](auto x) { return from_bfloat16(x); });
    case DType::float64: return read_strided(view, context.data<double>(view), first, count, floats, [](double x) { return float(x); });
    case DType::boolean: return read_strided(view, context.data<std::uint8_t>(view), first, count, floats, same);
    case DType::int64: return read_strided(view, context.data<Index>(view), first, count, integers, same);
    case DType::int32: return read_strided(view, context.data<std::int32_t>(view), first, count, integers, same);
    case DType::uint8: return read_strided(view, context.data<std::uint8_t>(view), first, count, integers, same);
  }
}

void store_block(const Context& context, const View& view, Index first, Index count, const char* values) {
  const float* floats = reinterpret_cast<const float*>(values);
  const Index* integers = reinterpret_cast<const Index*>(values);
  auto same = [](auto value) { return value; };
  switch (view.dtype) {
    case DType::float32: return write_strided(view, floats, first, count, context.data(view), same);
    case DType::bfloat16:
      return write_strided(view, floats, first, count, context.data<std::uint16_t>(view), [](float x) { return to_bfloat16(x); });
    case DType::boolean:
      return write_strided(view, floats, first, count, context.data<std::uint8_t>(view), [](float x) { return x != 0; });
    case DType::int64: return write_strided(view, integers, first, count, context.data<Index>(view), same);
    case DType::int32: return write_strided(view, integers, first, count, context.data<std::int32_t>(view), same);
    case DType::uint8: return write_strided(view, integers, first, count, context.data<std::uint8_t>(view), same);
    case DType::float64: return write_strided(view, floats, first, count, context.data<double>(view), same);
  }
}

void write_positions(const View& view, Index first, Index total, float* out) {
  const Index stride = view.strides.back();
  const Floats steps = __builtin_convertvector(lane_numbers<float>(), Floats) * float(stride);
  each_run(view, first, total, [&](Index offset, Index done, Index count) {
    for (Index i = 0; i < count; i += kLanes<float>) store(out + done + i, steps + float(view.offset + offset + i * stride));
  });
}

// The view's positions lie in samples of `width` elements.
void write_random(const RandomStream& stream, const View& view, std::uint32_t width, Index first, Index total, float* out) {
  const std::uint32_t stride = view.strides.back();
  each_run(view, first, total, [&](Index offset, Index done, Index count) {
    for (Index i = 0, length; i < count; i += length) {
      const std::uint32_t position = view.offset + offset + i * stride, element = position % width;
      length = std::min<Index>(count - i, stride > 1 ? ceil_div(width - element, stride) : stride ? width - element : count);
      stream.fill(position / width, element, stride, length, out + done + i);
    }
  });
}

template <class T>
void expand_rows(const char* values, Index rows, Index length, char* out) {
  for (Index row = 0; row < rows; ++row) {
    const Vec<T> value = splat(reinterpret_cast<const T*>(values)[row]);
    for (Index i = 0; i < length; i += kLanes<T>) store(reinterpret_cast<T*>(out) + row * length + i, value);
  }
}

class Loop final : public Operator {
 public:
  explicit Loop(const Instruction& instruction) : numbers_(instruction.numbers), plan_(instruction) {
    work = plan_.work;
    scratch = plan_.register_floats + 4 * plan_.steps.size();
    shared = plan_.sum_floats;
  }

  void run(const Context& context) const override {
    context.team.share(plan_.tasks, work, [&](Index task, int thread) { run_task(context, task, context.scratch(thread)); });
    if (!plan_.sum_floats) return;
    for (const LoopStep& step : plan_.steps)
      if (step.op == Opcode::column_sum) finish_sums(context, step);
  }

 private:
  struct Range {
    Index first, count;
  };

  void run_task(const Context& context, Index task, float* memory) const {
    Operand* results = reinterpret_cast<Operand*>(memory + plan_.register_floats);  // [step]
    const Index grains = ceil_div(plan_.count, plan_.grain);
    const Index begin = grains * task / plan_.tasks * plan_.grain;
    const Index end = std::min(plan_.count, grains * (task + 1) / plan_.tasks * plan_.grain);
    for (Index first = begin; first < end; first += plan_.block) {
      const Index count = std::min(plan_.block, end - first);
      const Range ranges[] = {{first, count}, {first / plan_.length, count / plan_.length}, {0, 1}};  // by level
      for (std::size_t i = 0; i < plan_.steps.size(); ++i) {
        const LoopStep& step = plan_.steps[i];
        if (step.repeats && first != begin) continue;
        const Range range = ranges[int(step.level)];
        char* out = reinterpret_cast<char*>(memory + step.slot);
        const bool is_in_place = step.in_place && range.count % kLanes<float> == 0;
        if (is_in_place) out = reinterpret_cast<char*>(context.data(*step.in_place) + range.first);
        results[i] = {out, step.level == Level::uniform ? 0 : TRAINER_BYTES};
        if (step.function) {
          const Operand a = results[step.operands[0]];
          const int arity = step.arity();
          step.function(out, a, arity > 1 ? results[step.operands[1]] : a, arity > 2 ? results[step.operands[2]] : a, range.count);
        } else if (!is_in_place) {
          run_step(context, step, range, step.arity() ? results[step.operands[0]].data : nullptr, out);
        }
        if (step.level == Level::uniform && !step.is_integer) expand_rows<float>(out, 1, 1, out);
      }
    }
  }

  void run_step(const Context& context, const LoopStep& step, Range range, const char* operand, char* out) const {
    const auto [first, count] = range;
    const float* values = reinterpret_cast<const float*>(operand);
    float* floats = reinterpret_cast<float*>(out);
    switch (step.op) {
      case Opcode::load: return load_block(context, *step.view, first, count, out);
      case Opcode::number: return void(*floats = float(numbers_[step.operands[0]]));
      case Opcode::integer: return void(*reinterpret_cast<Index*>(out) = step.operands[0]);
      case Opcode::position: return write_positions(*step.view, first, count, floats);
      case Opcode::random: return write_random({context.noise, step.operands[1]}, *step.view, step.operands[2], first, count, floats);
      case Opcode::store:
        if (plan_.steps[step.operands[0]].in_place == step.view && count % kLanes<float> == 0) return;
        return store_block(context, *step.view, first, count, operand);
      case Opcode::column_sum: return add_to_segments(context, step, range, values);
      case Opcode::require:
        if (std::count(values, values + count, 0.f)) context.fail();
        return;
      case Opcode::expand: {
        const Index length = plan_.steps[step.operands[0]].level == Level::row ? plan_.length : count;
        return (step.is_integer ? expand_rows<Index> : expand_rows<float>)(operand, count / length, length, out);
      }
      case Opcode::row_sum: return reduce_rows(values, count, plan_.length, floats, 0, [](auto a, auto b) { return a + b; });
      case Opcode::row_max:
        return reduce_rows(values, count, plan_.length, floats, -kInfinity, [](auto a, auto b) { return b != b ? b : at_least(a, b); });
      case Opcode::int_row_sum:
        for (Index row = 0; row < count; ++row) {
          const std::uint64_t* terms = reinterpret_cast<const std::uint64_t*>(operand) + row * plan_.length;
          reinterpret_cast<Index*>(out)[row] = std::accumulate(terms, terms + plan_.length, std::uint64_t(0));
        }
        return;
      default: return;
    }
  }

  static void add_to_segments(const Context& context, const LoopStep& step, Range range, const float* values) {
    for (Index done = 0, count; done < range.count; done += count) {
      const Index first = range.first + done, segment = first / step.segment, within = first - segment * step.segment;
      float* sums = context.shared + step.sums + segment * round_up(step.width, 16);
      if (!within) std::fill_n(sums, step.width, 0.f);
      count = std::min(range.count - done, step.segment - within);
      add_to_columns(values + done, within, count, sums, step.width);
    }
  }

  // Adds the segments' partial sums in pairs, and then those of each column.
  void finish_sums(const Context& context, const LoopStep& step) const {
    float* sums = context.shared + step.sums;
    const Index stride = round_up(step.width, 16);
    for (Index gap = 1; gap < step.segments; gap *= 2)
      for (Index i = 0; i + gap < step.segments; i += 2 * gap)
        add_to_columns(sums + (i + gap) * stride, 0, step.width, sums + i * stride, step.width);
    const Index columns = step.view->numel();
    for (Index column = 0; step.width > columns && column < columns; ++column) {
      double sum = 0;
      for (Index i = column; i < step.width; i += columns) sum += sums[i];
      sums[column] = float(sum);
    }
    store_block(context, *step.view, 0, columns, reinterpret_cast<const char*>(sums));
  }

  const std::vector<double>& numbers_;
  LoopPlan plan_;
};

}  // namespace

std::unique_ptr<Operator> make_loop(const Instruction& instruction) { return std::make_unique<Loop>(instruction); }

}  // namespace trainer::TRAINER_ISA
