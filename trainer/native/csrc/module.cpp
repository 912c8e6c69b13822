// The extension module, and the choice of instruction set.
#include "binding.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace trainer {
namespace {

struct InstructionSet {
  std::string name;
  const Kernels& (*kernels)();
};

std::vector<InstructionSet> supported() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef TRAINER_EMULATE_AVX512
  if (has_avx2) sets.push_back({"avx512", avx512::kernels});
#else
  if (has_avx2 && __builtin_cpu_supports("avx512f")) sets.push_back({"avx512", avx512::kernels});
#endif
  if (has_avx2) sets.push_back({"avx2", avx2::kernels});
#endif
  sets.push_back({"portable", portable::kernels});
  return sets;
}

InstructionSet& chosen() {
  static InstructionSet set = supported().front();
  return set;
}

// Remembers which objects some dicts hold. Comparing by identity here takes nanoseconds an item,
// which lets the native engine look for changes after every hook. The key `ignored` may change.
class Watch {
 public:
  Watch(std::vector<nb::dict> dicts, nb::str ignored) : dicts_(std::move(dicts)) {
    for (const nb::dict& dict : dicts_) {
      sizes_.push_back(dict.size());
      for (auto [key, value] : dict)
        items_.emplace_back(nb::borrow(key), key.equal(ignored) ? nb::object() : nb::borrow(value));
    }
  }

  bool changed() const {
    auto item = items_.begin();
    for (std::size_t i = 0; i < dicts_.size(); ++i) {
      if (dicts_[i].size() != sizes_[i]) return true;
      PyObject *key, *value;
      for (Py_ssize_t at = 0; PyDict_Next(dicts_[i].ptr(), &at, &key, &value); ++item)
        if (key != item->first.ptr() || (item->second && value != item->second.ptr())) return true;
    }
    return false;
  }

 private:
  std::vector<nb::dict> dicts_;
  std::vector<std::size_t> sizes_;
  std::vector<std::pair<nb::object, nb::object>> items_;
};

// Returns the sum of squares of the tensors that it can read, and the others. It asks each tensor for its
// address, since making arrays of a small network's gradients would take longer than reading them.
nb::tuple squared_norm(nb::sequence tensors, nb::handle kind, nb::handle float32, nb::handle strided, int threads) {
  static const auto name = [](const char* text) { return nb::handle(PyUnicode_InternFromString(text)); };
  static const nb::handle dtype = name("dtype"), is_cpu = name("is_cpu"), layout = name("layout"),
                          is_contiguous = name("is_contiguous"), data_ptr = name("data_ptr"), nbytes = name("nbytes");
  std::vector<Span> spans;
  nb::list others;
  for (nb::handle t : tensors) {
    if (t.type().is(kind) && t.attr(dtype).is(float32) && t.attr(layout).is(strided) &&
        nb::cast<bool>(t.attr(is_cpu)) && nb::cast<bool>(t.attr(is_contiguous)()))
      spans.push_back({reinterpret_cast<const float*>(nb::cast<std::uintptr_t>(t.attr(data_ptr)())),
                       nb::cast<Index>(t.attr(nbytes)) / Index(sizeof(float))});
    else others.append(t);
  }
  return nb::make_tuple(chosen_kernels().squared_norm(spans, threads), others);
}

}  // namespace

const Kernels& chosen_kernels() { return chosen().kernels(); }

}  // namespace trainer

NB_MODULE(_core, m) {
  using namespace trainer;
  nb::set_leak_warnings(false);  // a host program may hold a Trainer until the interpreter ends
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& set : supported()) names.push_back(set.name);
    return names;
  });
  m.def("instruction_set", [] { return chosen().name; });
  m.def("use_instruction_set", [](const std::string& name) {
    for (const auto& set : supported())
      if (set.name == name) return void(chosen() = set);
    expect(false, "this processor does not have that instruction set");
  });
  m.def("peak_flops", [](int threads) {
    expect(threads > 0, "threads must be positive");
    return chosen_kernels().peak_flops(threads);
  });
  m.def("trim_heap", [] {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
  });
  m.def("squared_norm", squared_norm);
  nb::class_<Watch>(m, "Watch").def(nb::init<std::vector<nb::dict>, nb::str>()).def("changed", &Watch::changed);
  bind_optimizer(m);
  bind_executable(m);
  bind_guards(m);
}
