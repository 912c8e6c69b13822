// Bindings for trainer.ops, in float32 and float64.
#include "binding.h"

namespace trainer {
namespace {

template <class T>
const Ops<T>& ops() {
  if constexpr (sizeof(T) == 4) return chosen_kernels().f32;
  else return chosen_kernels().f64;
}

template <class T>
DenseCall<T> dense_call(Array<const T, 2> x, Array<const T, 2> weight, Function activation) {
  require(x.shape(1) == weight.shape(1), "x and weight differ in their number of inputs");
  return {Index(x.shape(0)), Index(x.shape(1)), Index(weight.shape(0)), activation, x.data(), weight.data()};
}

template <class T>
void dense_forward(Array<const T, 2> x, Array<const T, 2> weight, Optional<const T, 1> bias,
                   Function activation, Array<T, 2> y, int threads) {
  const DenseCall<T> call = dense_call(x, weight, activation);
  require(!bias || Index(bias->size()) == call.outputs, "bias has the wrong size");
  require(has_shape(y, call.rows, call.outputs), "y has the wrong shape");
  nb::gil_scoped_release released;
  ops<T>().dense_forward(call, data_or_null(bias), y.data(), threads);
}

template <class T>
void dense_backward(Array<const T, 2> x, Array<const T, 2> weight, Function activation,
                    Array<const T, 2> y, Array<const T, 2> dy, Optional<T, 2> dx,
                    Optional<T, 2> dweight, Optional<T, 1> dbias, int threads) {
  const DenseCall<T> call = dense_call(x, weight, activation);
  require(has_shape(y, call.rows, call.outputs) && has_shape(dy, call.rows, call.outputs) &&
              (!dx || has_shape(*dx, call.rows, call.inputs)) &&
              (!dweight || has_shape(*dweight, call.outputs, call.inputs)) &&
              (!dbias || Index(dbias->size()) == call.outputs),
          "a gradient has the wrong shape");
  nb::gil_scoped_release released;
  ops<T>().dense_backward(call, y.data(), dy.data(), data_or_null(dx), data_or_null(dweight),
                          data_or_null(dbias), threads);
}

template <class T>
double cross_entropy(Array<const T, 2> logits, Array<const Index, 1> labels, Optional<T, 2> dlogits, int threads) {
  const Index rows = logits.shape(0), classes = logits.shape(1);
  require(classes > 0 && Index(labels.size()) == rows, "need one label for each row of logits");
  require(!dlogits || has_shape(*dlogits, rows, classes), "dlogits has the wrong shape");
  nb::gil_scoped_release released;
  return ops<T>().cross_entropy(logits.data(), labels.data(), rows, classes, data_or_null(dlogits), threads);
}

// None if a value is not finite, and otherwise the tensors that it could not read. It asks each tensor for its
// address, since making arrays of a small network's gradients would take longer than reading them.
nb::object all_finite(nb::sequence tensors, nb::handle kind, nb::handle float32, nb::handle strided, int threads) {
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
  return chosen_kernels().all_finite(spans, threads) ? nb::object(others) : nb::none();
}

template <class T>
void bind(nb::module_& m) {
  m.def("dense_forward", dense_forward<T>, exact("x"), exact("weight"), exact("bias").none(),
        nb::arg("activation"), exact("y"), nb::arg("threads"));
  m.def("dense_backward", dense_backward<T>, exact("x"), exact("weight"), nb::arg("activation"),
        exact("y"), exact("dy"), exact("dx").none(), exact("dweight").none(), exact("dbias").none(),
        nb::arg("threads"));
  m.def("cross_entropy", cross_entropy<T>, exact("logits"), exact("labels"), exact("dlogits").none(), nb::arg("threads"));
}

}  // namespace

void bind_ops(nb::module_& m) {
  bind<float>(m);
  bind<double>(m);
  m.def("all_finite", all_finite);
}

}  // namespace trainer
