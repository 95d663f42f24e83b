"""Matches the collator's fields to those of the batch that the training loop gives `backward`.

The loop may have moved, cast, renamed or regrouped them, and may have computed others.
"""

from typing import Any

import torch

from torch_bridge.dp._collation.fields import (
    SIDES,
    Fields,
    Row,
    are_equal,
    cropped,
    distance,
    is_padded,
    row_shapes,
)

Pair = tuple[Any, Any]  # Two batches of one example, in the form that `backward` gets.

_MOST_CANDIDATES = 8


class FieldMapping:
    """Maps each field of the loop's batch to its source, the collator's most similar field.

    Attributes:
        is_complete: Whether every tensor that might be padded has a source of its shape.
        is_exact: Whether every field of the examples has a source with its values.
    """

    def __init__(self, collated: dict[str, Any], given: Fields) -> None:
        self._given, self._sources = given, dict[str, str]()
        self.is_complete = self.is_exact = True
        for path, x in given.values.items():
            equal = [name for name, y in collated.items() if are_equal(x, y)]
            if not isinstance(x, torch.Tensor | list | tuple):
                # A constant may equal another by chance. Without a source it stays as it is.
                self._sources |= {path: path} if path in equal else {}
            elif equal:
                self._sources[path] = path if path in equal else equal[0]
            else:
                self.is_exact = False
                self._guess_source(path, x, collated)

    def _guess_source(self, path: str, x: Any, collated: dict[str, Any]) -> None:
        if not isinstance(x, torch.Tensor):
            return
        alike = {
            name: distance({path: x}, {path: y})
            for name, y in collated.items()
            if isinstance(y, torch.Tensor) and y.shape == x.shape
        }
        if alike:
            self._sources[path] = path if path in alike else min(alike, key=alike.__getitem__)
        elif x.ndim > 1:
            self.is_complete = False

    def in_loop_form(self, row: Row, position: int) -> Any:
        """Puts a collated row into the loop's form. Unmapped fields come from row `position`."""
        own = {path: row[source] for path, source in self._sources.items()}
        return self._given.as_batch(self._given.row(position) | own)

    def without_and_with_padding(self, alone: Row, position: int) -> list[Pair] | None:
        """Crops the padding off rows of the real batch, so that random draws stay as they were.

        Returns the rows that may be the example's, or None if it has too little padding to tell.
        """
        own, whole = row_shapes(alone), row_shapes(self._given.row(0))
        shapes = {path: own[x] for path, x in self._sources.items() if path in whole}
        shapes = {path: shape for path, shape in shapes.items() if shape != whole[path]}
        extra = [a - b for path, x in shapes.items() for a, b in zip(whole[path], x, strict=True)]
        if max(extra, default=0) < 2 or min(extra) < 0:
            return None
        pairs = list[Pair]()
        # A collator may sort its examples.
        for number in sorted(range(self._given.count), key=lambda i: i != position):
            row = self._given.row(number)
            for side in SIDES:
                if is_padded(row, shapes, side) and not _may_hold_offsets(row, alone, side):
                    pair = cropped(row, shapes, side), row
                    pairs.append((self._given.as_batch(pair[0]), self._given.as_batch(pair[1])))
            if len(pairs) >= _MOST_CANDIDATES:
                break
        return pairs


def _may_hold_offsets(row: Row, alone: Row, side: str) -> bool:
    """Whether a field may be a token index, such as an answer's start, that left padding shifts."""
    return side == "left" and any(
        not any(are_equal(x, y) for y in alone.values())
        for x in row.values()
        if isinstance(x, torch.Tensor) and x.ndim == 1 and not x.is_floating_point()
    )
