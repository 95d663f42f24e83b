"""Sums the gradients of each group of examples, without forming them."""

import collections
from collections.abc import Mapping, Sequence

import torch

from torch_bridge._factors.arithmetic import joined, sent_to
from torch_bridge._factors.gradients import Gradients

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
            positions = [position for group in groups for position in members[group]]
            targets.append((positions, complete[-1][1]))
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
        target.heads.append(use.map_tokens(lambda x: x[index].view(target.count, -1, *x.shape[2:])))
    if source.multiples is not None:
        target.add_multiples(source.multiples[index].unflatten(0, (target.count, size)).sum(1))
    for factors in source.experts:
        owners = {example: position // size for position, example in enumerate(examples)}
        moves = sent_to([owners.get(i, -1) for i in range(source.count)], device, torch.long)
        target.add_experts(factors.renumbered(moves, target.count))
    for lookups in source.lookups:
        order = sorted(range(len(examples)), key=examples.__getitem__)
        chosen = lookups.select(sorted(examples))
        owner = sent_to([position // size for position in order], device, torch.long)
        target.lookups.append(chosen._replace(example=owner[chosen.example]))
