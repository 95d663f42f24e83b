"""Detects what torch function modes cannot see: an autograd.Function, and a compiled `+=`."""

from collections.abc import Iterator
from typing import Any

import torch

from torch_bridge._compat import graph
from torch_bridge._compat.probes import expect, probe


@probe("how torch.compile lists the code that it traces")
def _traced_code() -> None:
    expect(_guards.TracingContext.get_traced_code() is None, "it lists some outside a trace")
    expect(callable(_symbolic_convert.InstructionTranslator.current_tx), "it hides its frames")


_guards = _traced_code.names("torch._guards")
_symbolic_convert = _traced_code.names("torch._dynamo.symbolic_convert")
_IN_PLACE = range(13, 26)  # The arguments of Python's BINARY_OP that mean `+=` and its like.


def autograd_progress() -> int:
    """Returns a count that rises with each autograd.Function, even one that gets no tensor.

    Outside torch.compile, it also rises with torch's own differentiable operators.
    """
    return _traced_forwards() if torch.compiler.is_dynamo_compiling() else graph.next_node_number()


@torch.compiler.assume_constant_result
def _traced_forwards() -> int:
    forwards = {getattr(x.forward, "__code__", None) for x in _subclasses(torch.autograd.Function)}
    return sum(code in forwards for code in _guards.TracingContext.get_traced_code())


@torch.compiler.assume_constant_result
def handles_in_place_operator() -> bool:
    """Whether the call that a mode is handling under torch.compile comes from `+=` or the like.

    Dynamo presents `x += tensor` to the mode as `tensor + x`.
    """
    handler = _symbolic_convert.InstructionTranslator.current_tx().output.current_tx
    instruction = handler.parent.current_instruction
    return instruction.opname == "BINARY_OP" and instruction.arg in _IN_PLACE


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
