"""A mask made of a window, padding, packing or a function, kept as options of the kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._attention.entry import attention
from torch_bridge._compat import modes, pytree, tensors
from torch_bridge._compat.probes import first_failure

NO_LIMIT = 2**31


class Band:
    """Query `i` sees the keys that are not padding, within `window` of key `i + query_offset`.

    `segments` `[B, T]` numbers packed sequences, and keeps each query to its own.
    `attend` is `attention`, or else `attention` under a mask function that hides further keys.
    `original` makes the mask that the model's own attention would have got, which may be None.
    """

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        window: tuple[int, int],
        query_offset: Any,
        padding: torch.Tensor | None,
        segments: torch.Tensor | None,
        is_additive: bool,
        original: Callable[[], torch.Tensor | None],
        attend: Callable[..., Any] | None = None,
    ) -> None:
        self.shape, self.window, self.query_offset = shape, window, query_offset
        self.padding, self.is_additive, self._original = padding, is_additive, original
        self.segments, self.has_function = segments, attend is not None
        self.attend = attention if attend is None else attend
        self._known: dict[str, Any] = {}

        left, right = window
        self.is_causal = right == 0
        self.is_full = window == (NO_LIMIT, NO_LIMIT) and segments is None and attend is None
        # The entry point checks one int faster than a pair.
        size = (None if left == NO_LIMIT else left) if right in (0, left) else window
        self.options = {
            "attn_mask": padding,
            "is_causal": self.is_causal,
            "local_window_size": size,
            "query_offset": 0 if self.is_full else query_offset,
        }
        if attend is not None:
            self.options = {"attn_mask": padding}

    def original_is_none(self) -> bool:
        return self._once("original_is_none", lambda: self._original() is None)

    def empty_rows(self, lse: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Finds the queries that see no key, or returns None if there are none.

        Returns their mask `[B, 1, T, 1]`, and the length `[B]` that covers each example's last one.
        Under a mask function, only a layer's log-sum-exp `lse` shows them.
        """
        return self._once("empty_rows", lambda: self._find_empty_rows(lse))

    def _find_empty_rows(self, lse: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
        (queries, keys), (left, right) = self.shape[2:], self.window
        if lse is not None:
            rows, empty = torch.arange(queries, device=lse.device), (lse == -torch.inf).all(1)
        elif self.padding is not None:
            rows = torch.arange(queries, device=self.padding.device)
            diagonal = rows + self.query_offset
            keys_before = F.pad(self.padding[:, 0, 0].cumsum(-1), (1, 0))
            first, stop = (diagonal - left).clamp(0, keys), (diagonal + right + 1).clamp(0, keys)
            empty = keys_before[:, stop] == keys_before[:, first]
        else:
            return None
        if not _may_be_true(empty):
            return None
        return empty[:, None, :, None], (empty * (rows + 1)).amax(-1)

    def _once(self, name: str, find: Callable[[], Any]) -> Any:
        """Caches a value for all the layers, because computing it waits for the GPU."""
        if torch.compiler.is_compiling():  # Dynamo allows no side effect within a checkpoint.
            return find()
        if name not in self._known:
            self._known[name] = find()
        return self._known[name]


def as_tensor(band: Band, dense: Callable[[], Any], dtype: torch.dtype, device: Any) -> Any:
    """Returns a tensor that a model may treat as the mask `dense()`, and that carries `band`."""
    mask: Any
    if band.is_full and band.padding is not None and not band.is_additive:
        mask = band.padding.expand(band.shape)
    elif _is_recording():
        mask = dense()  # The compiler removes this if nothing reads it.
    elif not _can_be_lazy():
        return dense()
    else:
        mask = tensors.without_data(LazyMask, band.shape, dtype, device)
        mask.make_dense, mask.dense = dense, None
    mask.jaxattn_band = band
    return mask


def band_of(mask: Any) -> Band | None:
    """Returns the band that `mask` carries, unless the model has since written into the mask."""
    if type(mask) is LazyMask and mask.dense is not None:
        dense = torch.func.debug_unwrap(mask.dense)
        if dense.is_inference() or tensors.version_of(dense) != mask.dense_version:
            return None
    return getattr(mask, "jaxattn_band", None)


def densified(mask: Any) -> Any:
    if type(mask) is not LazyMask:
        return mask
    if mask.dense is None:
        mask.dense = mask.make_dense()
        mask.dense_version = tensors.version_of(mask.dense)
    return mask.dense


_ATTRIBUTES = ("shape", "ndim", "dtype", "device", "is_cuda", "layout", "requires_grad", "grad_fn")
_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES),
    torch.Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    torch.Tensor.dim,
    torch.Tensor.size,
    torch.Tensor.untyped_storage,  # The guard against writes to parameters asks for it.
}


class LazyMask(torch.Tensor):
    """Holds no data, and becomes the dense mask for any operation that needs its values."""

    make_dense: Callable[[], torch.Tensor]
    dense: torch.Tensor | None
    dense_version: int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.detach or func is torch.Tensor.contiguous:
            return args[0]  # Checkpoints and generate call these.
        if func in _METADATA:
            with modes.no_subclass_handlers():
                return func(*args, **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = pytree.tree_map(densified, (args, kwargs or {}))
        return func(*args, **kwargs)


@functools.cache
def _can_be_lazy() -> bool:
    needed = tensors.WITHOUT_DATA, tensors.VERSIONS, modes.FUNCTION_MODES, pytree.TREES
    return first_failure(*needed) is None


def _is_recording() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _may_be_true(flags: torch.Tensor) -> bool:
    """Whether any example has a true flag. Where values cannot be read, it assumes so."""
    if _is_recording() or (flags.is_cuda and torch.cuda.is_current_stream_capturing()):
        return True
    flags = torch.func.debug_unwrap(flags)
    return flags.untyped_storage().device.type == "meta" or bool(flags.any())
