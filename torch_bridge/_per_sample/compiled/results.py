"""Flattens a microbatch's result into tensors, and rebuilds it from the tensors of a replay."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_bridge._compat import pytree
from torch_bridge._factors.gradients import Gradients
from torch_bridge._per_sample.batch.auxiliary import Aux
from torch_bridge._per_sample.compiled.python.objects import is_value

Result = tuple[torch.Tensor, dict[str, Gradients], Aux]


class Template:
    """The structure of a result, as a generated Python expression that rebuilds it.

    It walks all attributes of `Gradients` without naming them, so a new one needs no change here.

    Attributes:
        refusal: Describes a part that is neither a tensor nor a plain value, if there is one.
    """

    def __init__(
        self, result: Result, parameters: Mapping[str, Any], tensors: list[torch.Tensor]
    ) -> None:
        """Appends the result's tensors to `tensors`. The template itself holds none of them."""
        self.refusal: str | None = None
        self._constants: dict[str, Any] = {}
        expressions = {id(p): f"parameters[{name!r}]" for name, p in parameters.items()}
        expression = self._expression_for(result, expressions, tensors)
        self._build = eval(f"lambda tensors, parameters: {expression}", self._constants)

    def build(self, tensors: Sequence[torch.Tensor], parameters: Mapping[str, Any]) -> Result:
        return self._build(tensors, parameters)

    def _expression_for(
        self, x: Any, expressions: dict[int, str], tensors: list[torch.Tensor]
    ) -> str:
        kind = type(x)
        if isinstance(x, torch.Tensor):
            if id(x) not in expressions:
                expressions[id(x)] = f"tensors[{len(tensors)}]"
                tensors.append(x)
            return expressions[id(x)]
        if kind is Gradients:
            fields = self._expression_for(vars(x), expressions, tensors)
            return f"{self._constant(_gradients_with)}({fields})"
        if kind is dict:
            items = (
                f"{key!r}: {self._expression_for(y, expressions, tensors)}" for key, y in x.items()
            )
            return f"{{{', '.join(items)}}}"
        if isinstance(x, list | tuple):
            listed = f"[{', '.join(self._expression_for(y, expressions, tensors) for y in x)}]"
            return listed if kind is list else f"{self._constant(_maker_of(kind))}({listed})"
        if is_value(kind) or isinstance(x, pytree.TreeSpec):
            return self._constant(x)
        self.refusal = f"its gradients hold an object of type {kind.__name__}"
        return "None"

    def _constant(self, x: Any) -> str:
        self._constants[name := f"c{id(x)}"] = x
        return name


def _maker_of(kind: type) -> Any:
    return getattr(kind, "_make", kind)  # A named tuple's constructor does not take a list.


def _gradients_with(fields: dict[str, Any]) -> Gradients:
    gradients = object.__new__(Gradients)
    gradients.__dict__ = fields
    return gradients
