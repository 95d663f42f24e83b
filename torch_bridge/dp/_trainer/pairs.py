"""Turns a preference pair into one row, so that it is sampled and clipped as one example.

TRL's collators put all chosen texts before all rejected ones. So one pair's `input_ids` are
`[2, tokens]`, and those of a stack are `[pairs, 2, tokens]`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def as_one_row(pair: Any) -> Any:
    """Adds a leading example axis to each field of one collated pair."""
    if isinstance(pair, Mapping):
        return {name: as_one_row(x) for name, x in pair.items()}
    if isinstance(pair, torch.Tensor | np.ndarray):
        return pair[None]
    return [pair] if isinstance(pair, list | tuple) else pair


def as_trl_batch(rows: Any) -> Any:
    """Undoes `as_one_row`. Only the check for a loss that mixes examples passes several pairs."""
    if isinstance(rows, Mapping):
        return {name: as_trl_batch(x) for name, x in rows.items()}
    if not isinstance(rows, torch.Tensor | np.ndarray | list):
        return rows
    if len(rows) == 1:
        return rows[0]
    if isinstance(rows, list):
        return [x for side in zip(*rows, strict=True) for x in side]
    return rows.swapaxes(0, 1).reshape(-1, *rows.shape[2:])
