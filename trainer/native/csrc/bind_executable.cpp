// Bindings for programs. Buffers are given by address, so Python must keep their memory alive.
#include <nanobind/stl/pair.h>

#include "binding.h"
#include "executor.h"

namespace trainer {
namespace {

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
  Executable(std::vector<Instruction> instructions, std::vector<Index> buffer_bytes)
      : instructions_(std::move(instructions)), buffers_(buffer_bytes.size()) {
    for (const Instruction& instruction : instructions_)
      for (const auto* views : {&instruction.reads, &instruction.writes})
        for (const View& view : *views) check(view, buffer_bytes);
    executor_ = chosen_kernels().executor(instructions_);
  }

  void bind(const std::vector<std::uintptr_t>& addresses) {
    expect(addresses.size() == buffers_.size(), "need one address for each buffer");
    for (std::size_t i = 0; i < addresses.size(); ++i) buffers_[i] = reinterpret_cast<char*>(addresses[i]);
    is_bound_ = true;
  }

  Index run(Index begin, Index end, std::uint64_t seed, int threads, nb::handle call, Optional<double, 1> seconds) {
    expect(is_bound_ && begin >= 0 && end <= Index(instructions_.size()), "the program is not ready for that");
    expect(!seconds || seconds->size() == instructions_.size(), "need room for each instruction's time");
    const Pass pass{buffers_.data(), seed, threads, with_python(call), data_or_null(seconds)};
    nb::gil_scoped_release released;
    return executor_->run(pass, begin, end);
  }

 private:
  static std::function<bool(Index)> with_python(nb::handle call) {
    return [call](Index at) {
      nb::gil_scoped_acquire acquired;
      return nb::cast<bool>(call(at));
    };
  }

  std::vector<Instruction> instructions_;
  std::vector<char*> buffers_;
  std::unique_ptr<Executor> executor_;
  bool is_bound_ = false;
};

}  // namespace

void bind_executable(nb::module_& m) {
  nb::enum_<DType>(m, "DType")
      .value("float32", DType::float32).value("bfloat16", DType::bfloat16).value("int64", DType::int64)
      .value("int32", DType::int32).value("uint8", DType::uint8).value("boolean", DType::boolean);
  nb::class_<View>(m, "View")
      .def(nb::init<>())
      .def(nb::init<Index, DType, Index, std::vector<Index>, std::vector<Index>>());
  nb::class_<Instruction>(m, "Instruction")
      .def(nb::init<std::string, std::vector<View>, std::vector<View>, std::vector<Index>, std::vector<double>>());
  nb::class_<Executable>(m, "Executable")
      .def(nb::init<std::vector<Instruction>, std::vector<Index>>())
      .def("bind", &Executable::bind)
      .def("run", &Executable::run, nb::arg("begin"), nb::arg("end"), nb::arg("seed"), nb::arg("threads"),
           nb::arg("call").none(), exact("seconds").none() = nb::none());
}

}  // namespace trainer
