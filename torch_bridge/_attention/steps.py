"""The operands and results of the forward pass, the backward pass, and their derivatives.

Operands have jaxattn's names and axes, except that the heads axis comes before the sequence axis
(the rows), as in torch.
"""

import dataclasses
import functools
import json
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from jaxattn._core.operands import AXES, DIFFERENTIABLE, ROW_OPERANDS, Options, Pass
from jaxattn._score_functions.program import Functions

Tensors = dict[str, torch.Tensor]
Value = TypeVar("Value")

_DERIVATIVE_SUFFIXES = re.compile(r"(_grad|_(co)?tangent\d*)+$")


class Transform(NamedTuple):
    """A JAX transform of a pass, with respect to the named operands.

    "jvp" takes a tangent of each of those, and gives the results' tangents under the results'
    names. "vjp" takes a cotangent of each result, and gives the named operands' gradients.
    """

    kind: Literal["jvp", "vjp", "vmap"]
    names: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Step(Pass):
    """Describes one attention pass: forward or backward, with any jvp, vjp and vmap around it.

    The fused kernels run only steps without transforms. The `xla` back end runs the others.
    """

    order: int = 0  # 0 for the forward pass, and 1 for the backward pass.
    heads_first: bool = True  # Exports of the first release have rows before heads.
    # Whether query, key and value all have the full batch shape. Under vmap, one may broadcast.
    full_batch: bool = True
    transforms: tuple[Transform, ...] = ()  # From the innermost to the outermost.
    with_lse: bool = False  # Whether a forward pass also gives a differentiable log-sum-exp.

    def backward(self, wanted: Collection[str]) -> "Step":
        """Returns the backward pass of this forward pass, with gradients for `wanted`."""
        terms = tuple(name for name in wanted if "_term" in name)
        return dataclasses.replace(
            self, order=1, bias_grad="bias" in wanted, term_grads=terms, mapped_axes=0
        )

    def transformed(self, kind: Literal["jvp", "vjp", "vmap"], names: Iterable[str]) -> "Step":
        transforms = (*self.transforms, Transform(kind, tuple(names)))
        return dataclasses.replace(self, transforms=transforms)

    def inner(self) -> "Step":
        """Returns this step without its outermost transform."""
        return dataclasses.replace(self, transforms=self.transforms[:-1])

    @property
    def suffix(self) -> str:
        """The suffix of the names of the outermost transform's tangents or cotangents."""
        depth = len(self.transforms)
        word = "_tangent" if self.transforms[-1].kind == "jvp" else "_cotangent"
        return word if depth == 1 else f"{word}{depth}"

    def split(self, operands: dict[str, Value]) -> tuple[dict[str, Value], dict[str, Value]]:
        """Returns the inner step's operands, and the (co)tangents without their suffix."""
        suffix = self.suffix
        return (
            {name: x for name, x in operands.items() if not name.endswith(suffix)},
            {name.removesuffix(suffix): x for name, x in operands.items() if name.endswith(suffix)},
        )


@functools.lru_cache(256)
def encode(step: Step) -> str:
    return json.dumps(dataclasses.asdict(step))


@functools.lru_cache(256)
def decode(text: str, names: str) -> Step:
    """The inverse of `encode`. It also reads the JSON of earlier releases, with fewer fields."""
    given = names.split()
    fields = {"heads_first": False, "full_batch": False} | json.loads(text)
    fields["order"] = int("out_grad" in given)
    if "transforms" not in fields and "query_grad_cotangent" in given:  # A second derivative.
        fields["transforms"] = [("vjp", [n for n in (*DIFFERENTIABLE, "out_grad") if n in given])]
    options, transforms = fields.pop("options"), fields.pop("transforms", ())
    fields["term_grads"] = tuple(fields.get("term_grads", ()))
    if options.get("functions"):
        options["functions"] = Functions.from_json(options["functions"])
    return Step(
        Options(**options | {"window": tuple(options["window"])}),
        transforms=tuple(Transform(kind, tuple(names)) for kind, names in transforms),
        **fields,
    )


def swap_heads_and_rows(tensors: Tensors) -> Tensors:
    return {name: x.transpose(-3, -2) if has_rows(name) else x for name, x in tensors.items()}


@functools.cache
def has_rows(name: str) -> bool:
    """Whether the operand, or a derivative of one, has a vector per head and row."""
    return _DERIVATIVE_SUFFIXES.sub("", name) in ROW_OPERANDS


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def result_names(step: Step, names: Collection[str]) -> list[str]:
    for transform in reversed(step.transforms):
        if transform.kind == "vjp":
            return [f"{name}_grad" for name in transform.names]
    if step.order == 0:
        return ["out", *["stats"] * (not step.transforms), *["lse"] * step.with_lse]
    given = [n for n in DIFFERENTIABLE if n in names and (n != "bias" or step.bias_grad)]
    return [f"{name}_grad" for name in (*given, *step.term_grads)]


def log_sum_exp(stats: torch.Tensor) -> torch.Tensor:
    return stats[..., 0] + stats[..., 1].log()


def allocate_results(step: Step, operands: Tensors) -> Tensors:
    """Returns empty results, whose sizes and strides may be symbolic."""
    if step.transforms:
        return {
            name: _rows_first(x, x.shape) if has_rows(name) else x.new_empty(x.shape)
            for name, x in _like_transformed_results(step, operands).items()
        }
    query, key, value = operands["query"], operands["key"], operands["value"]
    batch = None if step.full_batch else _batch_shape(operands)
    if step.order == 0:
        out = _laid_out_as(query, batch, value.shape[-1])
        *rows, _ = out.shape
        stats = out.new_empty(*rows, 2, dtype=accumulator_dtype(out.dtype))
        return {
            "out": out,
            "stats": stats,
            **({"lse": stats.new_empty(rows)} if step.with_lse else {}),
        }
    results = {
        "query_grad": _laid_out_as(query, batch),
        "key_grad": _laid_out_as(key, batch),
        "value_grad": _laid_out_as(value, batch),
    }
    if step.bias_grad or step.term_grads or "sinks" in operands:
        leading = results["query_grad"].shape[:-2]  # The batch axes and the heads.
        accumulator = accumulator_dtype(query.dtype)
        if step.bias_grad:
            shape = (*leading[: step.mapped_axes], *operands["bias"].shape[step.mapped_axes :])
            results["bias_grad"] = query.new_empty(shape, dtype=accumulator)
        if "sinks" in operands:
            results["sinks_grad"] = query.new_empty(leading, dtype=accumulator)
        extents = {"t": query.shape[-2], "s": key.shape[-2]}
        extents["r"] = torch.sym_max(extents["t"] + extents["s"] - 1, 0)
        for name in step.term_grads:  # Autograd sums each over its term's broadcast axes.
            term_shape = [extents[axis] for axis in AXES[name][1:]]
            results[f"{name}_grad"] = query.new_empty(*leading, *term_shape, dtype=accumulator)
    return results


def _like_transformed_results(step: Step, operands: Tensors) -> Tensors:
    """Returns tensors with the results' shapes and dtypes, for fake or meta operands."""
    kind, names = step.transforms[-1]
    if kind == "vjp":
        return {f"{name}_grad": operands[name] for name in names}
    if kind == "jvp":
        results = allocate_results(step.inner(), step.split(operands)[0])
        return {name: x for name, x in results.items() if name != "stats"}
    example = {name: operands[name].new_empty(operands[name].shape[1:]) for name in names}
    results = allocate_results(step.inner(), operands | example)
    return {name: x.expand(operands[names[0]].shape[0], *x.shape) for name, x in results.items()}


def _batch_shape(operands: Tensors) -> list[Any]:
    rank = operands["query"].ndim - 3
    extents = zip(*(x.shape[:rank] for x in operands.values()), strict=True)
    return [next((n for n in axis if n != 1), 1) for axis in extents]


def _laid_out_as(x: torch.Tensor, batch: list[Any] | None, dim: Any = None) -> torch.Tensor:
    """Returns an empty tensor like `x`, with the given batch shape and last dim, if any.

    As with torch's own attention, its heads and rows are in the same memory order as those of `x`.
    """
    if batch is None and x.is_contiguous() and (dim is None or dim == x.shape[-1]):
        return torch.empty_like(x)
    *own_batch, heads, rows, own_dim = x.shape
    shape = (*(batch or own_batch), heads, rows, own_dim if dim is None else dim)
    *_, head_stride, row_stride, _ = x.stride()
    if heads == 1 or rows == 1 or head_stride > row_stride:
        return x.new_empty(shape)
    return _rows_first(x, shape)


def _rows_first(like: torch.Tensor, shape: Sequence[Any]) -> torch.Tensor:
    *batch, heads, rows, dim = shape
    strides, stride = [dim, heads * dim, 1], rows * heads * dim
    for extent in reversed(batch):
        strides.insert(0, stride)
        stride = stride * extent
    return like.new_empty_strided(shape, strides)
