// Bindings for optimizers. Tensors are given by address, so Python must keep their memory alive.
#include <nanobind/stl/pair.h>

#include "binding.h"

namespace trainer {
namespace {

float* floats_at(std::uintptr_t address) { return reinterpret_cast<float*>(address); }

void add_parameter(Optimizer& optimizer, std::uintptr_t value, Index size, int group, std::uintptr_t step,
                   const std::vector<std::pair<State, std::uintptr_t>>& state) {
  expect(group >= 0 && group < int(optimizer.groups.size()), "a parameter's group is missing");
  Parameter parameter{floats_at(value), nullptr, size, {}, floats_at(step), group};
  for (const auto& [name, address] : state) parameter.state[name] = floats_at(address);
  for (State name : state_of(optimizer.groups[group])) expect(parameter.state[name] || !size, "optimizer state is missing");
  optimizer.parameters.push_back(parameter);
}

// An address of 0 stands for no gradient.
void set_gradients(Optimizer& optimizer, const std::vector<std::uintptr_t>& addresses) {
  expect(addresses.size() == optimizer.parameters.size(), "need one gradient for each parameter");
  for (std::size_t i = 0; i < addresses.size(); ++i) optimizer.parameters[i].gradient = floats_at(addresses[i]);
}

void update(const Optimizer& optimizer, const std::vector<double>& rates, int threads) {
  expect(rates.size() == optimizer.groups.size(), "need one rate for each group");
  nb::gil_scoped_release released;
  chosen_kernels().update(optimizer, rates.data(), threads);
}

}  // namespace

void bind_optimizer(nb::module_& m) {
  nb::enum_<OptimizerKind>(m, "OptimizerKind")
      .value("sgd", OptimizerKind::sgd).value("adam", OptimizerKind::adam).value("adagrad", OptimizerKind::adagrad)
      .value("adadelta", OptimizerKind::adadelta).value("rmsprop", OptimizerKind::rmsprop);
  nb::enum_<State>(m, "State")
      .value("exp_avg", exp_avg).value("exp_avg_sq", exp_avg_sq).value("max_exp_avg_sq", max_exp_avg_sq)
      .value("sum", sum).value("square_avg", square_avg).value("acc_delta", acc_delta)
      .value("momentum_buffer", momentum_buffer).value("grad_avg", grad_avg);
  nb::class_<Group>(m, "Group")
      .def(nb::init<OptimizerKind>())
      .def_rw("weight_decay", &Group::weight_decay).def_rw("eps", &Group::eps)
      .def_rw("lr_decay", &Group::lr_decay).def_rw("momentum", &Group::momentum)
      .def_rw("beta1", &Group::beta1).def_rw("beta2", &Group::beta2)
      .def_rw("rho", &Group::rho).def_rw("alpha", &Group::alpha)
      .def_rw("nesterov", &Group::nesterov).def_rw("amsgrad", &Group::amsgrad)
      .def_rw("centered", &Group::centered).def_rw("decoupled_weight_decay", &Group::decoupled_weight_decay)
      .def("state", &state_of);
  nb::class_<Optimizer>(m, "Optimizer")
      .def("__init__", [](Optimizer* self, std::vector<Group> groups, double clip_norm, double clip_value) {
        new (self) Optimizer{std::move(groups), {}, clip_norm, clip_value};
      })
      .def("add_parameter", add_parameter)
      .def("set_gradients", set_gradients)
      .def("update", update);
}

}  // namespace trainer
