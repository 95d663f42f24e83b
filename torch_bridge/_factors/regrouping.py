"""Moves gradients between examples without forming them: into groups, or into one batch."""

import collections
import itertools
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F

from torch_bridge._factors.arithmetic import joined, sent_to
from torch_bridge._factors.gradients import Gradients
from torch_bridge._factors.head.factors import HeadFactors, HeadTokens

ByName = dict[str, Gradients]  # By the parameter's name.


class GroupSums:
    """Adds up the gradients within each group of adjacent examples, for group-level privacy.

    A group may span microbatches. A sum of products of factors is one product with more rows, so
    the sums stay factored.
    """

    def __init__(self, parameters: Mapping[str, torch.Tensor], sizes: Sequence[int]) -> None:
        self._parameters, self._sizes = parameters, sizes
        self._group_of = [group for group, size in enumerate(sizes) for _ in range(size)]
        # For each incomplete group: how many examples are missing, and the sum so far.
        self._unfinished: dict[int, tuple[int, ByName]] = {}

    def take(self, rows: list[int], gradients: ByName) -> list[tuple[list[int], ByName]]:
        """Adds the examples at `rows` of the batch, and empties `gradients`.

        Returns the groups that are now complete, in pairs of the groups' numbers and their sums.
        """
        members, by_size = collections.defaultdict(list), collections.defaultdict(list)
        for position, row in enumerate(rows):
            members[self._group_of[row]].append(position)
        targets: list[tuple[list[int], ByName]] = []
        complete: list[tuple[list[int], ByName]] = []
        for group, positions in members.items():
            if len(positions) == self._sizes[group]:
                by_size[len(positions)].append(group)
                continue
            if group not in self._unfinished:
                self._unfinished[group] = self._sizes[group], self._new(1)
            missing, sums = self._unfinished.pop(group)
            targets.append((positions, sums))
            if missing > len(positions):
                self._unfinished[group] = missing - len(positions), sums
            else:
                complete.append(([group], sums))
        for groups in by_size.values():
            complete.append((groups, self._new(len(groups))))
            targets.append(
                ([position for group in groups for position in members[group]], complete[-1][1])
            )
        while gradients:
            name, source = gradients.popitem()
            for positions, sums in targets:
                _add_examples(sums[name], source, positions)
        return complete

    def _new(self, count: int) -> ByName:
        return {name: Gradients(p, count) for name, p in self._parameters.items()}


def _add_examples(target: Gradients, source: Gradients, examples: list[int]) -> None:
    """Cuts `examples` of `source` into equal runs, and adds run i to example i of `target`."""
    size, device = len(examples) // target.count, source.parameter.device
    index = sent_to(examples, device, torch.long)
    if source.dense:
        source.dense = [joined(source.dense)]
        target.add_dense(source.dense[0][index].unflatten(0, (target.count, size)).sum(1))
    for pair in source.products:
        target.add_product(*(x[index].reshape(target.count, -1, x.shape[2]) for x in pair))
    for use in source.heads:
        target.heads.append(use.regrouped(lambda x: x[index].view(target.count, -1, *x.shape[2:])))
    if source.multiples is not None:
        target.add_multiples(source.multiples[index].unflatten(0, (target.count, size)).sum(1))
    for routed in source.routed:
        owners = {example: position // size for position, example in enumerate(examples)}
        moves = sent_to([owners.get(i, -1) for i in range(source.count)], device, torch.long)
        target.add_routed(routed.renumbered(moves, target.count))
    for lookups in source.lookups:
        order = sorted(range(len(examples)), key=examples.__getitem__)
        chosen = lookups.select(sorted(examples))
        owner = sent_to([position // size for position in order], device, torch.long)
        target.lookups.append(chosen._replace(example=owner[chosen.example]))


def concatenated(microbatches: list[tuple[list[int], ByName]]) -> ByName:
    """Returns the gradients of all examples, in the batch's order. It empties each microbatch."""
    rows = list(itertools.chain.from_iterable(rows for rows, _ in microbatches))
    if len(microbatches) == 1 and rows == sorted(rows):
        return microbatches[0][1]
    return {
        name: _concatenated(
            [(rows, gradients.pop(name)) for rows, gradients in microbatches], len(rows)
        )
        for name in list(microbatches[0][1])
    }


def _concatenated(parts: list[tuple[list[int], Gradients]], count: int) -> Gradients:
    parameter = parts[0][1].parameter
    whole = Gradients(parameter, count)
    for _, part in parts:
        part.form_multiples()
        part.settle()
    indices = [sent_to(rows, parameter.device, torch.long) for rows, _ in parts]
    uses = [use for _, part in parts for use in part.heads]
    is_one_head = len(uses) == len(parts) and HeadFactors.are_of_one_head(uses)
    if uses and not is_one_head:
        for _, part in parts:
            part.expand_heads()
            part.settle()
    if any(part.dense for _, part in parts):
        formed = [part.formed() for _, part in parts]
        whole.add_dense(_placed(formed, indices, count))
        return whole
    if is_one_head:
        rows = max(use.tokens.labels.shape[1] for use in uses)
        fields = zip(*(use.tokens for use in uses), strict=True)
        tokens = (_placed([_padded(x, rows) for x in field], indices, count) for field in fields)
        has_uniform_part = any(use.has_uniform_part for use in uses)
        whole.heads = [
            uses[0]._replace(tokens=HeadTokens(*tokens), has_uniform_part=has_uniform_part)
        ]
    if owners := [i for i, (_, part) in enumerate(parts) if part.products]:
        pairs = [parts[i][1].products[0] for i in owners]
        rows = max(left.shape[1] for left, _ in pairs)
        sides = [[_padded(x, rows) for x in side] for side in zip(*pairs, strict=True)]
        whole.add_product(*(_placed(side, [indices[i] for i in owners], count) for side in sides))
    entries = {sum(len(x.at) for x in part.lookups) / part.count for _, part in parts}
    for index, (_, part) in zip(indices, parts, strict=True):
        for routed in part.routed:
            whole.add_routed(routed.renumbered(index, count))
        whole.lookups += [
            x._replace(example=index[x.example], is_even=x.is_even and len(entries) == 1)
            for x in part.lookups
        ]
    return whole


def _padded(x: torch.Tensor, rows: int) -> torch.Tensor:
    """Lengthens the second axis by rows of zeros, which add nothing to a gradient."""
    return F.pad(x, (0, 0) * (x.ndim - 2) + (0, rows - x.shape[1]))


def _placed(pieces: list[torch.Tensor], indices: list[torch.Tensor], count: int) -> torch.Tensor:
    """Returns `count` rows: those of each piece at its indices, and zeros at the others."""
    whole = pieces[0].new_zeros((count, *pieces[0].shape[1:]))
    for piece, index in zip(pieces, indices, strict=True):
        whole[index] = piece.to(whole.dtype)
    return whole
