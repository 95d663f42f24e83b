"""Takes the tensors out of a microbatch's result, and builds such a result from other tensors."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_bridge._factors.gradients import Gradients
from torch_bridge._per_sample.batch.auxiliary import Aux
from torch_bridge._per_sample.compiled.python.objects import is_value

Result = tuple[torch.Tensor, dict[str, Gradients], Aux]
# It takes a graph's outputs, followed by the trained parameters.
_Build = Callable[[Sequence[Any]], Any]


class Template:
    """It goes by no field's name, so it also covers what `Gradients` gains later.

    Attributes:
        refusal: Describes a part that is neither a tensor nor a plain value, if there is one.
    """

    def __init__(
        self, result: Result, parameters: Mapping[str, Any], tensors: list[torch.Tensor]
    ) -> None:
        """Appends the result's tensors to `tensors`, and keeps none of them."""
        self.refusal: str | None = None
        places = {id(p): i - len(parameters) for i, p in enumerate(parameters.values())}
        self._build = self._builder(places, tensors, result)

    def build(self, outputs: Sequence[torch.Tensor], parameters: Mapping[str, Any]) -> Result:
        return self._build([*outputs, *parameters.values()])

    def _builder(self, places: dict[int, int], tensors: list[torch.Tensor], x: Any) -> _Build:
        kind, builder = type(x), functools.partial(self._builder, places, tensors)
        if isinstance(x, torch.Tensor):
            if id(x) not in places:
                places[id(x)] = len(tensors)
                tensors.append(x)
            return operator.itemgetter(places[id(x)])
        if kind is Aux:
            return _for_aux(x._replace(leaves=[]), builder(x.leaves))
        if kind is Gradients:
            return _for_gradients(builder(vars(x)))
        if kind is dict:
            return _for_dict(list(x), list(map(builder, x.values())))
        if isinstance(x, list | tuple):
            return _for_sequence(getattr(kind, "_make", kind), list(map(builder, x)))
        if not is_value(kind):
            self.refusal = f"its gradients hold an object of type {kind.__name__}"
        return _for_constant(x if is_value(kind) else None)


def _for_constant(x: Any) -> _Build:
    return lambda _: x


def _for_sequence(make: Callable[[Any], Any], items: list[_Build]) -> _Build:
    return lambda tensors: make([build(tensors) for build in items] if items else ())


def _for_dict(keys: list[Any], values: list[_Build]) -> _Build:
    return lambda tensors: dict(zip(keys, [build(tensors) for build in values], strict=True))


def _for_aux(aux: Aux, leaves: _Build) -> _Build:
    return lambda tensors: aux._replace(leaves=leaves(tensors))


def _for_gradients(fields: _Build) -> _Build:
    def build(tensors: Sequence[Any]) -> Gradients:
        gradients = object.__new__(Gradients)
        gradients.__dict__ = fields(tensors)
        return gradients

    return build
