"""Records a convolution's factors. Its input is unfolded into patches, as by im2col."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from torch_bridge._factors.arithmetic import formed_product, joined
from torch_bridge._factors.gradients import keeps_factors
from torch_bridge._factors.hardware import hardware_of
from torch_bridge._per_sample.layers.weight import Weight

_LONG_RUN = 8  # A CPU copies slowly if contiguous runs are shorter than this.


def record(kernel: Weight, images: torch.Tensor, out_grad: torch.Tensor, settings: Any) -> None:
    """Adds each example's gradient to `kernel`, as factors or as their product.

    `images` is `[examples, images, channels, *sizes]`, and `out_grad` has a row for each patch.
    `settings` are the stride, the padding and the dilation.
    """
    (count, rows, p), sizes, hardware = out_grad.shape, kernel.value.shape[2:], hardware_of(images)
    q = math.prod(kernel.value.shape[1:])
    stride, padding, dilation = (np.broadcast_to(x, len(sizes)).tolist() for x in settings)
    if any(padding):
        images = F.pad(images, [n for n in reversed(padding) for _ in range(2)])

    def windows(x: torch.Tensor) -> torch.Tensor:
        """Returns a view `[examples, images, *positions, channels, *sizes]`."""
        for axis, (size, step, gap) in enumerate(zip(sizes, stride, dilation, strict=True)):
            x = x.unfold(3 + axis, (size - 1) * gap + 1, step)[..., ::gap]
        return x.movedim(2, 2 + len(sizes))

    if hardware.is_gpu or not rows or not kernel.gradients or math.prod(sizes) == 1:
        kernel.add_product(out_grad, windows(images).reshape(count, rows, q))
    elif keeps_factors(rows, p, q) or kernel.transposed:
        if sizes[-1] < _LONG_RUN:
            places = torch.arange(images[0].numel(), device=images.device).view(images[:1].shape)
            patches = images.flatten(1).index_select(1, windows(places).flatten())
        else:
            patches = windows(images)
        kernel.add_product(out_grad, patches.reshape(count, rows, q))
    else:
        # With the positions last, the copy has long contiguous runs. A few examples at a time are
        # multiplied, while their patches are still in the cache.
        columns = windows(images).permute(0, *range(-1 - len(sizes), 0), *range(1, 2 + len(sizes)))
        size = max(hardware.max_stack_elements // (rows * q), 1) if rows > p else count
        pairs = zip(out_grad.split(size), columns.split(size), strict=True)
        if size >= count:
            kernel.add_product(out_grad, columns.reshape(count, q, rows).mT)
        else:
            grads = [formed_product(a, b.reshape(-1, q, rows).mT) for a, b in pairs]
            kernel.gradients.add_dense(joined(grads))
