"""How the work on gradients is divided on a CPU and on a GPU."""

from typing import NamedTuple

import torch


class Hardware(NamedTuple):
    """The tile sizes and thresholds that suit one kind of device."""

    is_gpu: bool
    # Small tensors are concatenated so that one operation serves them all, and large intermediate
    # results are computed in parts. Both aim at this size.
    max_stack_elements: int
    # Up to this size, copying a tensor costs less than running an operation for it alone.
    small_tensor_elements: int
    # The same limit for a layer's two factors, whose ghost norm takes many operations.
    small_factor_elements: int
    # This many rows of a Gram matrix are computed at once.
    gram_rows: int
    # Values that are read only once, such as gradients formed for a norm, come in such tiles.
    max_tile_elements: int
    # One example's rows for one expert are padded to a multiple of this, or less if they are few.
    segment_multiple: int
    # A large head computes about this many logits at once.
    head_tile: int
    # Short examples share a head's tiles up to this many tokens. It also keeps tiles about as wide.
    head_rows: int
    # A head's gradient is formed if it is this many times smaller than the example's logits. That
    # costs memory, but saves one recomputation of the logits.
    head_saving: int


# On a CPU the work should stay in the cache. On a GPU a launch costs as much as copying megabytes.
CPU = Hardware(
    is_gpu=False,
    max_stack_elements=1 << 19,
    small_tensor_elements=1 << 15,
    small_factor_elements=1 << 16,
    gram_rows=64,
    max_tile_elements=1 << 22,
    segment_multiple=8,
    head_tile=1 << 20,
    head_rows=256,
    head_saving=2,
)

GPU = Hardware(
    is_gpu=True,
    max_stack_elements=1 << 27,
    small_tensor_elements=1 << 20,
    small_factor_elements=1 << 24,
    gram_rows=512,
    max_tile_elements=1 << 26,
    segment_multiple=128,
    head_tile=1 << 26,
    head_rows=512,
    head_saving=16,
)


def hardware_of(x: torch.Tensor) -> Hardware:
    return CPU if x.is_cpu else GPU
