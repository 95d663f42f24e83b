"""Turns a tape into the graph that both frameworks share, and has that split for the kernels."""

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
_ONLY_WITH_TWO = (torch.min, torch.max, torch.Tensor.min, torch.Tensor.max)  # Or they reduce.


class Fused(NamedTuple):
    """A tape's program and terms. `text` is the program as our operators take it."""

    plan: hoisting.Plan
    text: str


class Lowered:
    """A tape as a graph, with the way in which torch computes each of its values."""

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
        # The graph's value for each value of the tape, and for each captured tensor.
        self.numbers = {tape.SCORE: Graph.score}
        for n in range(tape.BATCH, tape.ARGUMENTS):
            self.numbers[n] = self.graph.apply("cast", _name(indices), n)
        # Where a graph's value is one of those, its call or the place of its captured tensor.
        self.sources: dict[int, Call | int] = {}
        self.broadcasts: set[int] = set()  # The values whose calls need no vmap.
        for place, (kind, _) in enumerate(signature):
            if isinstance(kind, torch.dtype):
                self.numbers[~place] = self._opaque("a captured tensor", ~place, [])
                self.sources[self.numbers[~place]] = place
        for number, call in enumerate(traced.calls, tape.ARGUMENTS):
            self._add(number, call)
        self.score = self._output("score_mod", traced.score, _name(dtype))
        self.mask = self._output("mask_mod", traced.mask, "bool")
        if self.score == Graph.score:
            self.score = None
        self.dependences = dependences(self.graph, longest)
        self.longest_in_int32 = overflow.longest_without_overflow(
            self.graph, self.dependences, longest
        )
        self.is_static: list[bool] = []  # Whether a value is made of positions and numbers alone.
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
        if call[0] in _ONLY_WITH_TWO and len(tensors) != 2:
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
        if (place := pointwise.FILLS_WITH_ARGUMENT.get(name)) is not None:
            given = args[place] if place < len(args) else dict(kwargs).get("fill_value")
            return self._operand(given, dtype).number if type(given) is int else None
        rule = pointwise.RULES.get(name.removeprefix("logical_"))
        if rule is None or not all(type(x) is int or x[0] == "constant" for x in args):
            return None
        within = self._dtype_within(name, call, result.dtype)
        if within == "bool" and name in ("add", "mul"):
            rule = pointwise.RULES["or" if name == "add" else "and"]
        condition = pointwise.CONDITIONS.get(name, ())

        def operand(place: int | str, x: Argument) -> Any:
            return self._operand(x, "bool" if place in condition else within)

        try:
            operands = [operand(place, x) for place, x in enumerate(args)]
            keywords = {name: operand(name, x) for name, x in kwargs}
            inspect.signature(rule).bind(*operands, **keywords)
        except (TypeError, OverflowError):  # The rule lacks a keyword, or a number does not fit.
            return None
        found = rule(*operands, **keywords)
        return None if found is NotImplemented else found.to(dtype).number

    def _dtype_within(self, name: str, call: Call, result: torch.dtype) -> str:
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
        found = self.types(argument) if type(argument) is int else None
        if found is None or not self.types.is_scalar(argument):
            got = f"shape {found.shape}" if found else "no tensor"
            raise ValueError(f"{function} must return a scalar tensor, got {got}")
        if dtype == "bool" and getattr(found, "dtype", type(found)) not in (torch.bool, bool):
            raise TypeError(f"mask_mod must return a boolean, got {getattr(found, 'dtype', found)}")
        return self._operand(argument, dtype).number


lowered = functools.lru_cache(256)(Lowered)


def for_lengths(
    traced: Tape, signature: Signature, dtype: torch.dtype, longest: int, lengths: Sequence[int]
) -> Lowered:
    """torch's eager code has int64 indices. The kernels' int32 serves where it gives the same."""
    if all(kind is not int or abs(x) < 2**31 for kind, x in signature):
        narrow = lowered(traced, signature, dtype, longest, torch.int32)
        limit = narrow.longest_in_int32
        if limit == longest or all(n <= limit for n in lengths):
            return narrow
    return lowered(traced, signature, dtype, longest, torch.int64)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
