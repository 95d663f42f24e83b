"""Turns a tape, and the values that it captured in this call, into keywords of `attention`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from jaxattn._score_functions import blocks
from jaxattn._score_functions.graph import Graph
from torch_bridge._attention.flex import bands, block_masks, lowering, pointwise, tape
from torch_bridge._attention.flex.lowering import Fused, Lowered
from torch_bridge._attention.flex.tape import Tape
from torch_bridge._attention.flex.terms import Evaluator, Grid
from torch_bridge._compat.isolation import runs_eagerly
from torch_bridge._compat.native import current_stream

_USUAL_LONGEST = 2**20  # All lengths up to this share a plan.
_LONGEST = 2**30 - 1024  # This equals kMaxLength in common_ffi/call.cc.
_INT32_MAX = 2**31 - 1
_SMALL_FACTOR = 256  # A position times this fits in int32, so the indices need not be int64.
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class TracedFunctions:
    """One call's traced score and mask functions, as kernel operands or as dense tensors.

    `like` is any tensor of the call, such as the query. It tells whether the call runs eagerly.
    """

    def __init__(
        self, traced: Tape, captured: Sequence[Any], grid: Grid, dtype: torch.dtype, like: Any
    ) -> None:
        is_usual = grid.queries <= _USUAL_LONGEST and grid.keys <= _USUAL_LONGEST
        longest, bounds = _USUAL_LONGEST if is_usual else _LONGEST, None
        if any(isinstance(x, _SYMBOLIC) for x in captured):
            captured, bounds = _without_symbols(traced, captured, grid, longest)
        signature = tape.signature_of(captured, tape.needs_sizes(traced.calls))
        self.lowered = lowering.for_lengths(traced, signature, dtype, longest, grid[2:4], bounds)
        self.grid, self._rows, cache = grid, slice(None), None
        self._is_eager = runs_eagerly(like)
        if self._is_eager:
            stream = current_stream(like.get_device()) if like.is_cuda else None
            cache = _cache_for(self.lowered, grid, stream)
        self.evaluator, self._is_usual = Evaluator(self.lowered, captured, grid, cache), is_usual

    def keywords(self, states: torch.Tensor | None, size: Any) -> dict[str, Any] | str:
        """Returns the keywords of `attention`, or the reason why the functions cannot be fused.

        `states` and `size` are the block states and the block size of a BlockMask, if there is one.
        """
        keywords: dict[str, Any] = {}
        lowered, with_mask = self.lowered, self.lowered.mask is not None
        if states is not None and not block_masks.is_multiple_of_kernel_block(size):
            keywords["attn_mask"], with_mask = self.dense_mask(states, size), False
        elif states is not None:
            keywords["blocks"] = block_masks.in_kernel_blocks(states, size, self.grid)
        elif window := self._window():
            keywords["local_window_size"], with_mask = window, False
        if lowered.score is None and not with_mask:
            return keywords
        if isinstance(fused := lowered.fused(with_mask), str):
            return fused
        functions = fused.plan.functions
        terms = list(map(self.evaluator.operand, fused.plan.parts, functions.terms))
        if with_mask and states is None:
            keywords["blocks"] = self._block_states(fused, terms)
        return {
            "functions": fused.text,
            **dict(zip(functions.names, terms, strict=True)),
            **keywords,
        }

    def logits(self, scores: torch.Tensor, first_row: int) -> torch.Tensor:
        """Applies the score function to some rows, and selects those rows for `dense_mask`."""
        self._rows = slice(first_row, first_row + scores.shape[-2])
        self.evaluator.select_rows(scores, first_row)
        return self.evaluator.value(self.lowered.score or Graph.score, "dense")

    def dense_mask(self, states: torch.Tensor | None, size: Any) -> torch.Tensor | None:
        if self.lowered.mask is None:
            return None
        mask = self.evaluator.value(self.lowered.mask, "dense")
        if states is None:
            return mask
        return block_masks.visible(states, size, self.grid, mask, self._rows)

    def _window(self) -> tuple[int, int] | None:
        """Returns the mask as a sliding window, if it is one.

        An eager call checks lengths up to the next power of two. A trace must also hold for other
        lengths.
        """
        if self._is_eager:
            return bands.window_of(self.lowered, 1 << max(self.grid[2:4]).bit_length())
        return bands.window_of(self.lowered, _USUAL_LONGEST) if self._is_usual else None

    def _block_states(self, fused: Fused, terms: list[torch.Tensor]) -> torch.Tensor:
        (functions, parts, _), (*_, queries, keys, _) = fused.plan, self.grid
        assert functions.mask is not None
        slots = functions.mask.slots

        def bounds_of(slot: int) -> blocks.Interval:
            arguments = terms[slot], functions.terms[slot], queries, keys, torch
            return cached_if_static(
                [slot], ("bounds", parts[slot]), lambda _: blocks.extremes(*arguments)
            )

        def states(_: Evaluator) -> torch.Tensor:
            return blocks.states_within(functions, {x: bounds_of(x) for x in slots}, torch)

        def cached_if_static(
            read: list[int], name: Any, compute: Callable[[Evaluator], Any]
        ) -> Any:
            is_static = all(self.evaluator.is_cacheable(*parts[slot][:2]) for slot in read)
            return self.evaluator.cached(name, compute) if is_static else compute(self.evaluator)

        return cached_if_static(slots, "blocks", states)


@functools.lru_cache(32)
def _cache_for(lowered: Lowered, grid: Grid, stream: int | None) -> dict[Any, torch.Tensor]:
    """Returns the cache of static terms. Streams do not share one, which would be a data race."""
    return {}


def _without_symbols(
    traced: Tape, captured: Sequence[Any], grid: Grid, longest: int
) -> tuple[list[Any], dict[int, int]]:
    """Replaces the symbolic numbers of torch.compile with tensors or Python numbers.

    An integer that is used in arithmetic becomes a tensor, so a new value needs no recompilation.
    The second result bounds the magnitude of each such integer, and torch.compile guards the bound.
    """
    uses = {
        (~x, name)
        for func, args, _ in traced.calls
        if (name := pointwise.NAMES.get(func)) in pointwise.RULES and len(args) == 2
        for x in args
        if type(x) is int
    }
    in_arithmetic, bounds = {index for index, _ in uses}, {}

    def plain(index: int, x: Any) -> Any:
        if isinstance(x, torch.SymInt) and index in in_arithmetic and not _exceeds_int32(x):
            tried = (_SMALL_FACTOR, longest) if (index, "mul") in uses else (longest,)
            holding = (n for n in tried if guard_or_false(x >= -n) and guard_or_false(x <= n))
            bounds[index] = next(holding, _INT32_MAX)
            return torch.full((), cast(int, x), dtype=torch.int32, device=grid.device)
        kinds = dict(zip(_SYMBOLIC, (int, float, bool), strict=True))
        return kinds[type(x)](x) if type(x) in kinds else x

    return [plain(index, x) for index, x in enumerate(captured)], bounds


def _exceeds_int32(x: torch.SymInt) -> bool:
    return guard_or_false(x < -_INT32_MAX) or guard_or_false(x > _INT32_MAX)
