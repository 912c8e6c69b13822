// Bindings for programs. Arrays are bound once and held, not passed on every step.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "binding.h"

namespace trainer {
namespace {

using Flat = Array<float, 1>;
using Samples = nb::ndarray<nb::ro, nb::device::cpu>;  // with a contiguous row for each
using Results = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
using Seeds = std::tuple<std::uint64_t, Index, Index>;

Noise noise_of(Seeds seeds) { return {std::get<0>(seeds), std::get<1>(seeds), std::get<2>(seeds)}; }

struct HeldParameter {
  Index value, gradient;
  std::optional<Flat> step;
  std::vector<std::pair<State, Flat>> state;
  int group;
};

// Arrays with the same number of rows.
struct Sources {
  explicit Sources(std::vector<Samples> arrays = {}) : held(std::move(arrays)) {
    for (const Samples& array : held) {
      require(array.ndim() > 0 && array.shape(0) > 0 && array.shape(0) == held[0].shape(0), "the arrays differ in their rows");
      count = array.shape(0);
      Index width = 1;
      for (std::size_t axis = array.ndim() - 1; axis > 0; width *= array.shape(axis--))
        require(array.shape(axis) == 1 || array.stride(axis) == width, "an array's rows are not contiguous");
      list.push_back({array.data(), type_of(array.dtype()), width, array.stride(0) - width});
    }
  }

  static Type type_of(nb::dlpack::dtype type) {
    if (type == nb::dtype<float>()) return Type::floating;
    if (type == nb::dtype<std::int64_t>()) return Type::int64;
    if (type == nb::dtype<std::int32_t>()) return Type::int32;
    require(type == nb::dtype<std::uint8_t>() || type == nb::dtype<bool>(), "an array has a type that is not read");
    return Type::uint8;
  }

  Batch batch() const { return {list.data(), nullptr, 0, count}; }

  std::vector<Samples> held;
  std::vector<Source> list;
  Index count = 0;
};

class HeldProgram {
 public:
  // A gradient has no array of its own, but a place in the one that `set_gradients` is given.
  HeldProgram(Plan::Stages forward, Plan::Stages backward, std::vector<Operation> last, Index rows,
              const std::vector<std::pair<Role, Index>>& tensors)
      : plan_{std::move(forward), std::move(backward), std::move(last), rows} {
    for (auto [role, size] : tensors) tensors_.push_back({nullptr, size, role});
    for (auto [stages, operations] : {std::pair{&plan_.forward, &forward_}, {&plan_.backward, &backward_}})
      for (const auto& stage : *stages)
        for (const Operation& op : stage) {
          check(op, rows, tensors_);
          require(is_across_samples(op.kind) == is_across_samples(stage[0].kind), "a stage mixes its kinds");
          if (op.source >= 0 || op.weights >= 0 || op.kind == Kind::gather || op.kind == Kind::scatter) operations->push_back(&op);
          has_loss_ |= op.kind == Kind::loss;
        }
    for (const Operation& op : plan_.last) {
      check(op, rows, tensors_);
      require(op.kind == Kind::weight_gradient && op.tensors[0].offset == 0, "the last stage is for whole weights");
    }
    program_ = chosen_kernels().program(plan_, tensors_);
  }

  void set_tensors(std::vector<Flat> arrays) {
    auto array = arrays.begin();
    is_bound_ = false;
    for (Tensor& tensor : tensors_)
      if (!is_gradient(tensor)) {
        require(array != arrays.end() && Index(array->size()) == tensor.size, "a tensor has the wrong size");
        tensor.data = (array++)->data();
      }
    arrays_ = std::move(arrays), is_bound_ = true;
  }

  // They follow each other, each from a multiple of 16.
  void set_gradients(std::optional<Flat> all) {
    Index at = 0;
    gradients_.reset();
    for (Tensor& tensor : tensors_)
      if (all && is_gradient(tensor)) {
        require(at + tensor.size <= Index(all->size()), "the gradients need more room");
        tensor.data = all->data() + at;
        at += (tensor.size + 15) / 16 * 16;
      }
    gradients_ = std::move(all);
  }

  void set_optimizer(std::vector<Group> groups, std::vector<HeldParameter> held, double clip_norm, double clip_value) {
    Optimizer optimizer{std::move(groups), {}, clip_norm, clip_value};
    const Index count = tensors_.size();
    for (const HeldParameter& h : held) {
      require(h.value >= 0 && h.value < count && h.gradient >= 0 && h.gradient < count && is_gradient(tensors_[h.gradient]) &&
                  tensors_[h.value].size == tensors_[h.gradient].size && (!h.step || h.step->size() == 1),
              "a parameter does not match its gradient");
      require(h.group >= 0 && h.group < int(optimizer.groups.size()), "a parameter's group is missing");
      Parameter& p = optimizer.parameters.emplace_back(Parameter{h.value, h.gradient, {}, data_or_null(h.step), h.group});
      for (const auto& [name, tensor] : h.state) {
        require(Index(tensor.size()) == tensors_[h.value].size, "optimizer state has the wrong size");
        p.state[name] = tensor.data();
      }
      for (State name : state_of(optimizer.groups[p.group])) require(p.state[name], "optimizer state is missing");
    }
    optimizer_ = std::move(optimizer), parameters_ = std::move(held);
  }

  void set_epoch(std::vector<Samples> arrays, Array<const Index, 1> order, Index batch, Index accumulate, Flat losses) {
    Sources sources = checked(std::move(arrays), {&forward_, &backward_});
    const Index count = order.size();
    require(batch > 0 && accumulate > 0 && Index(losses.size()) * batch * accumulate >= count, "need room for each step's loss");
    // A private copy, so that what is checked here stays true.
    std::vector<Index> rows(order.data(), order.data() + count);
    for (Index row : rows) require(row >= 0 && row < sources.count, "a row is out of range");
    epoch_ = std::move(sources), order_ = std::move(rows), batch_ = batch, accumulate_ = accumulate, losses_ = losses;
  }

  bool forward(std::vector<Samples> arrays, std::vector<Results> results, Seeds seeds, bool keeps_statistics, int threads) {
    const Sources sources = checked(std::move(arrays), {&forward_}, results);
    require(is_bound_ && !has_loss_, "the program is not ready for that");
    std::vector<float*> addresses;
    for (const Results& result : results) addresses.push_back(result.data());
    nb::gil_scoped_release released;
    return program_->forward(sources.batch(), noise_of(seeds), addresses.data(), keeps_statistics, threads);
  }

  void backward(std::vector<Samples> arrays, Seeds seeds, int threads) {
    const Sources sources = checked(std::move(arrays), {&backward_});
    require(is_bound_ && gradients_ && !has_loss_, "the program is not ready for that");
    nb::gil_scoped_release released;
    program_->backward(sources.batch(), noise_of(seeds), threads);
  }

  // The loss, or None after a fault.
  std::optional<float> gradients(std::vector<Samples> arrays, Seeds seeds, double share, bool adds, int threads) {
    const Sources sources = checked(std::move(arrays), {&forward_, &backward_});
    require(is_bound_ && gradients_ && has_loss_, "the program is not ready for that");
    nb::gil_scoped_release released;
    float loss;
    return program_->gradients(sources.batch(), noise_of(seeds), share, adds, &loss, threads) ? std::optional(loss) : std::nullopt;
  }

  Index train(Index position, Index steps, Seeds seeds, std::vector<double> rates, std::vector<double> factors,
              double seconds, int threads) {
    check_rates(rates);
    const Index each = batch_ * accumulate_, count = order_.size();
    require(has_loss_ && position >= 0 && steps > 0 && (position + steps - 1) * each < count, "these steps are not in the epoch");
    require(factors.empty() || Index(factors.size()) == steps, "need one factor for each step");
    const Batch samples{epoch_.list.data(), order_.data(), position * each, count - position * each};
    const StepRange range{samples, batch_, accumulate_, steps, noise_of(seeds), rates.data(),
                          factors.empty() ? nullptr : factors.data(), losses_.data() + position, seconds};
    nb::gil_scoped_release released;
    return program_->train(optimizer_, range, threads);
  }

  void apply(std::vector<double> rates, int threads) {
    check_rates(rates);
    nb::gil_scoped_release released;
    program_->apply(optimizer_, rates.data(), threads);
  }

  float last_loss() const { return program_->last_loss(); }

  void read(Index start, Array<float, 2> out) {
    require(start >= 0 && start + Index(out.shape(1)) <= plan_.rows, "no such values");
    program_->read({start, Index(out.shape(1))}, out.shape(0), out.data());
  }

 private:
  using Users = std::vector<const Operation*>;  // of sources and results

  static bool is_gradient(const Tensor& tensor) { return tensor.role == Role::gradient || tensor.role == Role::cleared_gradient; }

  void check_rates(const std::vector<double>& rates) const {
    require(is_bound_ && gradients_, "the program is not ready for that");
    require(!rates.empty() && rates.size() == optimizer_.groups.size(), "need one rate for each group");
  }

  static Sources checked(std::vector<Samples> arrays, std::initializer_list<const Users*> passes, const std::vector<Results>& results = {}) {
    Sources sources(std::move(arrays));
    require(sources.count > 0, "there are no samples");
    auto has = [&](Index i, Index width, std::optional<Type> type) {
      require(i >= 0 && i < Index(sources.list.size()) && sources.list[i].width == width && (!type || sources.list[i].type == type),
              "an array has the wrong shape or type");
    };
    for (const Users* pass : passes)
      for (const Operation* op : *pass) {
        if (op->kind == Kind::gather) has(op->source, op->writes[0].count, std::nullopt);
        if (op->kind == Kind::loss && op->source >= 0) has(op->source, op->positions, Type::int64);
        if (op->kind == Kind::loss && op->weights >= 0) has(op->weights, 1, Type::floating);
        if (op->kind == Kind::scatter)
          require(op->source >= 0 && op->source < Index(results.size()) &&
                      Index(results[op->source].size()) == sources.count * op->reads[0].count, "a result has the wrong size");
      }
    return sources;
  }

  Plan plan_;
  Users forward_, backward_;
  std::vector<Tensor> tensors_;
  std::unique_ptr<Program> program_;
  bool has_loss_ = false, is_bound_ = false;
  std::vector<Flat> arrays_;
  std::optional<Flat> gradients_;
  Optimizer optimizer_;
  std::vector<HeldParameter> parameters_;
  Sources epoch_;
  std::vector<Index> order_;
  Index batch_ = 0, accumulate_ = 1;
  Flat losses_;
};

}  // namespace

void bind_program(nb::module_& m) {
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
  nb::class_<HeldParameter>(m, "Parameter")
      .def(nb::init<Index, Index, std::optional<Flat>, std::vector<std::pair<State, Flat>>, int>(),
           nb::arg("value"), nb::arg("gradient"), exact("step").none(), exact("state"), nb::arg("group"));
  nb::class_<HeldProgram>(m, "Program")
      .def(nb::init<Plan::Stages, Plan::Stages, std::vector<Operation>, Index, const std::vector<std::pair<Role, Index>>&>())
      .def("set_tensors", &HeldProgram::set_tensors, exact("arrays"))
      .def("set_gradients", &HeldProgram::set_gradients, exact("all").none())
      .def("set_optimizer", &HeldProgram::set_optimizer)
      .def("set_epoch", &HeldProgram::set_epoch, exact("sources"), exact("order"), nb::arg("batch"), nb::arg("accumulate"), exact("losses"))
      .def("forward", &HeldProgram::forward, exact("sources"), exact("results"), nb::arg("noise"), nb::arg("keeps_statistics"), nb::arg("threads"))
      .def("backward", &HeldProgram::backward)
      .def("gradients", &HeldProgram::gradients)
      .def("train", &HeldProgram::train)
      .def("apply", &HeldProgram::apply)
      .def("last_loss", &HeldProgram::last_loss)
      .def("read", &HeldProgram::read, nb::arg("start"), exact("out"));
  m.def("dropout_mask", [](Seeds seeds, Index layer, double p, Array<float, 2> out) {
    chosen_kernels().dropout_mask(noise_of(seeds), layer, p, out.shape(0), out.shape(1), out.data());
  }, nb::arg("noise"), nb::arg("layer"), nb::arg("p"), exact("out"));
}

}  // namespace trainer
