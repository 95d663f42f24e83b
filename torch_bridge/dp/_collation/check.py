"""Decides when the user's collator is checked, and what the user is told."""

import itertools
import math
import warnings
from typing import Any

import torch
from torch.utils.data import Subset

from torch_bridge._per_sample.for_engine import (
    LossFn,
    RefusalError,
    SameGradient,
    attempt,
)
from torch_bridge.dp._collation.experiment import BatchSlice, Experiment, Finding
from torch_bridge.dp._collation.fields import Shapes, count_and_shapes
from torch_bridge.dp._collation.probe import CollatorProbe
from torch_bridge.dp._sampling.collate import Collate, CollatesAlone
from torch_bridge.dp._sampling.loader import PoissonLoader

_SCANNED_IN_A_RETRY = 32

_CONSEQUENCE = "so one example could move a step by far more than max_grad_norm"
_FIXED_LENGTH = 'pad every example to one fixed length, as padding="max_length" does'
_REFUSALS = {
    Finding.PADDING: (
        "an example's gradient changes when collate_fn pads it to the length of another, "
        f"{_CONSEQUENCE}. Pad on the right, pass the attention mask and label the padding -100. If "
        "the model notices even such padding, as question answering and longrope do, "
        f"{_FIXED_LENGTH}, or use dp.PrivateTrainer"
    ),
    Finding.MIXING: (
        "an example's gradient changes with the other examples that collate_fn is given, as under "
        f"mixup or statistics of the batch, {_CONSEQUENCE}. Make each row from its own example "
        "alone, and mix it only with public data"
    ),
}
_UNCHECKED = (
    "an example's row seems to depend on the other examples of its batch, and the engine could "
    "not check that its gradient does not, because {}. If it does, epsilon is wrong. To be safe, "
    f"{_FIXED_LENGTH}. verify=False turns this check off."
)
_MOVE = "; to have it checked, do that step in collate_fn or in loss_fn"
_REASONS = {
    Finding.NO_MAPPING: f"the batch is reshaped or recomputed on its way to backward{_MOVE}",
    Finding.NO_COMPARISON: "the loss raises, has no gradient, or is too random on a single example",
}
_NOT_ALONE = (
    "collate_fn does not make one row of one example, as when it picks in-batch negatives or puts "
    "the sequence first"
)
_PADDED_ELSEWHERE = f"the batch is padded or transposed after collate_fn{_MOVE}"


class CollationCheck:
    """Checks the collator on the first batch, and on each batch that is longer than any before.

    While the checks are inconclusive, as when all examples have had one length, they are repeated
    at doubling intervals.

    Attributes:
        may_refuse: False if the collator is known to keep the examples apart.
    """

    def __init__(self, module: torch.nn.Module, loader: PoissonLoader, verify: bool) -> None:
        collate: Any = loader.collate_fn
        self._module, self._sampler, self._probe = (
            module,
            loader.batch_sampler,
            CollatorProbe(collate),
        )
        self._is_on = verify and not isinstance(collate.function, CollatesAlone)
        self.may_refuse = self._is_on and not _only_stacks(collate)
        self._longest, self._has_warned = Shapes(), False
        self._calls, self._retry_at = 0, math.inf
        self._awaits_another_shape = True

    def run(self, loss_fn: LossFn, part: Any, has_aux: bool, bound: float, offset: int) -> None:
        """Call this before each backward pass. `offset` counts the examples of earlier parts."""
        if not self._is_on:
            return
        self._calls += 1
        count, shapes = 0, Shapes()
        with attempt():  # The backward pass says what is wrong with a batch.
            count, shapes = count_and_shapes(part)
        longest = {path: _larger(x, self._longest.get(path, x)) for path, x in shapes.items()}
        changed = [x for path, x in shapes.items() if x != self._longest.get(path, x)]
        is_longer = not longest.items() <= self._longest.items()
        is_due = is_longer or (changed and self._awaits_another_shape)
        if not (is_due or self._calls >= self._retry_at):
            return
        if count < 2 or (due := self._sampler.due()) is None or offset + count > due.examples:
            return
        finding, alone = Finding.SAME_ROW, list[Shapes]()
        if self.may_refuse or changed:
            drawn = BatchSlice(self._sampler.indices(due.number, due.turn), offset, count)
            scanned = count if is_longer or changed else _SCANNED_IN_A_RETRY
            has_run = False
            with attempt(), self._probe.without_side_effects():
                is_same = SameGradient(loss_fn, self._module, has_aux, bound)
                experiment = Experiment(self._probe, drawn, part, is_same, scanned)
                finding = experiment.run() if self.may_refuse else finding
                alone, has_run = experiment.shapes, True
            if self.may_refuse and not has_run:
                self._warn(_NOT_ALONE)
        if finding in _REFUSALS:
            raise RefusalError(_REFUSALS[finding])
        if finding in _REASONS:
            self._warn(_REASONS[finding])
        elif finding is Finding.SAME_ROW and _has_unexplained_shape(changed, alone):
            self._warn(_PADDED_ELSEWHERE)
        has_passed = finding is Finding.SAME_GRADIENT
        self._longest |= longest
        self._awaits_another_shape &= not (has_passed or changed)
        self._retry_at = math.inf if has_passed or not self.may_refuse else 2 * self._calls

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            warnings.warn(_UNCHECKED.format(reason), stacklevel=3)
            self._has_warned = True


def _only_stacks(collate: Collate) -> bool:
    dataset = collate.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return collate.is_default and not hasattr(dataset, "__getitems__")


def _larger(one: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(max, itertools.zip_longest(one, other, fillvalue=0)))


def _has_unexplained_shape(changed: list[tuple[int, ...]], alone: list[Shapes]) -> bool:
    """Whether the batch has a shape that the collator gives to none of its examples alone."""
    return any(shape not in [x for row in alone for x in row.values()] for shape in changed)
