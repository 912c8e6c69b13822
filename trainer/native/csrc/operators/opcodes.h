// The steps that a fused loop is made of. A register holds floats, which are 0 or 1 for a truth value, or 64-bit integers.
#pragma once

namespace trainer {

// Each step has up to three operands, a, b and c. They are the registers of earlier steps, unless the comment says otherwise.
#define TRAINER_OPCODES(X)                                                                                     \
  X(load)       /* the view reads[a] */                                                                        \
  X(number)     /* the float numbers[a] */                                                                     \
  X(integer)    /* a itself */                                                                                 \
  X(position)   /* as a float, where each element of reads[a] lies; that view has no buffer */                 \
  X(random)     /* from [0, 1), by such a position in reads[a], for the layer b, whose samples have c elements */ \
  X(store)      /* a into writes[b] */                                                                         \
  X(column_sum) /* the sums of a into writes[b], of which element i goes to i modulo their number */           \
  X(require)    /* fails the pass unless all of a is true */                                                   \
  X(expand)     /* from a value for each row to one for each element */                                        \
  X(row_sum) X(row_max) X(int_row_sum)                                                                         \
  /* Of one float. */                                                                                          \
  X(negate) X(abs) X(sqrt) X(exp) X(expm1) X(log) X(log1p) X(tanh) X(sigmoid) X(normal_cdf) X(erf) X(sin) X(cos) \
  X(floor) X(round) X(round_to_bfloat16) X(to_int)                                                             \
  /* Of two floats. */                                                                                         \
  X(add) X(subtract) X(multiply) X(divide) X(maximum) X(minimum) X(remainder)                                  \
  X(less) X(less_equal) X(equal) X(not_equal)                                                                  \
  X(gate)       /* 0 where b <= 0, and otherwise a */                                                          \
  /* Of three floats. */                                                                                       \
  X(where) X(multiply_then_add)                                                                                \
  /* Of integers, but for the condition of `int_where`. */                                                     \
  X(to_float) X(int_add) X(int_subtract) X(int_multiply)                                                       \
  X(int_floor_divide) X(int_remainder) /* These give 0 unless b is positive. */                                \
  X(int_maximum) X(int_minimum)                                                                                \
  X(int_less) X(int_less_equal) X(int_equal) X(int_not_equal) X(int_where)

#define TRAINER_MEMBER(name) name,
enum class Opcode { TRAINER_OPCODES(TRAINER_MEMBER) count };
#undef TRAINER_MEMBER

}  // namespace trainer
