"""A tensor's private state: its storage, its version counter and the base of a view."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._compat.probes import expect, probe, sample


@probe("how a tensor records writes")
def VERSIONS() -> None:
    x, y = sample(2), sample(2)
    version, stamp = version_of(x), stamp_of(x)
    expect((version, stamp) == (version_of(x), stamp_of(x)), "its version changes without a write")
    expect(stamp != stamp_of(y), "two tensors look the same")
    x[1:].neg_()
    expect(version_of(x) > version and stamp_of(x) != stamp, "a write keeps its version")


def _version_of(x: torch.Tensor) -> int:
    unwrapped = torch.func.debug_unwrap(x)  # The version of vmap's wrapper never changes.
    return 0 if unwrapped.is_inference() else unwrapped._version


def _stamp_of(p: torch.Tensor) -> tuple[int, int]:
    return p._cdata, 0 if p.is_inference() else p._version


# A count that rises with each write into the tensor, or into a view of the same base.
version_of: Callable[[torch.Tensor], int] = VERSIONS.function(_version_of)
# A value that changes when the tensor is written to or swapped.
stamp_of: Callable[[torch.Tensor], tuple[int, int]] = VERSIONS.function(_stamp_of)


@probe("how it identifies a tensor's storage")
def _storages() -> None:
    def check_view(view: torch.Tensor) -> torch.Tensor:
        expect(storage_of(view) == storage_of(x), "a view has another id than its base")
        return view

    x, y = sample(2), sample(2)
    torch.vmap(check_view)(check_view(x[1:]))
    expect(len({storage_of(x), storage_of(y), None}) == 3, "two storages have the same id")


_C = _storages.names("torch._C")


def storage_of(x: torch.Tensor) -> int | None:
    if not _C._has_storage(x):  # It is sparse, or vmap's wrapper.
        x = torch.func.debug_unwrap(x)
        if not _C._has_storage(x):
            return None
    return _C._storage_id(x)


@probe("how it tracks views, or swaps tensors")
def VIEWS() -> None:
    x, y = sample(2), sample(3)
    swap_contents(x, y)
    expect((len(x), len(y)) == (3, 2), "a swap has no effect")
    storage = x.untyped_storage()
    alone, view = count_tensors_in(storage), x[1:]
    expect(base_of(view) is x and base_of(x) is None, "a view does not name its base")
    expect((alone, count_tensors_in(storage)) == (1, 2), "a storage does not count its tensors")


base_of: Callable[[torch.Tensor], torch.Tensor | None] = VIEWS.function(
    operator.attrgetter("_base")
)
swap_contents: Callable[[torch.Tensor, torch.Tensor], None] = VIEWS.function(
    "torch._C._swap_tensor_impl"
)
_use_count = VIEWS.function("torch._C._storage_Use_Count")


def count_tensors_in(storage: torch.UntypedStorage) -> int:
    """Returns how many tensors share this storage."""
    return _use_count(storage._cdata) - 1  # `storage` itself is one.


@probe("how it makes a tensor without data")
def WITHOUT_DATA() -> None:
    class Empty(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
            return sample(1)

    x = without_data(Empty, (2, 3), torch.bool, torch.device("cpu"))
    expect(
        (type(x), x.shape, x.dtype) == (Empty, (2, 3), torch.bool),
        "its type, shape or dtype is wrong",
    )
    expect(x.logical_not().shape == (1,), "operators do not reach its class")


_make_wrapper = WITHOUT_DATA.function("torch:Tensor._make_wrapper_subclass")


def without_data(kind: type, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Returns an instance of a tensor subclass that has a shape, but no memory."""
    return _make_wrapper(kind, shape, dtype=dtype, device=device)


@probe("how it adds to many tensors at once")
def _foreach() -> None:
    totals = [sample(2), sample(1)]
    add_to_each(totals, [sample(2), sample(1) + 5])
    expect([x.tolist() for x in totals] == [[0, 2], [5]], "the sums are wrong")


def _add_in_turn(totals: list[torch.Tensor], addends: list[torch.Tensor]) -> None:
    for total, addend in zip(totals, addends, strict=True):
        total += addend


add_to_each: Callable[[list[torch.Tensor], list[torch.Tensor]], None] = _foreach.function(
    "torch._foreach_add_", _add_in_turn
)
