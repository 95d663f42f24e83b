"""Writes a call's score function and mask function as C++, for NVRTC and for the emulator.

cuda_ffi/kernels/function_ops.cuh has the operations, and term_tiles.cuh reads the terms.
"""

from jaxattn._score_functions.derivative import values_only, with_slopes
from jaxattn._score_functions.program import Functions, Node, Program, constant_value

NO_FUNCTIONS = Functions((), None, None)

_TYPES = {"float32": "float", "int32": "int"}
_RENAMED = {op: f"bitwise_{op}" for op in ("and", "or", "xor")}  # These are keywords of C++.
# The gradients of these kinds of term are sums over several tiles of keys.
_SUMMED_OVER_KEYS = ("query", "diagonal")


def terms_summed_over_keys(functions: Functions) -> list[str]:
    """Names the terms whose gradients need scratch, and a tile in shared memory."""
    return [
        functions.names[slot]
        for slot in functions.differentiable
        if functions.terms[slot].kind in _SUMMED_OVER_KEYS
    ]


def has_score_slope(functions: Functions) -> bool:
    """Whether the new score's derivative by the old one can be anything but 1."""
    if not functions.score:
        return False
    nodes, (_, slope) = with_slopes(functions.score, ())
    return nodes[slope].op != "constant" or constant_value(nodes[slope]) != 1


def definitions(functions: Functions) -> list[str]:
    """Returns the lines that define kTermTypes, score_function and mask_function."""
    in_score = functions.score.slots if functions.score else []
    types = [
        f"{{TermKind::k{kind.capitalize()}, Dtype::k{dtype.capitalize()}, {int(slot in in_score)}}}"
        for slot, (kind, dtype) in enumerate(functions.terms)
    ]
    return [
        f"constexpr TermType kTermTypes[kMaxTerms] = {{{', '.join(types)}}};",
        "template <class Terms> JAXATTN_INLINE ScoreAndSlopes",
        "score_function(float score, [[maybe_unused]] const Terms& terms) {",
        *_score_body(functions),
        "}",
        "template <class Terms> JAXATTN_INLINE bool",
        "mask_function([[maybe_unused]] const Terms& terms) {",
        *_mask_body(functions),
        "}",
    ]


def _score_body(functions: Functions) -> list[str]:
    """Returns the statements that compute the new score and all its derivatives.

    Every kernel gets the same statements, so that all of them round a score alike. The compiler
    removes the results that a kernel does not use.
    """
    if not functions.score:
        return ["return {score, 1.0f, {}};"]
    slots = functions.differentiable
    program = with_slopes(functions.score, slots)
    score, slope, *by_term = (f"v{number}" for number in program.outputs)
    by_slot = dict(zip(slots, by_term, strict=True))
    slopes = [by_slot.get(slot, "0.0f") for slot in range(max(slots, default=-1) + 1)]
    return [*_statements(program), f"return {{{score}, {slope}, {{{', '.join(slopes)}}}}};"]


def _mask_body(functions: Functions) -> list[str]:
    if not functions.mask:
        return ["return true;"]
    program = values_only(functions.mask)
    return [*_statements(program), f"return v{program.outputs[0]} != 0;"]


def _statements(program: Program) -> list[str]:
    return [
        f"const {_TYPES[node.dtype]} v{number} = {_expression(node)};"
        for number, node in enumerate(program.nodes)
    ]


def _expression(node: Node) -> str:
    if node.op == "score":
        return "score"
    if node.op == "term":
        return f"terms.template read<{node.args[0]}>()"
    if node.op == "constant":
        return f"bit_cast<{_TYPES[node.dtype]}>({node.args[0] % 2**32:#x}u)"
    return f"ops::{_RENAMED.get(node.op, node.op)}({', '.join(f'v{x}' for x in node.args)})"
