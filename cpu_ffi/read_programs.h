// Decodes a call's programs, and checks that they read nothing but the call's own operands.
#pragma once

#include "common_ffi/call.h"
#include "cpu_ffi/program.h"

namespace jaxattn::cpu {

class ProgramReader {
 public:
  // Returns null if the call has no function. The result lives as long as this reader.
  const Programs* read(const Call& call) {
    const Params& p = call.params;
    int slopes = call.backward();
    for (const Tensor& grad : p.term_grads) slopes += static_cast<bool>(grad);
    if (!call.program.empty()) {
      words_ = &call.program;
      programs_.score = read_program(p, 1 + slopes, true, score_nodes_);
      programs_.mask = read_program(p, 1, false, mask_nodes_);
      require(position_ == words_->size(), "program has words after its end");
    }
    require(!programs_.mask.size == !p.blocks, "a mask function and blocks must be given together");
    require(programs_.score.size || slopes <= 1, "a term's gradient needs a score function");
    return programs_.score.size || programs_.mask.size ? &programs_ : nullptr;
  }

 private:
  static constexpr int kMaxNodes = 4096;

  int next(int64_t least, int64_t greatest) {
    require(position_ < words_->size(), "program ends early");
    const int64_t word = (*words_)[position_++];
    require(word >= least && word <= greatest, "word ", position_ - 1, " of program must be from ",
            least, " to ", greatest, ", got ", word);
    return static_cast<int>(word);
  }

  Program read_program(const Params& p, int outputs, bool has_score, std::vector<Node>& nodes) {
    const int size = next(0, kMaxNodes);
    outputs = size ? next(outputs, outputs) : next(0, 0);
    for (int number = 0; number < size; ++number) {
      Node& node = nodes.emplace_back();
      node.op = static_cast<Op>(next(has_score ? 0 : 1, static_cast<int>(Op::kCount) - 1));
      node.on_ints = next(0, 1);
      for (int& arg : node.args) {
        arg = node.op == Op::kConstant  ? next(INT32_MIN, INT32_MAX)
              : node.op > Op::kConstant ? next(0, number - 1)
                                        : next(0, kMaxTerms - 1);
      }
      require(node.op != Op::kTerm || p.terms[node.args[0]], "term ", node.args[0], " is missing");
    }
    Program program = {nodes.data(), size, {}};
    for (int i = 0; i < outputs; ++i) program.outputs[i] = next(0, size - 1);
    return program;
  }

  const Integers* words_ = nullptr;
  size_t position_ = 0;
  std::vector<Node> score_nodes_, mask_nodes_;
  Programs programs_ = {};
};

}  // namespace jaxattn::cpu
