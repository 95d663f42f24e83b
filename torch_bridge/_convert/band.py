"""Holds a transformers mask as the kernels' options, so that it need not be a dense tensor."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._attention.entry import attention
from torch_bridge._compat import modes, pytree, tensors
from torch_bridge._compat.probes import first_failure

UNBOUNDED = 2**31


class Band:
    """A mask described by a sliding window, padding, packed sequences or a mask function.

    Query `i` sees the keys that are not padding and lie within `window` of key `i + query_offset`.
    `segments`, `[B, T]`, numbers the packed sequences. A query sees only keys of its own sequence.
    `is_additive` says that the model's own mask is added to the scores, rather than boolean.
    `original()` returns the mask that the unconverted model would use, which may be None.
    `attend`, if given, is `attention` with a mask function applied, which hides further keys.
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
        self._cache: dict[str, Any] = {}

        left, right = window
        self.is_causal = right == 0
        self.is_full = window == (UNBOUNDED, UNBOUNDED) and segments is None and attend is None
        # The entry point checks one int faster than a pair.
        size = (None if left == UNBOUNDED else left) if right in (0, left) else window
        self.options = {
            "attn_mask": padding,
            "is_causal": self.is_causal,
            "local_window_size": size,
            "query_offset": 0 if self.is_full else query_offset,
        }
        if attend is not None:
            self.options = {"attn_mask": padding}

    def original_is_none(self) -> bool:
        return self._cached("original_is_none", lambda: self._original() is None)

    def empty_rows(self, lse: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Finds the queries that see no key, or returns None if there are none.

        Returns a mask of them, `[B, 1, T, 1]`, and for each example the number of rows up to its
        last such query, `[B]`. With a mask function, they are found from a layer's log-sum-exp,
        `lse`.
        """
        return self._cached("empty_rows", lambda: self._find_empty_rows(lse))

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

    def _cached(self, name: str, find: Callable[[], Any]) -> Any:
        """Caches a value for all the layers, because computing it waits for the GPU."""
        if torch.compiler.is_compiling():  # Dynamo allows no side effect within a checkpoint.
            return find()
        if name not in self._cache:
            self._cache[name] = find()
        return self._cache[name]


def as_tensor(band: Band, dense: Callable[[], Any], dtype: torch.dtype, device: Any) -> Any:
    """Returns a tensor that behaves like the mask `dense()`, with `band` attached."""
    mask: Any
    if band.is_full and band.padding is not None and not band.is_additive:
        mask = band.padding.expand(band.shape)
    elif _is_recording():
        mask = dense()  # The compiler removes this if nothing reads it.
    elif not _supports_lazy_masks():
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
    """Returns a LazyMask's dense tensor, and any other mask unchanged."""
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
    """A mask without data, which builds the dense mask when an operation needs its values."""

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
def _supports_lazy_masks() -> bool:
    needed = tensors.WITHOUT_DATA, tensors.VERSIONS, modes.FUNCTION_MODES, pytree.TREES
    return first_failure(*needed) is None


def _is_recording() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _may_be_true(flags: torch.Tensor) -> bool:
    """Whether any flag of any example is true. Returns True if the values cannot be read."""
    if _is_recording() or (flags.is_cuda and torch.cuda.is_current_stream_capturing()):
        return True
    flags = torch.func.debug_unwrap(flags)
    return flags.untyped_storage().device.type == "meta" or bool(flags.any())
