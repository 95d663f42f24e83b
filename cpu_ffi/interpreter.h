// Interprets the program of a score or mask function on one row of a tile. Each node is a loop over
// the row's vectors, which stay in L1, so dispatching on the operation costs little beside the
// row's matrix products.
#pragma once

#include "common_ffi/softmax.h"
#include "cpu_ffi/elementary.h"
#include "cpu_ffi/program.h"
#include "cpu_ffi/tile.h"

namespace jaxattn::cpu {
namespace {

class Interpreter {
 public:
  Interpreter(const Params& p, const Program& program, Arena& arena)
      : p_(p),
        program_(program),
        terms_(arena.take<HeadRows>(program.size ? kMaxTerms : 0)),
        values_(arena.take<const float*>(program.size)),
        storage_(arena.take(program.size * kKeyTile)) {}

  explicit operator bool() const { return program_.size; }

  void start(const QueryChunk& chunk) {
    for (int number = 0; number < program_.size; ++number) {
      const Node& node = program_.nodes[number];
      float* const own = storage_ + number * kKeyTile;
      values_[number] = own;
      if (node.op == Op::kTerm) terms_[node.args[0]] = chunk.rows_of(p_.terms[node.args[0]]);
      if (node.op == Op::kConstant) fill(own, {0, kKeyTile}, node.args[0]);
    }
  }

  // `columns` must cover whole vectors. This is never inlined, so both passes run the same machine
  // code and round identically.
  __attribute__((noinline)) void run(const QueryRow& row, int first_key, Range columns,
                                     const float* scores = nullptr) {
    for (int number = 0; number < program_.size; ++number) {
      const Node& node = program_.nodes[number];
      float* const own = storage_ + number * kKeyTile;
      if (node.op == Op::kScore) {
        values_[number] = scores;
      } else if (node.op == Op::kTerm) {
        values_[number] = read_term(node.args[0], row, first_key, columns, own);
      } else if (node.op != Op::kConstant) {
        const Step step = {values_[node.args[0]], values_[node.args[1]], values_[node.args[2]], own,
                           columns};
        node.on_ints ? run_on_ints(node.op, step) : run_on_floats(node.op, step);
      }
    }
  }

  // Returns an output of the last run(), indexed by column. Integers are stored as their bits.
  const float* output(int index) const { return values_[program_.outputs[index]]; }

  bool output_is_one(int index) const {
    const Node& node = program_.nodes[program_.outputs[index]];
    return node.op == Op::kConstant && node.args[0] == bit_cast<int>(1.0f);
  }

 private:
  struct Step {
    const float *a, *b, *c;
    float* to;
    Range columns;

    template <class Vector, class Function>
    JAXATTN_INLINE void unary(Function function) const {
      for (int j = columns.begin; j < columns.end; j += kLanes)
        store(to + j, function(load<Vector>(a + j)));
    }

    template <class Vector, class Function>
    JAXATTN_INLINE void binary(Function function) const {
      for (int j = columns.begin; j < columns.end; j += kLanes)
        store(to + j, function(load<Vector>(a + j), load<Vector>(b + j)));
    }
  };

  static JAXATTN_INLINE void fill(float* to, Range columns, int bits) {
    for (int j = columns.begin; j < columns.end; j += kLanes) store(to + j, Ints{} + bits);
  }

  // Returns a pointer into the term itself if whole vectors can be read there, and otherwise to a
  // copy in `own`.
  JAXATTN_INLINE const float* read_term(int slot, const QueryRow& row, int first_key, Range columns,
                                        float* own) const {
    const char* const from = terms_[slot].at(row, first_key);
    const i64 stride = p_.terms[slot].column_stride;
    const bool is_bool = p_.term_dtypes[slot] == Dtype::kBool;
    const int keys = p_.keys - first_key;
    if (stride == 0) {
      fill(own, columns, is_bool ? *from != 0 : load<int>(from));
      return own;
    }
    if (!is_bool && stride == sizeof(float) && columns.end <= keys)
      return reinterpret_cast<const float*>(from);
    for (int j = columns.begin; j < columns.end; j += kLanes) {
      const Floats x = load_elements(from + j * stride, is_bool ? Dtype::kBool : Dtype::kFloat32,
                                     stride, keys - j);
      store(own + j, is_bool ? -(x != 0.0f) : bit_cast<Ints>(x));
    }
    return own;
  }

  // `Wrapping` is the type for arithmetic, which is unsigned for integers.
  template <class Vector, class Wrapping>
  static JAXATTN_INLINE void run_on_either(Op op, const Step step) {
    switch (op) {
      case Op::kAdd:
        return step.binary<Wrapping>([](auto a, auto b) { return a + b; });
      case Op::kSub:
        return step.binary<Wrapping>([](auto a, auto b) { return a - b; });
      case Op::kMul:
        return step.binary<Wrapping>([](auto a, auto b) { return a * b; });
      case Op::kMinimum:
        return step.binary<Vector>([](auto a, auto b) { return (a < b) | (a != a) ? a : b; });
      case Op::kMaximum:
        return step.binary<Vector>([](auto a, auto b) { return (a > b) | (a != a) ? a : b; });
      case Op::kLess:
        return step.binary<Vector>([](auto a, auto b) { return -(a < b); });
      case Op::kLessOrEqual:
        return step.binary<Vector>([](auto a, auto b) { return -(a <= b); });
      case Op::kEqual:
        return step.binary<Vector>([](auto a, auto b) { return -(a == b); });
      case Op::kNotEqual:
        return step.binary<Vector>([](auto a, auto b) { return -(a != b); });
      default:
        for (int j = step.columns.begin; j < step.columns.end; j += kLanes)
          store(step.to + j, load<Ints>(step.a + j) != 0 ? load(step.b + j) : load(step.c + j));
    }
  }

  static JAXATTN_INLINE void run_on_ints(Op op, const Step step) {
    switch (op) {
      case Op::kDiv:
        return step.binary<Ints>([](Ints a, Ints b) { return quotient(a, b); });
      case Op::kRem:
        return step.binary<Words>([](Words a, Words b) {
          return a - b * bit_cast<Words>(quotient(bit_cast<Ints>(a), bit_cast<Ints>(b)));
        });
      case Op::kAbs:
        return step.unary<Words>([](Words a) { return bit_cast<Ints>(a) < 0 ? -a : a; });
      case Op::kAnd:
        return step.binary<Ints>([](Ints a, Ints b) { return a & b; });
      case Op::kOr:
        return step.binary<Ints>([](Ints a, Ints b) { return a | b; });
      case Op::kXor:
        return step.binary<Ints>([](Ints a, Ints b) { return a ^ b; });
      case Op::kToFloat:
        return step.unary<Ints>([](Ints a) { return to_floats(a); });
      default:
        return run_on_either<Ints, Words>(op, step);
    }
  }

  static JAXATTN_INLINE void run_on_floats(Op op, const Step step) {
    switch (op) {
      case Op::kDiv:
        return step.binary<Floats>([](Floats a, Floats b) { return a / b; });
      case Op::kAbs:
        return step.unary<Words>([](Words a) { return a & 0x7fffffffu; });
      case Op::kExp:
        return step.unary<Floats>([](Floats a) { return full_exp(a); });
      case Op::kLog:
        return step.unary<Floats>([](Floats a) { return log(a); });
      case Op::kLog1p:
        return step.unary<Floats>([](Floats a) { return log1p(a); });
      case Op::kTanh:
        return step.unary<Floats>([](Floats a) { return accurate_tanh(a, exp2, reciprocal); });
      case Op::kSigmoid:
        return step.unary<Floats>([](Floats a) { return 1.0f / (1.0f + full_exp(-a)); });
      case Op::kSqrt:
        return step.unary<Floats>([](Floats a) { return sqrt(a); });
      case Op::kRoundBfloat16:
        return step.unary<Floats>([](Floats a) { return to_bfloat16<Words>(a) << 16; });
      case Op::kRoundFloat16:
        return step.unary<Floats>(
            [](Floats a) { return from_float16<Floats>(to_float16<Words>(a)); });
      default:
        return run_on_either<Floats, Floats>(op, step);
    }
  }

  const Params& p_;
  const Program program_;
  HeadRows* const terms_;
  const float** const values_;
  float* const storage_;
};

}  // namespace
}  // namespace jaxattn::cpu
