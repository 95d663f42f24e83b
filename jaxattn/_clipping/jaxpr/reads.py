"""Which inputs a jaxpr reads, and which of them its random numbers come from."""

from __future__ import annotations

import enum
import functools
import itertools
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxattn._core import unstable

_DRAWS = {"random_bits", "random_gamma", "rng_bit_generator"}


class Source(enum.Flag):
    """What a value is computed from."""

    EXAMPLE = enum.auto()  # The example, or its key.
    SHARED = enum.auto()  # The parameters, or an array that the loss closes over.
    NNX_STREAM = enum.auto()


class Reads(NamedTuple):
    """What a loss and its gradient depend on."""

    inputs: list[bool]  # Whether it reads each of the jaxpr's constants, and then each argument.
    shared_draws: Source  # The sources of the keys whose draws are the same for all examples.

    @classmethod
    def of(cls, jaxpr: unstable.Jaxpr, example_inputs: int, aux: range) -> Reads:
        """The example's inputs are the last arguments. The results at `aux` do not count."""
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        names = unstable.member(jaxpr, "debug_info.with_unknown_names")()
        jaxpr = unstable.member(jaxpr, "replace")(constvars=[], invars=inputs, debug_info=names)
        live, is_read = unstable.dce_jaxpr(jaxpr, [i not in aux for i in range(len(jaxpr.outvars))])
        sources = [Source.SHARED] * (len(inputs) - example_inputs)
        sources += [Source.EXAMPLE] * example_inputs
        draws: list[Source] = []
        _follow(live, list(itertools.compress(sources, is_read)), draws)
        return cls(is_read, _union([x for x in draws if Source.EXAMPLE not in x]))


def _follow(jaxpr: unstable.Jaxpr, inputs: Sequence[Source], draws: list[Source]) -> list[Source]:
    """Returns each output's sources, and adds those of each draw's key to `draws`."""
    sources = dict.fromkeys(jaxpr.constvars, Source.SHARED)
    sources |= zip(jaxpr.invars, inputs, strict=True)

    def read(atoms: Sequence[Any]) -> list[Source]:
        return [Source(0) if isinstance(x, unstable.Literal) else sources[x] for x in atoms]

    for eqn in jaxpr.eqns:
        operands = read(eqn.invars)
        combined = _union(operands)
        if eqn.primitive.name in _DRAWS:
            draws.append(combined)
        elif eqn.primitive.name == "jit":  # Unlike a loop's, its results can be followed singly.
            results = _follow(eqn.params["jaxpr"].jaxpr, operands, draws)
            sources |= zip(eqn.outvars, results, strict=True)
            continue
        elif eqn.primitive.name == "random_fold_in" and _is_from_nnx_stream(eqn):
            combined |= Source.NNX_STREAM
        passed = operands[1:] if eqn.primitive.name == "cond" else operands
        for inner in unstable.jaxprs_in_params(eqn.params):
            count = len(inner.invars)
            given = passed if len(passed) == count else [combined] * count
            combined |= _union(_follow(inner, given, draws))
        sources |= dict.fromkeys(eqn.outvars, combined)
    return read(jaxpr.outvars)


def _union(sources: Sequence[Source]) -> Source:
    return functools.reduce(operator.or_, sources, Source(0))


def _is_from_nnx_stream(eqn: unstable.JaxprEqn) -> bool:
    frames = getattr(unstable.member(eqn, "source_info.traceback"), "frames", ())
    return any(Path(frame.file_name).match("flax/nnx/rnglib.py") for frame in frames)
