"""Lowers a tape to the graph that JAX and torch share, and splits it into a program and terms."""

import functools
import inspect
import json
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jaxattn._score_functions import hoisting
from jaxattn._score_functions.graph import Graph, dependences
from jaxattn._score_functions.hoisting import Unfusable
from torch_bridge._attention.flex import overflow, pointwise, tape
from torch_bridge._attention.flex.pointwise import Scalar
from torch_bridge._attention.flex.tape import Argument, Call, Signature, Tape, Type

_LOGGER = logging.getLogger("torch_bridge")
# These are elementwise with two tensors, and reductions with one.
_MIN_AND_MAX = (torch.min, torch.max, torch.Tensor.min, torch.Tensor.max)


class Fused(NamedTuple):
    """A tape's program and terms. `text` is the program in JSON, as our operators take it."""

    plan: hoisting.Plan
    text: str


class Lowered:
    """A tape as a graph, together with the torch call that computes each of the graph's values."""

    def __init__(
        self,
        traced: Tape,
        signature: Signature,
        dtype: torch.dtype,
        longest: int,
        indices: torch.dtype,
    ) -> None:
        self.types = tape.Types(traced.calls, signature, dtype, indices)
        self.graph, self._longest = Graph(_name(dtype)), longest
        # Maps each value of the tape, and each captured tensor, to its number in the graph.
        self.numbers = {tape.SCORE: Graph.score}
        for n in range(tape.BATCH, tape.ARGUMENTS):
            self.numbers[n] = self.graph.apply("cast", _name(indices), n)
        # Maps a number in the graph back to its torch call, or to the index of its captured tensor.
        self.sources: dict[int, Call | int] = {}
        self.broadcasts: set[int] = set()  # The values whose calls need no vmap.
        for index, (kind, _) in enumerate(signature):
            if isinstance(kind, torch.dtype):
                self.numbers[~index] = self._opaque("a captured tensor", ~index, [])
                self.sources[self.numbers[~index]] = index
        for number, call in enumerate(traced.calls, tape.ARGUMENTS):
            self._add(number, call)
        self.score = self._output("score_mod", traced.score, _name(dtype))
        self.mask = self._output("mask_mod", traced.mask, "bool")
        if self.score == Graph.score:
            self.score = None
        self.dependences = dependences(self.graph, longest)
        self.longest_in_int32 = overflow.longest_without_overflow(
            self.graph, self.dependences, longest, {}
        )
        self.is_static: list[bool] = []  # Whether a value needs only indices and constants.
        for n, value in enumerate(self.graph.values):
            is_given = n == Graph.score or type(self.sources.get(n)) is int
            self.is_static.append(not is_given and all(self.is_static[x] for x in value.args))
        self._fused: dict[bool, Fused | str] = {}

    def fused(self, with_mask: bool) -> Fused | str:
        """Returns the program for the kernels, or the reason why there is none."""
        if with_mask not in self._fused:
            try:
                mask = self.mask if with_mask else None
                plan = hoisting.hoist(self.graph, self.score, mask, self._longest)
            except Unfusable as error:
                self._fused[with_mask] = str(error)
            else:
                self._fused[with_mask] = Fused(plan, json.dumps(plan.functions))
                if plan.note:
                    _LOGGER.debug(plan.note)
        return self._fused[with_mask]

    def _add(self, number: int, call: Call) -> None:
        references, name = tape.references(call), pointwise.NAMES.get(call[0])
        tensors = [x for x in references if x in self.numbers]
        if call[0] in _MIN_AND_MAX and len(tensors) != 2:
            name = None
        is_pointwise = name is not None and all(map(self.types.is_scalar, (number, *references)))
        first_new, is_copy = len(self.graph.values), name in pointwise.COPIES
        result = self._by_rule(str(name), call, self.types(number)) if is_pointwise else None
        if result is None:
            result = self._opaque(tape.name_of(call), number, tensors)
            is_pointwise, is_copy = is_pointwise and not is_copy, False
        self.numbers[number] = result
        if result >= first_new and not is_copy and self.graph.values[result].op != "constant":
            self.sources[result] = call
            if is_pointwise:
                self.broadcasts.add(result)

    def _opaque(self, name: str, number: int, inputs: list[int]) -> int:
        dtype = _name(self.types(number).dtype) if self.types.is_scalar(number) else None
        return self.graph.opaque(name, dtype, *(self.numbers[x] for x in inputs))

    def _by_rule(self, name: str, call: Call, result: Type) -> int | None:
        """Returns the graph's value for an elementwise call, or None if it has no rule."""
        graph, dtype, (_, args, kwargs) = self.graph, _name(result.dtype), call
        if name == "cast":
            return graph.apply("cast", dtype, self.numbers[args[0]])
        if name in pointwise.FILLS:
            return graph.constant(pointwise.FILLS[name], dtype)
        if (index := pointwise.FILLS_WITH_ARGUMENT.get(name)) is not None:
            given = args[index] if index < len(args) else dict(kwargs).get("fill_value")
            return self._operand(given, dtype).number if type(given) is int else None
        rule = pointwise.RULES.get(name.removeprefix("logical_"))
        if rule is None or not all(type(x) is int or x[0] == "constant" for x in args):
            return None
        compute_dtype = self._compute_dtype(name, call, result.dtype)
        if compute_dtype == "bool" and name in ("add", "mul"):
            rule = pointwise.RULES["or" if name == "add" else "and"]
        condition = pointwise.CONDITIONS.get(name, ())

        def operand(index: int | str, x: Argument) -> Any:
            return self._operand(x, "bool" if index in condition else compute_dtype)

        try:
            operands = [operand(index, x) for index, x in enumerate(args)]
            keywords = {name: operand(name, x) for name, x in kwargs}
            inspect.signature(rule).bind(*operands, **keywords)
        except (TypeError, OverflowError):  # The rule lacks a keyword, or a number does not fit.
            return None
        value = rule(*operands, **keywords)
        return None if value is NotImplemented else value.to(dtype).number

    def _compute_dtype(self, name: str, call: Call, result: torch.dtype) -> str:
        """Returns the dtype in which torch computes a call."""
        inputs = list(map(self.types, tape.references(call)))
        if name in (*pointwise.COMPARISONS, "isnan"):
            return _name(tape.promoted(inputs))
        return "float32" if result in (torch.float16, torch.bfloat16) else _name(result)

    def _operand(self, argument: Argument, dtype: str) -> Any:
        if type(argument) is not int:
            return argument[1]
        if argument in self.numbers:
            return Scalar(self.graph, self.numbers[argument]).to(dtype)
        number = self.types(argument)
        if "int" in dtype:
            limits = torch.iinfo(getattr(torch, dtype))
            if not limits.min <= number <= limits.max:
                raise OverflowError(f"{number} does not fit in {dtype}")
        return Scalar(self.graph, self.graph.constant(number, dtype))

    def _output(self, function: str, argument: Argument | None, dtype: str) -> int | None:
        if argument is None:
            return None
        output = self.types(argument) if type(argument) is int else None
        if output is None or not self.types.is_scalar(argument):
            got = f"shape {output.shape}" if output else "no tensor"
            raise ValueError(f"{function} must return a scalar tensor, got {got}")
        if dtype == "bool" and getattr(output, "dtype", type(output)) not in (torch.bool, bool):
            raise TypeError(
                f"mask_mod must return a boolean, got {getattr(output, 'dtype', output)}"
            )
        return self._operand(argument, dtype).number


lowered = functools.lru_cache(256)(Lowered)


def for_lengths(
    traced: Tape,
    signature: Signature,
    dtype: torch.dtype,
    longest: int,
    lengths: Sequence[int],
    bounds: dict[int, int] | None,
) -> Lowered:
    """Lowers with int32 indices if they cannot overflow, and otherwise with torch's int64.

    `bounds` gives the largest magnitude of each symbolic integer, by its index in `signature`.
    """
    if all(kind is not int or abs(x) < 2**31 for kind, x in signature):
        narrow = lowered(traced, signature, dtype, longest, torch.int32)
        limit = narrow.longest_in_int32
        if bounds:
            bounds = {narrow.numbers[~index]: x for index, x in bounds.items()}
            limit = overflow.longest_without_overflow(
                narrow.graph, narrow.dependences, longest, bounds
            )
        if limit == longest or all(n <= limit for n in lengths):
            return narrow
    return lowered(traced, signature, dtype, longest, torch.int64)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
