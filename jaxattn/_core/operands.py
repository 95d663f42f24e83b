"""The vocabulary that every layer shares: operands by name, their axes, and a call's options."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np

from jaxattn._score_functions.blocks import BLOCK
from jaxattn._score_functions.program import MAX_TERMS, TERM_AXES, Functions, term_name

Arrays = dict[str, jax.Array]
Shape = tuple[int, ...]

# Every operand has the same number of leading batch axes, each of full size or 1, and then these:
# t queries, s keys, h heads, k key heads, d head dim, e value dim, 2 a pair of numbers, r the
# scores' diagonals, and m and n their blocks along the queries and along the keys.
_TERMS = {term_name(kind, i): axes for kind, axes in TERM_AXES.items() for i in range(MAX_TERMS)}
AXES = {
    "query": "thd",
    "key": "skd",
    "value": "ske",
    "bias": "hts",
    "mask": "hts",
    "query_lengths": "",
    "key_lengths": "",
    "query_offset": "",
    "query_segments": "t",
    "key_segments": "s",
    "seeds": "h2",
    "sinks": "h",
    "out": "the",
    "stats": "ht2",
    "out_grad": "the",
    "query_grad": "thd",
    "key_grad": "skd",
    "value_grad": "ske",
    "bias_grad": "hts",
    "sinks_grad": "h",
    "sink_grad": "ht",  # What the kernels write: sinks_grad before the sum over queries.
    "lse_grad": "ht",  # The cotangent of each row's log-sum-exp.
    "blocks": "hmn",  # Whether a mask function hides all, some or none of each block of scores.
    **_TERMS,
    **{f"{name}_grad": axes for name, axes in _TERMS.items()},
}
DIFFERENTIABLE = ("query", "key", "value", "bias", "sinks")
ROW_OPERANDS = frozenset(name for name, axes in AXES.items() if axes.endswith(("d", "e")))

NO_LIMIT = 2**40  # A window wider than any position plus an int32 offset.


class Typed(Protocol):
    """An array, or a description of one."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments that are not arrays, after checking."""

    scale: float
    window: tuple[int, int] = (NO_LIMIT, NO_LIMIT)  # Causality is a right window of 0.
    dropout_rate: float = 0.0
    softcap: float = 0.0
    allow_tf32: bool = False
    implementation: str | None = None
    functions: Functions | None = None


@dataclasses.dataclass(frozen=True)
class Pass:
    """A forward pass or, when `out_grad` is among the operands, a backward pass."""

    options: Options
    bias_grad: bool = False
    # The leading batch axes that vmap added. A bias that is shared along one of them still gets a
    # gradient per example, where along the caller's own axes it gets their sum.
    mapped_axes: int = 0
    # The score function's terms that get a gradient, per example and head, for the caller to sum.
    term_grads: tuple[str, ...] = ()

    def under_vmap(self) -> Self:
        return dataclasses.replace(self, mapped_axes=self.mapped_axes + 1)


class Sizes(NamedTuple):
    """The sizes of a call's axes."""

    batch: Shape
    queries: int
    keys: int
    heads: int
    key_heads: int
    head_dim: int
    value_dim: int

    @classmethod
    def of(cls, operands: Mapping[str, Typed]) -> "Sizes":
        *batch, queries, heads, head_dim = operands["query"].shape
        keys, key_heads, value_dim = operands["value"].shape[-3:]
        extents = zip(*(x.shape[: len(batch)] for x in operands.values()), strict=True)
        full = tuple(next((n for n in axis if n != 1), 1) for axis in extents)
        return cls(full, queries, keys, heads, key_heads, head_dim, value_dim)

    @property
    def empty(self) -> bool:
        return 0 in self.batch or 0 in self[1:]

    def shape(self, name: str) -> Shape:
        """The operand's shape when it is broadcast along no axis."""
        t, s = self.queries, self.keys
        others = 2, max(t + s - 1, 0), -(-t // BLOCK), -(-s // BLOCK)
        extents = dict(zip("tshkde2rmn", (*self[1:], *others), strict=True))
        return (*self.batch, *(extents[axis] for axis in AXES[name]))


class Variant(NamedTuple):
    """What the choice of back end and the compiled kernels depend on. Both passes share it."""

    dtype: str
    head_dim: int
    value_dim: int
    bias_dtype: str | None = None
    mask: bool = False
    segments: bool = False
    dropout: bool = False
    softcap: bool = False
    split_float32: bool = False  # A GPU uses three TF32 products in place of one.
    functions: Functions | None = None

    @classmethod
    def of(cls, options: Options, operands: Mapping[str, Typed]) -> "Variant":
        query, value, bias = operands["query"], operands["value"], operands.get("bias")
        bias_dtype = None if bias is None else bias.dtype.name
        dims = query.shape[-1], value.shape[-1]
        return cls.of_names(options, operands, query.dtype.name, *dims, bias_dtype)

    @classmethod
    def of_names(
        cls,
        options: Options,
        names: Collection[str],
        dtype: str,
        head_dim: int,
        value_dim: int,
        bias_dtype: str | None,
    ) -> "Variant":
        features = "mask" in names, "query_segments" in names, "seeds" in names
        split = dtype == "float32" and not options.allow_tf32
        settings = bool(options.softcap), split, options.functions
        return cls(dtype, head_dim, value_dim, bias_dtype, *features, *settings)

    def __str__(self) -> str:
        features = [name for name in self._fields[3:8] if getattr(self, name)]
        features += [f"{x}_mod" for x in ("score", "mask") if getattr(self.functions, x, None)]
        words = ", ".join([self.dtype, *features]).replace("bias_dtype", "bias")
        return f"{words}, head dim {self.head_dim} and value dim {self.value_dim}"


def differentiable(options: Options) -> list[str]:
    """Names the operands that can have a gradient, if the call has them."""
    functions = options.functions
    terms = [functions.names[slot] for slot in functions.differentiable] if functions else []
    return [*DIFFERENTIABLE, *terms]


def check_element_count(count: int) -> None:
    """A broadcast operand can have so many elements that a result's size in bytes overflows."""
    if count > 2**48:
        raise ValueError(f"query, key and value may each have at most 2**48 elements, got {count}")


def accumulator_dtype(dtype: Any) -> np.dtype[Any]:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def result_types(step: Pass, operands: Mapping[str, Typed]) -> dict[str, jax.ShapeDtypeStruct]:
    sizes = Sizes.of(operands)
    dtype = operands["query"].dtype
    wide = accumulator_dtype(dtype)
    if "out_grad" not in operands:
        dtypes = {"out": dtype, "stats": wide}
    else:
        dtypes = dict.fromkeys(("query_grad", "key_grad", "value_grad"), dtype)
        if "sinks" in operands:
            dtypes["sinks_grad"] = wide
        dtypes |= {f"{name}_grad": wide for name in step.term_grads}
    results = {name: jax.ShapeDtypeStruct(sizes.shape(name), t) for name, t in dtypes.items()}
    if step.bias_grad:
        shape = sizes.batch[: step.mapped_axes] + operands["bias"].shape[step.mapped_axes :]
        results["bias_grad"] = jax.ShapeDtypeStruct(shape, wide)
    return results
