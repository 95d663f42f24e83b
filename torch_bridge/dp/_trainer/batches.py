"""Collates a Poisson batch in parts, so that no example's row depends on the other examples."""

import itertools
import math
import warnings
from collections.abc import Mapping, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader

from torch_bridge._compat import trainers
from torch_bridge.dp._sampling.collate import Collate

_PROBED_EXAMPLES = 32
IGNORED_LABEL = -100


class CollateInParts:
    """Returns one collated batch for each accumulation step, of which some may be empty.

    Sorting by length first saves padding, and does not change the sum of the gradients.
    """

    def __init__(
        self, loader: DataLoader[Any], parts: int, microbatch: int, sort_by: str | None
    ) -> None:
        self._collate = Collate(loader.collate_fn, loader.dataset)
        self._parts, self._microbatch, self._sort_by = parts, microbatch, sort_by

    def __call__(self, examples: list[Any]) -> list[Any]:
        if (column := self._sort_by) is not None:
            examples = sorted(examples, key=lambda example: -_length(example, column))
        microbatches = math.ceil(len(examples) / self._microbatch)
        ends = [microbatches * i // self._parts * self._microbatch for i in range(self._parts + 1)]
        return [self._part(examples[start:stop]) for start, stop in itertools.pairwise(ends)]

    def _part(self, examples: list[Any]) -> Any:
        batch = self._collate(examples)
        if (rows := trainers.find_batch_size(batch)) != len(examples):
            raise ValueError(
                f"the data_collator must make one row for each example, but made {rows} of "
                f"{len(examples)}; use one that pads, and neither joins nor repeats examples"
            )
        return batch


def check_padding(loader: DataLoader[Any], column: str) -> None:
    """Looks at how a short example is padded beside a longer one. Its loss must not notice."""
    dataset: Any = loader.dataset
    collator = getattr(loader.collate_fn, "data_collator", loader.collate_fn)  # Trainer wraps it.
    is_suspect = getattr(getattr(collator, "tokenizer", None), "padding_side", None) == "left"
    stride = 1 if is_suspect else math.ceil(len(dataset) / _PROBED_EXAMPLES)
    by_length = {_length(dataset[i], column): i for i in range(0, len(dataset), stride)}
    if len(by_length) == 1:
        return
    short, long = (dataset[by_length[pick(by_length)]] for pick in (min, max))
    alone, beside = loader.collate_fn([short]), loader.collate_fn([short, long])

    def added_to(name: str) -> torch.Tensor:
        """The columns that the longer example adds to the short one's row."""
        if not isinstance(beside, Mapping) or getattr(beside.get(name), "ndim", 0) != 2:
            return torch.zeros(0, device="cpu")
        return beside[name][0, alone[name].shape[1] :]

    if added_to("attention_mask").any():
        raise ValueError(
            "the data_collator pads on the left to a batch's longest example, so each example's "
            'positions and loss depend on the others; set the tokenizer\'s padding_side to "right"'
        )
    if (added_to("labels") != IGNORED_LABEL).any():
        warnings.warn(
            f"the data_collator does not pad labels with {IGNORED_LABEL}. Unless the loss masks "
            "the padding, each example's loss depends on the others, and epsilon is wrong.",
            stacklevel=2,
        )


def _length(example: Any, column: str) -> int:
    value = example.get(column) if isinstance(example, Mapping) else None
    return len(value) if isinstance(value, Sized) else 0
