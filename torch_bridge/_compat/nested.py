"""Reads a jagged tensor's cached metadata, which avoids reading its offsets from the GPU."""

from typing import Any

import torch

from torch_bridge._compat.probes import expect, probe, sample


@probe("the attributes of a jagged tensor")
def _attributes() -> None:
    offsets = torch.tensor([0, 1, 3], device="cpu")
    x: Any = torch.nested.nested_tensor_from_jagged(
        sample(3, 4, 5), offsets, min_seqlen=1, max_seqlen=2
    )
    expect((x._ragged_idx, x.transpose(1, 2)._ragged_idx) == (1, 2), "the ragged axis is wrong")
    expect((x._maybe_min_seqlen, x._maybe_max_seqlen) == (1, 2), "the cached lengths are wrong")


@torch.compiler.assume_constant_result  # Dynamo cannot trace a probe.
def _require() -> None:
    _attributes.require()


def ragged_axis(x: Any) -> int:
    _require()
    return x._ragged_idx


def known_lengths(x: Any) -> tuple[int | None, int | None]:
    """Returns the shortest and the longest sequence's length, or None for one that is unknown."""
    _require()
    return x._maybe_min_seqlen, x._maybe_max_seqlen
