// Bindings for the native engine. Arrays are bound once and held, not passed on every step.
#include <nanobind/stl/pair.h>

#include "binding.h"

namespace trainer {
namespace {

using Flat = Array<float, 1>;

struct HeldParameter {
  Flat value;
  std::optional<Flat> gradient, step;
  std::vector<std::pair<State, Flat>> state;
  int group;

  Parameter view(Index size) const {
    Parameter p{value.data(), data_or_null(gradient), {}, data_or_null(step), size, group};
    require(Index(value.size()) == size && (!gradient || Index(gradient->size()) == size) &&
                (!step || step->size() == 1),
            "a parameter has the wrong size");
    for (const auto& [name, tensor] : state) {
      require(Index(tensor.size()) == size, "optimizer state has the wrong size");
      p.state[name] = tensor.data();
    }
    return p;
  }
};

struct HeldStage {
  Index width;
  std::optional<HeldParameter> weight, bias;
  std::vector<std::pair<Function, double>> after;
};

struct HeldSamples {
  Array<const float, 2> inputs;
  Optional<const Index, 1> labels;
  Optional<const float, 2> targets;
};

class HeldChain {
 public:
  HeldChain(std::vector<HeldStage> held, Index capacity) : held_(std::move(held)), capacity_(capacity) {
    require(held_.size() > 1 && capacity > 0, "a chain needs a dense layer and room for a sample");
    for (const HeldStage& h : held_) {
      require(h.width > 0 && bool(h.weight) != stages_.empty(), "every stage but the first needs a weight");
      Stage stage;
      stage.width = h.width;
      if (h.weight) stage.weight = h.weight->view(h.width * stages_.back().width);
      if (h.weight && h.bias) stage.bias = h.bias->view(h.width);
      for (auto [function, setting] : h.after) stage.after.push_back({function, setting});
      stages_.push_back(std::move(stage));
    }
    chain_ = chosen_kernels().chain(stages_, capacity);
  }

  void set_loss(LossKind kind, Optional<const float, 1> weights, double smoothing, Index ignore) {
    require(!weights || Index(weights->size()) == stages_.back().width, "need one weight for each class");
    class_weights_ = weights;
    settings_.loss = {kind, data_or_null(weights), smoothing, ignore};
  }

  void set_optimizer(std::vector<Group> groups, double clip_norm, double clip_value, std::uint64_t seed) {
    bool learns = false;
    for (const Stage& stage : stages_)
      for (const Parameter* p : {&stage.weight, &stage.bias}) {
        if (!p->gradient) continue;
        learns = true;
        require(p->group >= 0 && p->group < int(groups.size()), "a parameter's group is missing");
        for (State name : state_of(groups[p->group])) require(p->state[name], "optimizer state is missing");
      }
    require(learns, "every parameter is frozen");
    settings_ = {settings_.loss, std::move(groups), clip_norm, clip_value, seed};
  }

  void set_epoch(HeldSamples samples, Array<const Index, 1> order, Index batch, Flat losses) {
    const Index rows = view(samples).count, count = order.size();
    require(batch > 0 && batch <= capacity_, "the batch does not fit");
    require(Index(losses.size()) * batch >= count, "need room for each step's loss");
    // A private copy, so that what is checked here stays true.
    std::vector<Index> checked(order.data(), order.data() + count);
    for (Index row : checked) require(row >= 0 && row < rows, "a row is out of range");
    samples_ = samples, order_ = std::move(checked), batch_ = batch, losses_ = losses;
  }

  Index train(Index position, Index steps, Index first_step, std::vector<double> rates,
              std::vector<double> factors, double seconds, int threads) {
    check_rates(rates);
    require(samples_ && position >= 0 && steps > 0 && (position + steps - 1) * batch_ < Index(order_.size()),
            "these steps are not in the epoch");
    require(factors.empty() || Index(factors.size()) == steps, "need one factor for each step");
    StepRange range{view(*samples_), batch_, first_step, steps, rates.data(),
                    factors.empty() ? nullptr : factors.data(), losses_.data() + position, seconds};
    range.samples.order = order_.data() + position * batch_;
    range.samples.count = order_.size() - position * batch_;
    nb::gil_scoped_release released;
    return chain_->train(settings_, range, threads);
  }

  float gradients(const HeldSamples& samples, Index step, int threads) {
    const Samples<float> batch = view(samples);
    require(!settings_.groups.empty(), "no optimizer is set");
    require(batch.count > 0 && batch.count <= capacity_, "the batch does not fit");
    nb::gil_scoped_release released;
    return chain_->gradients(settings_, batch, step, threads);
  }

  void apply(std::vector<double> rates, int threads) {
    check_rates(rates);
    nb::gil_scoped_release released;
    chain_->apply(settings_, rates.data(), threads);
  }

  void predict(Array<const float, 2> inputs, Array<float, 2> outputs, int threads) {
    const Index count = inputs.shape(0);
    require(has_shape(inputs, count, stages_.front().width) && has_shape(outputs, count, stages_.back().width),
            "inputs or outputs have the wrong shape");
    nb::gil_scoped_release released;
    chain_->predict(inputs.data(), count, outputs.data(), threads);
  }

  void read(std::size_t stage, std::size_t layer, Array<float, 2> out) {
    require(stage < stages_.size() && layer <= stages_[stage].after.size() &&
                Index(out.shape(0)) <= capacity_ && Index(out.shape(1)) == stages_[stage].width,
            "no such values");
    chain_->read(stage, layer, out.shape(0), out.data());
  }

 private:
  void check_rates(const std::vector<double>& rates) const {
    require(!rates.empty() && rates.size() == settings_.groups.size(), "need one rate for each group");
  }

  Samples<float> view(const HeldSamples& s) const {
    const Index count = s.inputs.shape(0);
    require(has_shape(s.inputs, count, stages_.front().width), "inputs have the wrong width");
    require(s.labels ? settings_.loss.kind == LossKind::cross_entropy && Index(s.labels->size()) == count
                     : s.targets && has_shape(*s.targets, count, stages_.back().width),
            "targets have the wrong shape");
    return {s.inputs.data(), data_or_null(s.labels), data_or_null(s.targets), nullptr, count};
  }

  std::vector<HeldStage> held_;
  Index capacity_, batch_ = 0;
  std::vector<Stage> stages_;
  std::unique_ptr<Chain> chain_;
  StepSettings settings_;
  Optional<const float, 1> class_weights_;
  std::optional<HeldSamples> samples_;
  std::vector<Index> order_;
  Flat losses_;
};

}  // namespace

void bind_chain(nb::module_& m) {
  nb::enum_<OptimizerKind>(m, "OptimizerKind")
      .value("sgd", OptimizerKind::sgd).value("adam", OptimizerKind::adam).value("adagrad", OptimizerKind::adagrad)
      .value("adadelta", OptimizerKind::adadelta).value("rmsprop", OptimizerKind::rmsprop);
  nb::enum_<LossKind>(m, "LossKind")
      .value("cross_entropy", LossKind::cross_entropy)
      .value("binary_cross_entropy", LossKind::binary_cross_entropy)
      .value("squared_error", LossKind::squared_error);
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
      .def(nb::init<Flat, std::optional<Flat>, std::optional<Flat>, std::vector<std::pair<State, Flat>>, int>(),
           exact("value"), exact("gradient").none(), exact("step").none(), exact("state"), nb::arg("group"));
  nb::class_<HeldStage>(m, "Stage")
      .def(nb::init<Index, std::optional<HeldParameter>, std::optional<HeldParameter>,
                    std::vector<std::pair<Function, double>>>(),
           nb::arg("width"), nb::arg("weight").none(), nb::arg("bias").none(), nb::arg("after"));
  nb::class_<HeldSamples>(m, "Samples")
      .def(nb::init<Array<const float, 2>, Optional<const Index, 1>, Optional<const float, 2>>(),
           exact("inputs"), exact("labels").none(), exact("targets").none());
  nb::class_<HeldChain>(m, "Chain")
      .def(nb::init<std::vector<HeldStage>, Index>())
      .def("set_loss", &HeldChain::set_loss, nb::arg("kind"), exact("weights").none(),
           nb::arg("smoothing"), nb::arg("ignore"))
      .def("set_optimizer", &HeldChain::set_optimizer)
      .def("set_epoch", &HeldChain::set_epoch, nb::arg("samples"), exact("order"), nb::arg("batch"), exact("losses"))
      .def("train", &HeldChain::train)
      .def("gradients", &HeldChain::gradients)
      .def("apply", &HeldChain::apply)
      .def("predict", &HeldChain::predict, exact("inputs"), exact("outputs"), nb::arg("threads"))
      .def("read", &HeldChain::read, nb::arg("stage"), nb::arg("layer"), exact("out"));
}

}  // namespace trainer
