"""The torch calls that a score or mask function has made, and the types of their results."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from torch_bridge._attention.flex import pointwise
from torch_bridge._compat.isolation import isolated

# A tape's first values are the function's arguments, and then come the results of its calls.
SCORE, BATCH, HEAD, QUERY, KEY = range(5)
ARGUMENTS = 5

# An argument is one of: the number of a value; `~i`, for the i-th captured tensor or Python number;
# or a tagged tuple: ("constant", x), ("tuple", *items), ("list", *items) or ("slice", *items).
Argument = Any
Call = tuple[Callable[..., Any], tuple[Argument, ...], tuple[tuple[str, Argument], ...]]
# For each captured tensor its dtype and shape, and for each captured number its type and value.
Signature = tuple[tuple[Any, Any], ...]

GET_ITEM = torch.Tensor.__getitem__
_CONTAINERS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "list": list,
    "slice": lambda items: slice(*items),
}


class Untraceable(Exception):
    """A score or mask function does something that cannot be recorded. The message says what."""


class Tape(NamedTuple):
    """The recorded calls of a score and a mask function, and the result of each.

    Captured tensors and numbers are held by index, so the same code always gives an equal tape.
    """

    calls: tuple[Call, ...]
    score: Argument | None
    mask: Argument | None


class Type(NamedTuple):
    """The dtype and shape of a value for one score. Sizes are 1 unless the tape `needs_sizes`."""

    dtype: torch.dtype
    shape: tuple[int, ...] = ()


def resolved(argument: Argument, look_up: Callable[[int], Any]) -> Any:
    """Rebuilds an argument, with `look_up(number)` for each value or captured item in it."""
    if type(argument) is int:
        return look_up(argument)
    tag, *items = argument
    return (
        items[0] if tag == "constant" else _CONTAINERS[tag]([resolved(x, look_up) for x in items])
    )


def arguments_of(call: Call, look_up: Callable[[int], Any]) -> tuple[list[Any], dict[str, Any]]:
    _, args, kwargs = call
    return [resolved(x, look_up) for x in args], {name: resolved(x, look_up) for name, x in kwargs}


def references(call: Call) -> list[int]:
    """Returns the numbers of the values and captured items that a call reads."""
    numbers: list[int] = []
    arguments_of(call, numbers.append)
    return numbers


def indices_of(call: Call) -> Sequence[int] | None:
    """Returns the indices if the call is `x[i, j, ...]`, with no slice, list, None or ellipsis."""
    func, args, _ = call
    if func is not GET_ITEM:
        return None
    tag, *indices = ("tuple", args[1]) if type(args[1]) is int else args[1]
    return indices if tag == "tuple" and all(type(x) is int for x in indices) else None


@functools.lru_cache(256)
def needs_sizes(calls: tuple[Call, ...]) -> bool:
    """Whether the sizes of captured tensors may decide what the calls mean, as in `squeeze`."""
    return not all(
        call[0] in pointwise.NAMES or call[0] is F.embedding or indices_of(call) for call in calls
    )


def signature_of(captured: Sequence[Any], with_sizes: bool) -> Signature:
    """Describes the captured values for a cache key. Without sizes, one plan fits all lengths."""
    return tuple(
        (x.dtype, tuple(map(int, x.shape)) if with_sizes else (1,) * x.ndim)
        if isinstance(x, torch.Tensor)
        else (type(x), x)
        for x in captured
    )


class Types:
    """Finds the dtype and the shape of each value of a tape."""

    def __init__(
        self,
        calls: Sequence[Call],
        signature: Signature,
        score: torch.dtype,
        indices: torch.dtype = torch.int32,
    ) -> None:
        self._signature = signature
        self._values = [Type(score), *[Type(indices)] * (ARGUMENTS - 1)]
        for call in calls:
            self._values.append(self._result_of(call))

    def __call__(self, number: int) -> Any:
        """Returns a tensor's Type, or a captured number itself."""
        if number >= 0:
            return self._values[number]
        kind, detail = self._signature[~number]
        return Type(kind, detail) if isinstance(kind, torch.dtype) else detail

    def is_scalar(self, number: int) -> bool:
        return not getattr(self(number), "shape", ())

    def is_lookup(self, call: Call) -> bool:
        """Whether the call indexes a tensor's first axes, with one integer each."""
        indices = list(map(self, indices_of(call) or ()))
        integers = Type(torch.int32), Type(torch.int64)
        is_plain = all(type(x) is int or x in integers for x in indices)
        return is_plain and 0 < len(indices) <= len(self(call[1][0]).shape)

    def _result_of(self, call: Call) -> Type:
        if self.is_lookup(call):
            table = self(call[1][0])
            return Type(table.dtype, table.shape[len(indices_of(call) or ()) :])
        if call[0] is F.embedding:
            indices, weight = map(self, call[1][:2])
            return Type(weight.dtype, (*indices.shape, *weight.shape[1:]))
        inputs: Any = tuple((x, type(self(x)), self(x)) for x in references(call))
        return _result_type(call, inputs)


@functools.lru_cache(1024)
@isolated
def _result_type(call: Call, inputs: tuple[tuple[int, type, Any], ...]) -> Type:
    """Finds the type of a call's result by running the call on dummy tensors."""
    # Meta kernels are written in Python, and much slower than the CPU's are on one element.
    is_small = call[0] in pointwise.NAMES and not any(getattr(x, "shape", ()) for *_, x in inputs)
    device = "cpu" if is_small else "meta"
    stand_ins = {
        number: torch.ones(x.shape, dtype=x.dtype, device=device) if kind is Type else x
        for number, kind, x in inputs
    }
    args, kwargs = arguments_of(call, stand_ins.__getitem__)
    if call[0] is GET_ITEM:
        args[1] = tuple(_as_plain_integers(args[1]))
    try:
        result = call[0](*args, **kwargs)
    except Exception as error:
        raise Untraceable(f"{name_of(call)} fails on dummy tensors: {error}") from error
    if not isinstance(result, torch.Tensor):
        raise Untraceable(f"{name_of(call)} returns a {type(result).__name__}")
    return Type(result.dtype, tuple(result.shape))


def _as_plain_integers(index: Any) -> Iterator[Any]:
    """Replaces scalar tensor indices with 0, because indexing would read a meta tensor's value."""
    for x in index if type(index) is tuple else (index,):
        is_integer = isinstance(x, torch.Tensor) and not x.ndim and x.dtype != torch.bool
        yield 0 if is_integer else x


def name_of(call: Call) -> str:
    return "indexing" if call[0] is GET_ITEM else getattr(call[0], "__name__", str(call[0]))


def promoted(inputs: Sequence[Any]) -> torch.dtype:
    """Returns the dtype in which torch compares scalar tensors, given as Types, and numbers."""
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in inputs if type(x) is Type))
    kinds = set(map(type, inputs))
    if float in kinds and not dtype.is_floating_point:
        return torch.get_default_dtype()
    return torch.int64 if int in kinds and dtype == torch.bool else dtype
