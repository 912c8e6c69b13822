// What the binding files share. Every size is checked there, so the kernels check none.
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

inline void require(bool holds, const char* what) {
  if (!holds) throw nb::value_error(what);
}

template <class A>
auto data_or_null(const std::optional<A>& array) { return array ? array->data() : nullptr; }

const Kernels& chosen_kernels();
void check(const Operation&, Index rows, const std::vector<Tensor>&);
void bind_plan(nb::module_&);
void bind_program(nb::module_&);
void bind_executable(nb::module_&);
void bind_guards(nb::module_&);

}  // namespace trainer
