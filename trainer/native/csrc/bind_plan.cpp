// Bindings for what a plan is made of, and the check that its operations stay inside their memory.
#include <nanobind/stl/pair.h>

#include <algorithm>

#include "binding.h"

namespace trainer {
namespace {

struct Checker {
  const Operation& op;
  Index arena;
  const std::vector<Tensor>& all;

  static void holds(bool condition) { require(condition, "an operation does not fit its operands"); }

  // A size for each operand, negative if it may be missing.
  void sized(const std::vector<Rows>& operands, std::vector<Index> sizes) const {
    holds(operands.size() == sizes.size());
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      holds(operands[i].count == std::abs(sizes[i]) || (sizes[i] <= 0 && !operands[i]));
      holds(operands[i].start >= 0 && operands[i].start + operands[i].count <= arena);
    }
  }
  void has(std::vector<Index> reads, std::vector<Index> writes, std::vector<Index> tensors = {}) const {
    sized(op.reads, reads), sized(op.writes, writes);
    holds(op.tensors.size() == tensors.size());
    for (std::size_t i = 0; i < tensors.size(); ++i)
      if (const Place p = op.tensors[i]; p || tensors[i] > 0)
        holds(p && p.tensor < Index(all.size()) && p.offset >= 0 && p.offset + std::abs(tensors[i]) <= all[p.tensor].size);
  }

  void windows(Index positions, Index sources, bool has_taps = true) const {
    const Windows& w = op.windows;
    const Index entries = w.sources.size();
    holds(Index(w.starts.size()) == positions + 1 && w.starts[0] == 0 && w.starts.back() == entries);
    holds(std::is_sorted(w.starts.begin(), w.starts.end()) && (w.factors.empty() || Index(w.factors.size()) == entries));
    holds(!has_taps || Index(w.taps.size()) == entries);
    for (Index source : w.sources) holds(source >= 0 && source < sources);
    for (Index tap : w.taps) holds(tap >= 0 && tap < op.taps);
  }

  void check() const {
    const Index P = op.positions, G = op.groups, I = op.inputs, O = op.outputs, R = op.repeats;
    holds(std::min({P, G, I, O, R, op.taps}) > 0 && std::min({op.group_stride, op.output_stride, op.input_stride, op.tap_stride}) >= 0);
    const Index n = op.read(0).count, out = op.writes.empty() ? 0 : op.writes[0].count;
    const Index weight = (G - 1) * op.group_stride + (O - 1) * op.output_stride + (I - 1) * op.input_stride + (op.taps - 1) * op.tap_stride + 1;
    const Index mask = (G - 1) * op.group_stride + (P - 1) * op.output_stride + R, y = P * G * O;
    auto slides = [&](bool may_be_plain) {
      may_be_plain && op.windows.starts.empty() ? holds(n == P * G * I && op.taps == 1) : windows(P, n / (G * I));
    };
    switch (op.kind) {
      case Kind::gather: return has({}, {out});
      case Kind::scatter:
      case Kind::check: return has({n}, {});
      case Kind::spread: return has({}, {out}, {out});
      case Kind::collect: return has({n}, {}, {n});
      case Kind::mix: return has({}, {out}), windows(out, arena, false);
      case Kind::embed: return has({P}, {P * O}, {I * O});
      case Kind::embed_back: return has({P, P * O}, {}, {I * O});
      case Kind::map:
      case Kind::dropout: return has({n}, {n});
      case Kind::map_back:
      case Kind::combine: return has({n, n}, {n});
      case Kind::select: return has({n, -n, -n}, {n});
      case Kind::product: return has({n, -y, -y}, {y}, {weight, -G * O}), slides(true);
      case Kind::depthwise: return has({n}, {y}, {weight, -G}), holds(I * O == 1), slides(false);
      case Kind::weight_gradient:
        holds(I * op.taps == 1 + (I - 1) * op.input_stride + (op.taps - 1) * op.tap_stride);
        return has({n, y}, {}, {weight, -G * O}), slides(true);
      case Kind::depthwise_gradient: return has({n, y}, {}, {weight, -G}), holds(I * O == 1), slides(false);
      case Kind::max_pool:
        holds(std::adjacent_find(op.windows.starts.begin(), op.windows.starts.end()) == op.windows.starts.end());
        return has({n}, {P * G, P * G}, {-G}), slides(false);
      case Kind::max_pool_back: return has({n, n}, {P * G}), slides(false);
      case Kind::norm: return has({R * y}, {R * y, R * y, R * G}, {-G * O, -G * O});
      case Kind::norm_back: return has({R * y, R * y, R * G}, {R * y}, {-G * O});
      case Kind::channel_sums: return has({P * G, P * G}, {2 * G}, {-G, -G});
      case Kind::moments: return has({P * G}, {2 * G});
      case Kind::statistics: return has({P > 1 ? 2 * G : G}, {}, {G, G, -G, -G});
      case Kind::standardise: return has({P * G, -P * G}, {P * G}, {G, G, -G, -G});
      case Kind::standardise_back: return has({P * G, P * G}, {P * G}, {G, G, -G, -2 * G});
      case Kind::softmax: return has({P * O}, {P * O});
      case Kind::softmax_back: return has({P * O, P * O}, {P * O});
      case Kind::matmul: return has({G * P * I, G * O * I}, {y});
      case Kind::attention: return has({G * P * I, G * R * I, G * R * O, -mask}, {y, 2 * G * P});
      case Kind::attention_back:
        return has({G * P * I, G * R * I, G * R * O, -mask, y, 2 * G * P, y}, {G * P * I, G * R * I, G * R * O});
      case Kind::loss: return has({P * O, op.source < 0 ? P * O : 0}, {P, P * O}, {-O});
    }
  }
};

template <class T>
std::vector<T> copied(const Optional<const T, 1>& array) {
  return array ? std::vector<T>(array->data(), array->data() + array->size()) : std::vector<T>();
}

}  // namespace

void check(const Operation& op, Index rows, const std::vector<Tensor>& tensors) { Checker{op, rows, tensors}.check(); }

void bind_plan(nb::module_& m) {
#define TRAINER_FUNCTION(name) .value(#name, Function::name)
#define TRAINER_KIND(name) .value(#name, Kind::name)
#define TRAINER_FIELD(name) .def_rw(#name, &Operation::name)
  nb::enum_<Function>(m, "Function") TRAINER_FUNCTIONS(TRAINER_FUNCTION);
  nb::enum_<Kind>(m, "Kind") TRAINER_KINDS(TRAINER_KIND);
  nb::enum_<Role>(m, "Role")
      .value("plain", Role::plain).value("statistic", Role::statistic)
      .value("gradient", Role::gradient).value("cleared_gradient", Role::cleared_gradient);
  m.def("is_across_samples", is_across_samples);
  m.def("slope_is_from_output", slope_is_from_output);
  using Pairs = std::vector<std::pair<Index, Index>>;
  using Table = Optional<const std::int32_t, 1>;
  nb::class_<Operation>(m, "Operation")
      .def("__init__", [](Operation* op, Kind kind, const Pairs& reads, const Pairs& writes, const Pairs& tensors) {
        new (op) Operation{kind};
        for (auto [start, count] : reads) op->reads.push_back({start, count});
        for (auto [start, count] : writes) op->writes.push_back({start, count});
        for (auto [tensor, offset] : tensors) op->tensors.push_back({tensor, offset});
      })
      .def("set_windows", [](Operation& op, Table starts, Table sources, Table taps, Optional<const float, 1> factors) {
        op.windows = {copied(starts), copied(sources), copied(taps), copied(factors)};
      }, nb::arg("starts"), nb::arg("sources"), nb::arg("taps").none(), nb::arg("factors").none())
      TRAINER_FIELD(function) TRAINER_FIELD(repeats) TRAINER_FIELD(positions) TRAINER_FIELD(groups)
      TRAINER_FIELD(inputs) TRAINER_FIELD(outputs) TRAINER_FIELD(taps) TRAINER_FIELD(group_stride)
      TRAINER_FIELD(output_stride) TRAINER_FIELD(input_stride) TRAINER_FIELD(tap_stride) TRAINER_FIELD(a)
      TRAINER_FIELD(b) TRAINER_FIELD(index) TRAINER_FIELD(source) TRAINER_FIELD(weights) TRAINER_FIELD(adds)
      TRAINER_FIELD(centres) TRAINER_FIELD(is_causal);
}

}  // namespace trainer
