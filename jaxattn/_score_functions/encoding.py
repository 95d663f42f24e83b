"""The programs of a pass as the numbers that cpu_ffi/program.h reads."""

import functools

from jaxattn._score_functions.derivative import values_only, with_slopes
from jaxattn._score_functions.program import OP_CODES, Functions, Program


@functools.lru_cache(256)
def encode(functions: Functions | None, term_grads: tuple[str, ...] | None) -> tuple[int, ...]:
    """`term_grads` names the terms that get a gradient, and is None for a forward pass."""
    functions = functions or Functions((), None, None)
    score, mask = functions.score, functions.mask
    if score and term_grads is not None:
        score = with_slopes(score, sorted(map(functions.names.index, term_grads)))
    return (*_words(score), *_words(mask))


def _words(program: Program | None) -> list[int]:
    """The counts of nodes and of outputs, five numbers for each node, and then the outputs."""
    nodes, outputs = values_only(program) if program else ((), ())
    words = [len(nodes), len(outputs)]
    for node in nodes:
        works_on = nodes[node.inputs[-1]] if node.inputs else node
        words += [OP_CODES.index(node.op), works_on.dtype == "int32", *(*node.args, 0, 0, 0)[:3]]
    return [*words, *outputs]
