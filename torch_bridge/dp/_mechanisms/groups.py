"""Clips each group's mean gradient as one, also where a group spans calls of `backward`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from torch_bridge._factors.clipping import Total
from torch_bridge._factors.gradients import Gradients
from torch_bridge._factors.rules import ClippingRule, make_rule
from torch_bridge._per_sample.for_engine import ClippedBatch, Tensors
from torch_bridge.dp._mechanisms.rows import concatenate_aux, select_examples

# Takes some examples, a rule and the sizes of their groups.
ClipAndSum = Callable[[Any, ClippingRule, list[int]], ClippedBatch]


class _Segment(NamedTuple):
    """Adjacent rows of one call: some whole groups, or a fragment of one."""

    rows: range
    sizes: list[int]  # Of the whole groups. A fragment has none.
    share: float = 1.0  # Of its group's examples.
    ends_group: bool = True


def clip_groups(
    clip_and_sum: ClipAndSum,
    batch: Any,
    rows: range,
    group_sizes: list[int],
    rule: ClippingRule,
    parameters: Mapping[str, torch.Tensor],
    unfinished: Tensors | None,
) -> tuple[ClippedBatch, Tensors | None]:
    """Returns the clipped sum of the groups that end in `batch`, and the new `unfinished`.

    Args:
        rows: Where `batch` lies in the Poisson batch, whose groups have `group_sizes`.
        unfinished: What earlier calls added to the mean gradient of the group that they left open.
    """
    results = []
    for segment in _segments(rows, group_sizes):
        examples = select_examples(batch, segment.rows)
        if segment.sizes:
            results.append(clip_and_sum(examples, rule, segment.sizes))
            continue
        unclipped = make_rule("flat", torch.inf, list(parameters))
        found = clip_and_sum(examples, unclipped, [len(segment.rows)])
        # One example that is not finite voids its whole group, however the batch was cut.
        share = torch.where(found.norms[0].isfinite(), segment.share, torch.nan).item()
        mean = {name: x.mul_(share) for name, x in found.grads.items()}
        for name, x in mean.items():
            if unfinished and name in unfinished:
                x += unfinished[name]
        total, norms = Total(parameters, rule), found.norms[:0]
        if segment.ends_group:
            norms = total.add({name: _formed(parameters[name], x) for name, x in mean.items()}, 1)
        unfinished = None if segment.ends_group else mean
        results.append(found._replace(grads=total.result(), norms=norms.to(found.norms)))
    return _joined(results), unfinished


def _segments(rows: range, group_sizes: list[int]) -> list[_Segment]:
    """Cuts `rows` into at most three segments, whose own rows count from `rows.start`."""
    segments, end = list[_Segment](), -rows.start
    for size in group_sizes:
        end += size
        own = range(max(end - size, 0), min(end, len(rows)))
        if len(own) == size and segments and segments[-1].sizes:
            segments[-1].sizes.append(size)
            segments[-1] = segments[-1]._replace(rows=range(segments[-1].rows.start, own.stop))
        elif len(own) == size:
            segments.append(_Segment(own, [size]))
        elif own:
            segments.append(_Segment(own, [], len(own) / size, own.stop == end))
    return segments


def _formed(parameter: torch.Tensor, grad: torch.Tensor) -> Gradients:
    gradients = Gradients(parameter, 1)
    gradients.add_dense(grad.reshape(1, -1))
    return gradients


def _joined(results: list[ClippedBatch]) -> ClippedBatch:
    first, *others = results
    if not others:
        return first
    for name, total in first.grads.items():
        for other in others:
            total += other.grads[name]
    return first._replace(
        norms=torch.cat([x.norms for x in results]),
        losses=torch.cat([x.losses for x in results]),
        aux=concatenate_aux([x.aux for x in results]),
    )
