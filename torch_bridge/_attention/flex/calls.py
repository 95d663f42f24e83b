"""Runs attention with score and mask functions, eagerly and under torch.compile."""

import functools
import uuid
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from torch_bridge._attention.arguments import autocast
from torch_bridge._attention.entry import attention
from torch_bridge._attention.flex import block_masks, dense, tracing
from torch_bridge._attention.flex.operands import TracedFunctions
from torch_bridge._attention.flex.tape import Tape, Untraceable
from torch_bridge._attention.flex.terms import Grid
from torch_bridge._attention.steps import accumulator_dtype

_SCORES_PER_CHUNK = 1 << 24  # Limits the memory used to compute `max_scores`.
# Only a compilation adds a tape, which holds no tensor. Its graph may look it up at any time.
_compiled_tapes: dict[str, Tape] = {}


def grid_of(query: torch.Tensor, key: torch.Tensor) -> Grid:
    (batch, heads, queries, _), (key_batch, _, keys, _) = query.shape, key.shape
    return Grid(key_batch if batch == 1 else batch, heads, queries, keys, query.device)


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Any,
    mask_mod: Any,
    **options: Any,
) -> Any:
    """Returns the results of `attention`, and with `return_max` also each row's largest logit.

    `options` are the keywords of `attention`, and optionally a BlockMask's `block_lists` and
    `block_size`.
    """
    device = query.device
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        query, key, value = autocast({"query": query, "key": key, "value": value}).values()
        # As in torch, autocast does not apply inside the score and mask functions.
        with torch.autocast(device.type, enabled=False):
            return attend(query, key, value, score_mod, mask_mod, **options)
    if torch.compiler.is_dynamo_compiling():
        try:
            traced, captured = tracing.trace(score_mod, mask_mod, query.dtype, device)
        except Exception:
            pass
        else:
            return _attend_compiled(query, key, value, _register_tape(*traced), captured, **options)
    return _attend_eagerly(query, key, value, score_mod, mask_mod, **options)


# Otherwise, after a graph break, torch.compile would compile the tracer's functions one by one.
@torch.compiler.disable
def _attend_eagerly(
    query: Any, key: Any, value: Any, score_mod: Any, mask_mod: Any, **options: Any
) -> Any:
    try:
        traced, captured = tracing.trace(score_mod, mask_mod, query.dtype, query.device)
    except tracing.BranchError:
        raise
    except Exception as error:  # A bug in the user's function raises again below.
        reason = str(error)
    else:
        try:
            return _attend_traced(query, key, value, traced, captured, **options)
        except Untraceable as error:
            reason = str(error)
    return _attend_untraced(query, key, value, score_mod, mask_mod, reason, **options)


def with_mask(mask_mod: Any, grid: Grid) -> Callable[..., Any] | None:
    """Traces `mask_mod` once, and returns `attention` with it applied, for all layers to share.

    It returns None if the function cannot be fused, or would need as much memory as a dense mask.
    """
    if not torch.compiler.is_dynamo_compiling():
        return _with_mask_eagerly(mask_mod, grid)
    try:
        traced, captured = tracing.trace(None, mask_mod, torch.float32, grid.device)
    except Exception:
        return None
    if tracing.needs_sizes(traced.calls):  # Such a tape may still fail when it is lowered.
        return None
    captured = [x.clone() if isinstance(x, torch.Tensor) else x for x in captured]
    return functools.partial(_attend_compiled, name=_register_tape(*traced), captured=captured)


@torch.compiler.disable
def _with_mask_eagerly(mask_mod: Any, grid: Grid) -> Callable[..., Any] | None:
    try:
        traced, captured = tracing.trace(None, mask_mod, torch.float32, grid.device)
        like = torch.empty(0, device=grid.device)
        functions = TracedFunctions(traced, captured, grid, torch.float32, like)
        fused = functions.lowered.fused(with_mask=True)
        if isinstance(fused, str) or fused.plan.note:
            return None
        return functools.partial(attention, **cast(dict[str, Any], functions.keywords(None, None)))
    except Exception:  # A bug in the function raises again when the dense mask is made.
        return None


@torch.compiler.assume_constant_result
def _register_tape(*fields: Any) -> str:
    """Stores a tape under a new name, because an FX graph can hold a string but not a tape."""
    name = uuid.uuid4().hex
    _compiled_tapes[name] = Tape(*fields)
    return name


@torch.compiler.allow_in_graph
def _attend_compiled(
    query: Any, key: Any, value: Any, name: str, *args: Any, **options: Any
) -> Any:
    return _attend_traced(query, key, value, _compiled_tapes[name], *args, **options)


def _attend_traced(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    traced: Tape,
    captured: Sequence[Any],
    block_lists: list[torch.Tensor] | None = None,
    block_size: Any = None,
    return_max: bool = False,
    **options: Any,
) -> Any:
    grid = grid_of(query, key)
    functions = TracedFunctions(traced, captured, grid, accumulator_dtype(query.dtype), query)
    states = block_masks.states_of(block_lists, block_size, grid) if block_lists else None
    # float64 takes the dense path with no reason given, since `attention` warns or raises for it.
    keywords = functions.keywords(states, block_size) if query.dtype != torch.float64 else ""
    scale = options.get("scale")
    if isinstance(keywords, str):
        if keywords:
            dense.report_fallback(options.get("implementation"), keywords)
        logits = functions.logits(dense.scores_of(query, key, scale), 0)
        mask = functions.dense_mask(states, block_size)
        return _attend_densely(logits, mask, value, grid, return_max, options)
    results = attention(query, key, value, **options, **keywords)
    if not return_max:
        return results
    # The maximum is recomputed, because the CUDA kernels' running maximum is approximate.
    maxima, step = [], max(_SCORES_PER_CHUNK // max(grid.batch * grid.heads * grid.keys, 1), 1)
    with torch.no_grad():
        for first in range(0, max(grid.queries, 1), step):
            rows = query[:, :, first : first + step]
            logits = functions.logits(dense.scores_of(rows, key, scale), first)
            mask = functions.dense_mask(states, block_size)
            maxima.append(_maxima(logits, mask, grid._replace(queries=rows.shape[2])))
    return *_as_tuple(results), torch.cat(maxima, -1)


def _attend_untraced(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Any,
    mask_mod: Any,
    reason: str,
    block_lists: list[torch.Tensor] | None = None,
    block_size: Any = None,
    return_max: bool = False,
    **options: Any,
) -> Any:
    grid, logits = grid_of(query, key), dense.scores_of(query, key, options.get("scale"))
    logits = logits if score_mod is None else dense.apply(score_mod, grid, logits)
    mask = None if mask_mod is None else dense.apply(mask_mod, grid)
    if mask is not None and mask.dtype != torch.bool:
        raise TypeError(f"mask_mod must return a boolean, got {mask.dtype}")
    if block_lists:
        states = block_masks.states_of(block_lists, block_size, grid)
        mask = block_masks.visible(states, block_size, grid, mask)
    reason = f"score_mod or mask_mod cannot be traced, because {reason}"
    dense.report_fallback(options.get("implementation"), reason)
    return _attend_densely(logits, mask, value, grid, return_max, options)


def _attend_densely(
    logits: Any, mask: Any, value: Any, grid: Grid, return_max: bool, options: dict[str, Any]
) -> Any:
    results = dense.attend(logits, mask, value, grid, **options)
    return (*_as_tuple(results), _maxima(logits.detach(), mask, grid)) if return_max else results


def _maxima(logits: torch.Tensor, mask: torch.Tensor | None, grid: Grid) -> torch.Tensor:
    logits = (logits if mask is None else logits.where(mask, -torch.inf)).expand(grid.shape)
    return logits.amax(-1) if grid.keys else logits.new_full(grid.shape[:3], -torch.inf)


def _as_tuple(results: Any) -> tuple[torch.Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)
