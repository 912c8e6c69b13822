// One operation of a program, as Python plans it.
//
// Every value is a run of rows in an arena. A row is one number of each sample, so a vector holds the same
// number of several samples, and no kernel but those marked "across" mixes its lanes.
#pragma once

#include <cstdint>
#include <vector>

namespace trainer {

using Index = std::int64_t;

// `a` and `b` are the operation's settings.
#define TRAINER_FUNCTIONS(X)                                                                                  \
  X(none) X(relu) X(sigmoid) X(tanh) X(gelu) X(gelu_tanh) X(silu) X(mish) X(sin) X(cos) X(exp) X(log) X(sqrt) \
  X(reciprocal) X(abs) X(erf)                                                                                 \
  X(affine)     /* a x + b */                                                                                 \
  X(leaky_relu) /* slope a */                                                                                 \
  X(elu)        /* b x above 0, and a b (e^x - 1) below */                                                    \
  X(softplus)   /* beta a, threshold b */                                                                     \
  X(clamp)      /* from a to b */                                                                             \
  X(hardtanh)   /* the same, with no gradient at the ends */                                                  \
  X(whole)      /* rounds towards 0; a fault if a float does not hold the result exactly */                   \
  X(add) X(subtract) X(multiply) X(divide) X(less) X(less_equal) X(equal)                                     \
  X(cross_entropy) X(binary_cross_entropy) X(squared_error)                                                   \
  X(huber)      /* quadratic up to a, and with slope b beyond */

// With P positions, G groups, I inputs and O outputs. A question mark follows what may be missing.
#define TRAINER_KINDS(X)                                                                                     \
  X(gather)           /* source -> y */                                                                      \
  X(scatter)          /* x -> result */                                                                      \
  X(spread)           /* tensor -> y, the same for each sample */                                            \
  X(collect)          /* across: x -> tensor, summed over samples */                                         \
  X(mix)              /* values -> y; row i is the sum of the arena's rows in window i, times factors */     \
  X(embed)            /* indices[P], table[I][O] -> y[P][O] */                                               \
  X(embed_back)       /* across: indices, dy -> added to dtable, less the row `index` */                     \
  X(map)              /* x -> function(x) */                                                                 \
  X(map_back)         /* x or y, whichever the function's slope is made from; dy -> dx */                    \
  X(combine)          /* x, z -> function(x, z) */                                                           \
  X(select)           /* condition, x?, z? -> x or else z; a and b stand for missing ones */                 \
  X(dropout)          /* x -> y, with probability a and the mask of layer `index` */                         \
  X(product)          /* x[][G][I], addend?, gate?; weight, bias? -> y[P][G][O], through windows */          \
  X(weight_gradient)  /* across: x, dy -> dweight, dbias? */                                                 \
  X(depthwise)        /* a product with I = O = 1 */                                                         \
  X(depthwise_gradient)                                                                                      \
  X(max_pool)         /* x[][G]; weight? -> y[P][G], the taps that won */                                    \
  X(max_pool_back)    /* dy, the taps that won -> dx[P][G], through the inverse windows */                   \
  X(norm)             /* x[repeats][P][G][O]; weight?, bias? -> y, standardised x, 1 / deviations */         \
  X(norm_back)        /* dy, standardised x, 1 / deviations; weight? -> dx */                                \
  X(channel_sums)     /* dy[P][G], x; mean?, variance? -> the sums of dy * standardised x, and of dy */      \
  X(moments)          /* x[P][G] -> each sample's means, and its sums of squares about them */               \
  X(statistics)       /* across: moments, or x if P = 1 -> mean, variance, running mean?, variance? */       \
  X(standardise)      /* x[P][G], addend?; mean, variance, weight?, bias? -> y */                            \
  X(standardise_back) /* dy, x; mean, variance, weight?, collected channel sums? -> dx */                    \
  X(softmax)          /* x[P][O] -> y */                                                                     \
  X(softmax_back)     /* y, dy -> dx */                                                                      \
  X(matmul)           /* x[G][P][I], z[G][O][I] -> y[G][P][O] */                                             \
  X(attention)        /* q[G][P][I], k[G][repeats][I], v[G][repeats][O], mask? -> y[G][P][O], kept */        \
  X(attention_back)   /* q, k, v, mask?, y, kept, dy -> dq, dk, dv */                                        \
  X(loss)             /* z[P][O], targets?; class weights? -> losses[P], dz */                               \
  X(check)            /* x: a doubt if it is huge or not finite */

#define TRAINER_MEMBER(name) name,
enum class Function { TRAINER_FUNCTIONS(TRAINER_MEMBER) };
enum class Kind { TRAINER_KINDS(TRAINER_MEMBER) };

constexpr bool is_across_samples(Kind kind) {
  return kind == Kind::collect || kind == Kind::embed_back || kind == Kind::weight_gradient ||
         kind == Kind::depthwise_gradient || kind == Kind::statistics;
}

constexpr bool slope_is_from_output(Function f) {
  return f == Function::relu || f == Function::sigmoid || f == Function::tanh || f == Function::exp ||
         f == Function::sqrt || f == Function::reciprocal;
}

struct Rows {
  Index start = 0, count = 0;
  explicit operator bool() const { return count > 0; }
};

// An element of one of the program's tensors.
struct Place {
  Index tensor = -1, offset = 0;
  explicit operator bool() const { return tensor >= 0; }
};

// What each position reads: entries [starts[p], starts[p + 1]). Without `starts`, position p reads position p.
struct Windows {
  std::vector<std::int32_t> starts, sources, taps;
  std::vector<float> factors;
};

struct Operation {
  Kind kind = Kind::map;
  Function function = Function::none;  // for a product or standardise, the activation: none or relu
  std::vector<Rows> reads, writes;
  std::vector<Place> tensors;
  Index repeats = 1, positions = 1, groups = 1, inputs = 1, outputs = 1, taps = 1;
  Index group_stride = 0, output_stride = 0, input_stride = 0, tap_stride = 0;  // of a weight, or attention's mask
  Windows windows;
  double a = 0, b = 0;
  Index index = -1;                    // a dropout layer, or the label or row that is ignored
  Index source = -1, weights = -1;     // the arrays that it reads or fills; `weights` is for samples
  bool adds = false;                   // to its tensors, where it would overwrite them
  bool centres = true, is_causal = false;

  Rows read(std::size_t i) const { return i < reads.size() ? reads[i] : Rows{}; }
  Place tensor(std::size_t i) const { return i < tensors.size() ? tensors[i] : Place{}; }
};

}  // namespace trainer
