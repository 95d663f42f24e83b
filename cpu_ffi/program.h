// The programs of a call's score and mask functions. jaxattn/_score_functions defines and encodes
// them, and has already taken their derivatives.
#pragma once

#include "common_ffi/params.h"

namespace jaxattn::cpu {

// In the order of OP_CODES in program.py.
enum class Op : u8 {
  kScore,
  kTerm,
  kConstant,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMinimum,
  kMaximum,
  kAbs,
  kWhere,
  kLess,
  kLessOrEqual,
  kEqual,
  kNotEqual,
  kRem,
  kAnd,
  kOr,
  kXor,
  kToFloat,
  kExp,
  kLog,
  kLog1p,
  kTanh,
  kSigmoid,
  kSqrt,
  kRoundBfloat16,
  kRoundFloat16,
  kCount,
};

struct Node {
  Op op;
  bool on_ints;
  int args[3];  // Earlier nodes; for a term its slot, and for a constant its bits.
};

struct Program {
  const Node* nodes;
  int size;  // 0 if the call has no such function.
  // In the backward pass, the new score is followed by its slopes: by the score, and then by each
  // term that has a gradient.
  int outputs[2 + kMaxTermGrads];
};

struct Programs {
  Program score, mask;
};

}  // namespace jaxattn::cpu
