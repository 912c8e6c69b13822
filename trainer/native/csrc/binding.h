// What the binding files share. They check that each view lies in its buffer, so the operators do not.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "api.h"

namespace trainer {

namespace nb = nanobind;

template <class T, std::size_t Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
template <class T, std::size_t Dimensions>
using Optional = std::optional<Array<T, Dimensions>>;

// Converting an array would send writes to a silent copy.
inline auto exact(const char* name) { return nb::arg(name).noconvert(); }

template <class A>
auto data_or_null(const std::optional<A>& array) { return array ? array->data() : nullptr; }

const Kernels& chosen_kernels();
void bind_optimizer(nb::module_&);
void bind_executable(nb::module_&);
void bind_guards(nb::module_&);

}  // namespace trainer
