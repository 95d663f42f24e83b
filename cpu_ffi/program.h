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
  // The nodes that hold the results. The first is the new score or the mask. In the backward pass,
  // the score's derivatives follow: with respect to the input score, and then to each term that
  // needs a gradient.
  int outputs[2 + kMaxTermGrads];
};

struct Programs {
  Program score, mask;
};

}  // namespace jaxattn::cpu
