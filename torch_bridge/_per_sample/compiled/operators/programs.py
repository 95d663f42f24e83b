"""Writes a graph as a Python function, either to run as it is or for torch.compile to read."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_bridge._compat import tracing
from torch_bridge._per_sample.compiled.operators import generators
from torch_bridge._per_sample.compiled.operators.graph import Graph, Step, Value, values_in

# A program takes the graph's inputs and constants. It returns the outputs, or else the index of
# the first step whose results differ from the trace's.
Program = Callable[..., list[torch.Tensor] | int]

_aten: Any = torch.ops.aten
_LITERALS = {"torch": torch, "device": torch.device, "inf": math.inf, "nan": math.nan}
# These operators' result shapes and strides depend only on those of their operands.
_PREDICTABLE = {_aten.mm, _aten.bmm, _aten.addmm, _aten.cat, _aten.sum, _aten.mean, _aten.embedding}
# These operators produce random numbers that do not depend on an operand's values.
_PURE_DRAWS = {
    *(_aten.rand, _aten.randn, _aten.randint, _aten.randperm, _aten.rand_like, _aten.randn_like),
    *(_aten.uniform_, _aten.normal_),
}
_MASKS = {_aten.bernoulli_.float, _aten.bernoulli.p}


class _Line(NamedTuple):
    text: str
    values: list[Value]  # The values that the line defines or uses.


def eager(graph: Graph) -> Program:
    """Returns a program that calls the operators directly, with each check where it was recorded.

    A chain of views becomes one `as_strided`, or nothing if it ends where it began. That is valid
    only if every operator lays out its results as it did in the trace, so the program checks that
    too.
    """
    names: dict[str, Any] = {
        "as_strided": torch.as_strided,
        "states_of": lambda: generators.states_of(graph.devices),
        "draw_again": generators.draw_again,
    }
    lines: list[_Line] = []
    in_grad_mode = False
    made, used = {*graph.inputs, *graph.constants}, graph.used_values()
    repeated = {step.repeats for step in graph.steps}
    numbers = {step: number for number, step in enumerate(graph.steps)}

    def make_views(values: list[Value]) -> None:
        for value in values:
            if value not in made:
                made.add(value)
                base, (shape, strides, offset, _) = _base_of(value), value.layout
                text = f"{value} = as_strided({base}, {shape}, {strides}, {offset})"
                lines.append(_Line(text, [value, base]))

    for step, number in numbers.items():
        results = list(values_in(step.results))
        if step.is_view and all(_base_of(x) is not x for x in results):
            continue
        make_views(operands := step.operands())
        names[function := f"f{number}"] = tracing.fastest_binding(step.operator)
        if step.in_grad_mode != in_grad_mode and not (step.is_check or _is_predictable(step)):
            in_grad_mode = step.in_grad_mode
            lines.append(_Line(f"torch.set_grad_enabled({in_grad_mode})", []))
        if step in repeated:
            lines.append(_Line(f"s{number} = states_of()", []))
        call = f"{function}({_arguments(step)})"
        if step.repeats:
            call = f"draw_again(s{numbers[step.repeats]}, {function}, {_arguments(step)})"
        if step.is_check:
            lines.append(
                _Line(f"if repr({call}) != {repr(step.results)!r}: return {number}", operands)
            )
            continue
        lines.append(_Line(_assignment(step, call), operands + results))
        made.update(results)
        for x in () if _is_predictable(step) else filter(used.__contains__, results):
            differs = f"{x}.shape != {x.layout.shape} or {x}.stride() != {x.layout.strides}"
            lines.append(_Line(f"if {differs}: return {number}", [x]))
    make_views(graph.outputs)
    return function_from(_source(graph, lines), names)


def source_for_a_compiler(graph: Graph) -> str | None:
    """Returns the source of a program without checks, or None if a draw cannot be repeated.

    A compiler uses its own random numbers, which cannot be rewound. So where a checkpoint repeats a
    draw, the program saves the first result and reuses it.
    """
    inputs = [*graph.inputs, *graph.constants]
    lines = [_Line(f"# {x}: {x.layout}", []) for x in inputs]
    numbers = {step: number for number, step in enumerate(graph.steps)}
    kept = {step.repeats: f"k{numbers[step.repeats]}" for step in graph.steps if step.repeats}
    for step in graph.steps:
        text: str | None = _call_for_a_compiler(step)
        if step in kept:
            text = _keeping_the_draw(step, text, kept[step])
        elif step.repeats:
            text = _with_the_kept_draw(step, kept[step.repeats])
        if text is None:
            return None
        lines.append(_Line(text, [*step.operands(), *values_in(step.results)]))
    return _source(graph, lines)


def _call_for_a_compiler(step: Step) -> str:
    outs = [name for name, x in step.kwargs.items() if x in step.written]
    if (
        len(outs) == len(step.written) == 1
        and len({x.layout.element_type for x in step.operands()}) == 1
    ):
        # Dynamo refuses an `out` that is not contiguous.
        others = {name: x for name, x in step.kwargs.items() if name not in outs}
        arguments = _arguments(dataclasses.replace(step, kwargs=others))
        return f"{step.written[0]}.copy_(torch.ops.{step.operator.overloadpacket}({arguments}))"
    # `_unsafe_view` returns a view, but its schema does not tell the compiler so.
    operator = _aten.view.default if step.operator is tracing.unsafe_view() else step.operator
    return _assignment(step, f"torch.ops.{operator}({_arguments(step)})")


def _keeping_the_draw(step: Step, text: str | None, kept: str) -> str | None:
    if step.operator is _aten.native_dropout.default:
        return f"{text}; {kept} = {step.results[1]}"
    (draw, *_) = (*step.written, *values_in(step.results))
    if step.operator in _MASKS:
        return f"{text}; {kept} = {draw} != 0"
    return (
        f"{text}; {kept} = {draw}.clone()" if step.operator.overloadpacket in _PURE_DRAWS else None
    )


def _with_the_kept_draw(step: Step, kept: str) -> str:
    if step.operator is _aten.native_dropout.default:
        (x, rate, *_), (result, mask) = step.args, step.results
        scale = 1 / (1 - rate) if rate < 1 else 0.0
        return f"{result}, {mask} = {x} * {kept} * {scale}, {kept}"
    if step.written:
        return f"{step.written[0]}.copy_({kept})"
    return f"{step.results} = {kept}.to({step.results.layout.element_type[0]}, copy=True)"


def function_from(source: str, names: dict[str, Any] | None = None) -> Program:
    namespace = {"__name__": __name__, **_LITERALS, **(names or {})}
    exec(compile(source, "<graph of a compiled loss>", "exec"), namespace)
    return namespace["replay"]


def _source(graph: Graph, lines: list[_Line]) -> str:
    """Returns the function's source. It deletes each value after its last use, to free memory."""
    inputs = [*graph.inputs, *graph.constants]
    body, alive = [f"return {graph.outputs}"], {*inputs, *graph.outputs}
    for text, values in reversed(lines):
        if dead := [x for x in dict.fromkeys(values) if x not in alive]:
            body.append(f"del {', '.join(map(repr, dead))}")
            alive.update(dead)
        body.append(text)
    return "\n ".join([f"def replay({', '.join(map(repr, inputs))}):", *reversed(body)])


def _base_of(value: Value) -> Value:
    """Returns the earliest value in a chain of views from which `as_strided` can make `value`."""
    while value.viewed and value.viewed.layout.element_type == value.layout.element_type:
        value = value.viewed
    return value


def _is_predictable(step: Step) -> bool:
    return torch.Tag.pointwise in step.operator.tags or step.operator.overloadpacket in _PREDICTABLE


def _arguments(step: Step) -> str:
    named = (f"{name}={_literal(x)}" for name, x in step.kwargs.items())
    return ", ".join([*map(_literal, step.args), *named])


def _literal(x: Any) -> str:
    if isinstance(x, list | tuple):
        return f"[{', '.join(map(_literal, x))}]"
    return f"complex({x.real!r}, {x.imag!r})" if isinstance(x, complex) else repr(x)


def _assignment(step: Step, call: str) -> str:
    def target(x: Any) -> str:
        is_several = isinstance(x, list | tuple)
        return f"[{', '.join(map(target, x))}]" if is_several else "_" if x is None else repr(x)

    return f"{target(step.results)} = {call}" if any(values_in(step.results)) else call
