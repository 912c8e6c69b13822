// Bindings for programs. Buffers are given by address, so Python must keep their memory alive.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "binding.h"
#include "operators/opcodes.h"

namespace trainer {
namespace {

using Seeds = std::tuple<std::uint64_t, Index, Index>;  // the fields of a `Noise`

void check(const View& view, const std::vector<Index>& buffer_bytes) {
  if (!view) return;
  expect(view.buffer < Index(buffer_bytes.size()), "a view's buffer is missing");
  expect(view.offset >= 0 && view.sizes.size() == view.strides.size(), "a view is malformed");
  Index last = view.offset;
  for (Index axis = 0; axis < view.rank(); ++axis) {
    expect(view.sizes[axis] > 0 && view.strides[axis] >= 0, "a view is empty or runs backwards");
    last += (view.sizes[axis] - 1) * view.strides[axis];
  }
  expect((last + 1) * size_of(view.dtype) <= buffer_bytes[view.buffer], "a view leaves its buffer");
}

class Executable {
 public:
  Executable(std::vector<Instruction> instructions, std::vector<Index> buffer_bytes, bool keeps_subnormals)
      : instructions_(std::move(instructions)), buffer_bytes_(std::move(buffer_bytes)), buffers_(buffer_bytes_.size()) {
    for (const Instruction& instruction : instructions_)
      for (const auto* views : {&instruction.reads, &instruction.writes})
        for (const View& view : *views) check(view, buffer_bytes_);
    executor_ = chosen_kernels().executor(instructions_, keeps_subnormals);
  }

  void bind(const std::vector<std::uintptr_t>& addresses) {
    expect(addresses.size() == buffers_.size(), "need one address for each buffer");
    for (std::size_t i = 0; i < addresses.size(); ++i) buffers_[i] = reinterpret_cast<char*>(addresses[i]);
    is_bound_ = true;
  }

  Index run(Index begin, Index end, const Seeds& noise, int threads, nb::handle call, Optional<double, 1> times) {
    expect(is_bound_ && begin >= 0 && end <= Index(instructions_.size()), "the program is not ready for that");
    const Pass pass = pass_of(noise, threads, call, times);
    nb::gil_scoped_release released;
    return executor_->run(pass, begin, end);
  }

  // Each feed is the address of its first row, the bytes of a row, the bytes from one to the next, and a buffer.
  void set_feeds(const std::vector<std::tuple<std::uintptr_t, Index, Index, Index>>& feeds, Index rows, Index batch) {
    feeds_.clear();
    batch_ = 0;
    for (const auto& [address, row_bytes, stride_bytes, buffer] : feeds) {
      expect(buffer >= 0 && buffer < Index(buffers_.size()), "a feed's buffer is missing");
      expect(row_bytes * batch <= buffer_bytes_[buffer], "a batch does not fit its buffer");
      feeds_.push_back({reinterpret_cast<const char*>(address), row_bytes, stride_bytes, buffer});
    }
    rows_ = rows;
    batch_ = batch;
  }

  // `order` has the rows of the steps in turn, `losses` a place for each step's loss, which a pass leaves at `loss`, and
  // `norms` one for the norm of its gradients.
  void set_epoch(Array<const Index, 1> order, Array<float, 1> losses, Array<float, 1> norms, std::uintptr_t loss) {
    expect(norms.size() == losses.size(), "need room for as many norms as losses");
    norms_ = norms;
    order_ = order;
    losses_ = losses;
    loss_ = reinterpret_cast<const float*>(loss);
  }

  // Makes up to `count` steps, from those places on. Returns how many, and whether the one after them has failed.
  std::pair<Index, bool> train(Index first_row, Index first_loss, Index count, Index end, const Seeds& noise, int threads,
                               nb::handle call, const Optimizer& optimizer, const std::vector<double>& rates,
                               const std::vector<double>& factors, double seconds, Optional<double, 1> times) {
    expect(is_bound_ && loss_ && batch_ > 0 && end <= Index(instructions_.size()), "the program is not ready for that");
    expect(first_row >= 0 && first_row + count * batch_ <= Index(order_.size()), "there are too few rows for these steps");
    expect(first_loss >= 0 && first_loss + count <= Index(losses_.size()), "need room for each step's loss");
    expect(rates.size() == optimizer.groups.size(), "need one rate for each group");
    expect(factors.empty() || Index(factors.size()) == count, "need one factor for each step");
    const Steps steps{feeds_, order_.data() + first_row, rows_, batch_, count, end, loss_, rates.data(),
                      factors.empty() ? nullptr : factors.data(), losses_.data() + first_loss, norms_.data() + first_loss, seconds};
    const Pass pass = pass_of(noise, threads, call, times);
    nb::gil_scoped_release released;
    const StepsMade made = executor_->train(pass, optimizer, steps);
    return {made.count, made.has_failed};
  }

 private:
  Pass pass_of(const Seeds& noise, int threads, nb::handle call, const Optional<double, 1>& times) const {
    expect(!times || times->size() == instructions_.size() + 2, "need room for each instruction's time");
    auto with_python = [call](Index at) {
      nb::gil_scoped_acquire acquired;
      return nb::cast<bool>(call(at));
    };
    return {buffers_.data(), {std::get<0>(noise), std::get<1>(noise), std::get<2>(noise)}, threads, with_python, data_or_null(times)};
  }

  std::vector<Instruction> instructions_;
  std::vector<Index> buffer_bytes_;
  std::vector<char*> buffers_;
  std::unique_ptr<Executor> executor_;
  bool is_bound_ = false;
  std::vector<Feed> feeds_;
  Index rows_ = 0, batch_ = 0;
  Array<const Index, 1> order_;
  Array<float, 1> losses_, norms_;
  const float* loss_ = nullptr;
};

}  // namespace

void bind_executable(nb::module_& m) {
  nb::enum_<DType>(m, "DType")
      .value("float32", DType::float32).value("bfloat16", DType::bfloat16).value("int64", DType::int64)
      .value("float64", DType::float64)
      .value("int32", DType::int32).value("uint8", DType::uint8).value("boolean", DType::boolean);
#define TRAINER_NAME(name) #name,
  m.attr("OPCODES") = std::vector<std::string>{TRAINER_OPCODES(TRAINER_NAME)};
#undef TRAINER_NAME
  nb::class_<View>(m, "View")
      .def(nb::init<>())
      .def(nb::init<Index, DType, Index, std::vector<Index>, std::vector<Index>>());
  nb::class_<Instruction>(m, "Instruction")
      .def(nb::init<std::string, std::vector<View>, std::vector<View>, std::vector<Index>, std::vector<double>>());
  nb::class_<Executable>(m, "Executable")
      .def(nb::init<std::vector<Instruction>, std::vector<Index>, bool>())
      .def("bind", &Executable::bind)
      .def("set_feeds", &Executable::set_feeds)
      .def("set_epoch", &Executable::set_epoch, exact("order"), exact("losses"), exact("norms"), nb::arg("loss"))
      .def("train", &Executable::train, nb::arg("first_row"), nb::arg("first_loss"), nb::arg("count"), nb::arg("end"),
           nb::arg("noise"), nb::arg("threads"), nb::arg("call"), nb::arg("optimizer"), nb::arg("rates"), nb::arg("factors"),
           nb::arg("seconds"), exact("times").none())
      .def("run", &Executable::run, nb::arg("begin"), nb::arg("end"), nb::arg("noise"), nb::arg("threads"),
           nb::arg("call").none(), exact("times").none() = nb::none());
}

}  // namespace trainer
