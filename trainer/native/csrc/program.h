// Runs a plan: single passes, and whole training steps.
#pragma once

#include <chrono>
#include <optional>

#include "attention.h"
#include "elementwise.h"
#include "finite.h"
#include "losses.h"
#include "norms.h"
#include "product.h"
#include "profile.h"
#include "stage.h"
#include "weight_gradient.h"
#include "windows.h"

namespace trainer::TRAINER_ISA {

inline Kernel<float>* kernel_for(const Operation& op, const std::vector<Tensor>& tensors) {
  switch (op.kind) {
    case Kind::gather: return new Gather<float>(op);
    case Kind::scatter: return new Scatter<float>(op);
    case Kind::spread: return new Spread(op);
    case Kind::collect: return new Collect<float>(op, tensors[op.tensors[0].tensor].role != Role::plain);
    case Kind::mix: return new Mix(op);
    case Kind::embed: return new Embed(op);
    case Kind::embed_back: return new EmbedBack(op);
    case Kind::map: return new Map<float>(op);
    case Kind::map_back: return new MapBack<float>(op);
    case Kind::combine: return new Combine(op);
    case Kind::select: return new Select(op);
    case Kind::dropout: return new Dropout(op);
    case Kind::product: return new Product<float>(op);
    case Kind::weight_gradient: return new WeightGradient<float>(op);
    case Kind::depthwise: return new Depthwise(op);
    case Kind::depthwise_gradient: return new DepthwiseGradient(op);
    case Kind::max_pool: return new MaxPool(op);
    case Kind::max_pool_back: return new MaxPoolBack(op);
    case Kind::norm: return new Norm(op);
    case Kind::norm_back: return new NormBack(op);
    case Kind::channel_sums: return new ChannelSums(op);
    case Kind::moments: return new Moments(op);
    case Kind::statistics: return new Statistics(op);
    case Kind::standardise: return new Standardise(op);
    case Kind::standardise_back: return new StandardiseBack(op);
    case Kind::softmax: return new Softmax(op);
    case Kind::softmax_back: return new SoftmaxBack(op);
    case Kind::matmul: return new Matmul(op);
    case Kind::attention:
    case Kind::attention_back: return new Attention(op);
    case Kind::loss: return new Loss<float>(op);
    case Kind::check: return new Check(op);
  }
  return nullptr;
}

// Whether the operation can turn a subnormal number into an ordinary one, or tell it from zero.
inline bool magnifies_subnormals(const Operation& op) {
  switch (op.kind) {
    case Kind::select: return true;
    case Kind::combine: return op.function != Function::add && op.function != Function::subtract;
    case Kind::norm:
    case Kind::standardise: return op.a < 1e-30;  // its epsilon
    case Kind::map:
      return op.function == Function::log || op.function == Function::sqrt || op.function == Function::reciprocal ||
             op.function == Function::exp || (op.function == Function::affine && std::abs(op.a) > 1e6);
    default: return false;
  }
}

class PlannedProgram final : public Program {
 public:
  PlannedProgram(const Plan& plan, const std::vector<Tensor>& tensors)
      : tensors_(tensors), addresses_(tensors.size()), is_last_(tensors.size()), updates_(tensors.size()) {
    frame_.stride = Frame<float>::stride_for(plan.rows);
    frame_.tensors = addresses_.data();
    for (const auto& operations : plan.forward) forward_.push_back(stage_of(operations));
    for (const auto& operations : plan.backward) backward_.push_back(stage_of(operations));
    last_ = stage_of(plan.last);
    for (const Operation& op : plan.last)
      for (Place place : op.tensors)
        if (place) is_last_[place.tensor] = true;
    for (const Tensor& tensor : tensors)
      if (tensor.role == Role::statistic) saved_.resize(saved_.size() + tensor.size);
    spans_.reserve(tensors.size());
  }

  bool forward(const Batch& batch, const Noise& noise, float* const* results, bool keeps_statistics, int threads) override {
    // Samples that never meet are taken a few at a time, in the same memory.
    const Index most = std::max<Index>(2 * threads, std::min<Index>(128 * threads, (2 << 20) / frame_.stride)) * kLanes<float>;
    const Index chunk = backward_.empty() && last_.kernels.empty() && forward_.size() == 1 ? most : batch.count;
    // The caller may take the logarithm of a result.
    with_team(std::min(chunk, batch.count), threads, Subnormals::kept, [&](Team& team) {
      begin();
      frame_.results = results;
      for (Index first = 0; first < batch.count; first += chunk) {
        frame_.batch = {batch.sources, nullptr, first, std::min(chunk, batch.count - first)};
        frame_.noise = {noise.seed, noise.step, noise.first_sample + first};
        run(team, forward_);
      }
      if (keeps_statistics || frame_.has_fault) undo();
    });
    return !frame_.has_fault;
  }

  void backward(const Batch& batch, const Noise& noise, int threads) override {
    with_team(batch.count, threads, subnormals_, [&](Team& team) {
      frame_.batch = batch, frame_.noise = noise, frame_.adds = frame_.has_fault = false;
      run_backward(team);
      last_.run(team, frame_, scratch_);
    });
  }

  bool gradients(const Batch& batch, const Noise& noise, double share, bool adds, float* loss, int threads) override {
    with_team(batch.count, threads, subnormals_, [&](Team& team) {
      begin();
      *loss = both_passes(team, batch, noise, share, adds);
      frame_.has_fault ? undo() : last_.run(team, frame_, scratch_);
    });
    return !frame_.has_fault;
  }

  void apply(const Optimizer& optimizer, const double* rates, int threads) override {
    prepare(optimizer);
    with_team(1, threads, subnormals_, [&](Team& team) { update(team, optimizer, rates); });
  }

  Index train(const Optimizer& optimizer, const StepRange& range, int threads) override {
    using Clock = std::chrono::steady_clock;
    std::vector<double> rates(optimizer.groups.size());
    prepare(optimizer);
    Index done = 0;
    with_team(std::min(range.batch, range.samples.count), threads, subnormals_, [&](Team& team) {
      const auto began = Clock::now();
      while (done < range.steps) {
        for (std::size_t g = 0; g < rates.size(); ++g) rates[g] = range.rates[g] * (range.factors ? range.factors[done] : 1);
        begin();
        if (!step(team, optimizer, range, done, rates.data())) return undo();
        const double spent = std::chrono::duration<double>(Clock::now() - began).count();
        if (++done, spent + spent / done > range.seconds) return;
      }
    });
    return done;
  }

  float last_loss() const override { return last_loss_; }

  void read(Rows rows, Index count, float* out) override {
    reserve(count);
    frame_.batch = {nullptr, nullptr, 0, count};
    scatter(frame_, {0, frame_.vectors()}, rows, out);
  }

 private:
  static constexpr Index kPiece = 8192;  // elements of a parameter in one task
  struct Share { const Parameter* parameter; Index offset, count; };

  Stage<float> stage_of(const std::vector<Operation>& operations) {
    Stage<float> stage;
    for (const Operation& op : operations) {
      std::unique_ptr<Kernel<float>> kernel(kernel_for(op, tensors_));
      if (magnifies_subnormals(op)) subnormals_ = Subnormals::kept;
      if (op.kind == Kind::loss) loss_ = static_cast<Loss<float>*>(kernel.get());
#ifdef TRAINER_PROFILE
      kernel = std::make_unique<Timed>(std::move(kernel));
#endif
      stage.add(std::move(kernel));
    }
    work_ += stage.work, scratch_size_ = std::max(scratch_size_, stage.scratch);
    return stage;
  }

  void reserve(Index samples) { frame_.arena = arena_.reserve(ceil_div(samples, kLanes<float>) * frame_.stride); }

  // All memory is found here, since nothing may throw among the threads.
  template <class F>
  void with_team(Index samples, int offered, Subnormals subnormals, F lead) {
    const int threads = Team::threads_for(work_ * std::max<Index>(samples, 16), offered);
    reserve(samples);
    scratch_.reserve(threads, scratch_size_);
    for (std::size_t i = 0; i < tensors_.size(); ++i) addresses_[i] = tensors_[i].data;
    Team::assemble(threads, subnormals, lead);
  }

  void prepare(const Optimizer& optimizer) {
    shares_.clear();
    for (const Parameter& p : optimizer.parameters)
      for (Index at = 0, size = tensors_[p.value].size; at < size; at += kPiece) shares_.push_back({&p, at, std::min(kPiece, size - at)});
    squares_.resize(shares_.size());
    rest_.reserve(shares_.size());
    made_.clear();
    made_.resize(tensors_.size());
  }

  template <class F>
  void each_statistic(F visit) {
    float* saved = saved_.data();
    for (const Tensor& tensor : tensors_)
      if (tensor.role == Role::statistic) visit(tensor.data, saved, tensor.size), saved += tensor.size;
  }
  void begin() {
    frame_.has_fault = frame_.has_doubt = false;
    each_statistic([](float* live, float* saved, Index size) { std::copy_n(live, size, saved); });
  }
  void undo() { each_statistic([](float* live, float* saved, Index size) { std::copy_n(saved, size, live); }); }

  void run(Team& team, const std::vector<Stage<float>>& stages) {
    for (const Stage<float>& stage : stages)
      if (!frame_.has_fault) stage.run(team, frame_, scratch_);  // so no gradient is touched after one
  }

  void run_backward(Team& team) {
    for (const Tensor& tensor : tensors_)
      if (tensor.role == Role::cleared_gradient && !frame_.adds)
        team.share(ceil_div(tensor.size, kPiece), 4 * tensor.size, [&](Index piece, int) {
          std::fill_n(tensor.data + piece * kPiece, std::min(kPiece, tensor.size - piece * kPiece), 0.f);
        });
    run(team, backward_);
  }

  // All but the last stage. Returns the mean loss.
  float both_passes(Team& team, const Batch& batch, const Noise& noise, double share, bool adds) {
    frame_.batch = batch, frame_.noise = noise, frame_.adds = adds;
    const double divisor = loss_->divisor(frame_);
    frame_.scale = divisor == 0 ? 0 : float(share) / divisor;  // rounded, since Python may give either precision
    run(team, forward_);
    run_backward(team);
    return last_loss_ = loss_->sum(frame_) / divisor;
  }

  // False if the step is out of the ordinary, in which case no parameter has changed.
  bool step(Team& team, const Optimizer& optimizer, const StepRange& range, Index number, const double* rates) {
    const Index start = number * range.batch * range.accumulate;
    const Index samples = std::min(range.batch * range.accumulate, range.samples.count - start);
    const bool is_fused = optimizer.clip_norm == 0 && samples <= range.batch;  // a norm needs every gradient first
    float& loss = range.losses[number] = 0;
    for (Index first = 0; first < samples; first += range.batch) {
      const Batch batch{range.samples.sources, range.samples.order, range.samples.first + start + first, std::min(range.batch, samples - first)};
      const double share = double(batch.count) / samples;
      loss += both_passes(team, batch, {range.noise.seed, range.noise.step + number, first}, share, first > 0) * float(share);
      if (!is_fused) last_.run(team, frame_, scratch_);
    }
    spans_.clear();
    for (const Parameter& p : optimizer.parameters)
      if (!(is_fused && is_last_[p.gradient])) spans_.push_back({tensors_[p.gradient].data, tensors_[p.gradient].size});
    if (!std::isfinite(loss) || frame_.has_fault || frame_.has_doubt || !all_finite(team, spans_)) return false;
    update(team, optimizer, rates, is_fused);
    return true;
  }

  // If `is_fused`, the last stage is still to run, and its gradients update their weights piece by piece.
  void update(Team& team, const Optimizer& optimizer, const double* rates, bool is_fused = false) {
    const float scale = optimizer.clip_norm > 0 ? std::min(optimizer.clip_norm / (norm(team) + 1e-6), 1.0) : 1;
    for (const Parameter& p : optimizer.parameters) {
      made_[p.gradient].emplace(optimizer, p, tensors_[p.value].data, rates[p.group], scale, subnormals_);
      updates_[p.gradient] = nullptr;
    }
    if (is_fused) {
      for (const auto& kernel : last_.kernels) {
        const Index gradient = kernel->op.tensors[0].tensor;
        if (made_[gradient]) updates_[gradient] = &*made_[gradient];
      }
      frame_.updates = updates_.data();
      last_.run(team, frame_, scratch_);
      frame_.updates = nullptr;
    }
    Index size = 0;
    rest_.clear();
    for (const Share& share : shares_)
      if (!updates_[share.parameter->gradient]) rest_.push_back(share), size += share.count;
    team.share(rest_.size(), 16 * size, [&](Index task, int) {
      const auto [parameter, offset, count] = rest_[task];
      (*made_[parameter->gradient])(offset, tensors_[parameter->gradient].data + offset, 1, count);
    });
  }

  double norm(Team& team) {
    team.share(shares_.size(), kPiece * shares_.size(), [&](Index task, int) {
      const Share& share = shares_[task];
      squares_[task] = probe<true>(tensors_[share.parameter->gradient].data + share.offset, share.count);
    });
    double sum = 0;
    for (double square : squares_) sum += square;
    return std::sqrt(sum);
  }

  const std::vector<Tensor>& tensors_;
  std::vector<float*> addresses_;
  std::vector<bool> is_last_;  // by tensor: whether the last stage writes it
  std::vector<const Update*> updates_;
  std::vector<std::optional<Update>> made_;  // by gradient
  std::vector<Stage<float>> forward_, backward_;
  Stage<float> last_;
  const Loss<float>* loss_ = nullptr;
  float last_loss_ = 0;
  Subnormals subnormals_ = Subnormals::flushed;  // in the passes that end in gradients
  Frame<float> frame_;
  Buffer<float> arena_;
  Scratch<float> scratch_;
  Index work_ = 0, scratch_size_ = 0;
  std::vector<float> saved_;  // the statistics before this step
  std::vector<Share> shares_, rest_;
  std::vector<double> squares_;
  std::vector<Span> spans_;
};

}  // namespace trainer::TRAINER_ISA
