"""Runs the GPU code path of clipping on CPU tensors, and counts its launches and syncs."""

import collections

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from torch_bridge._factors import arithmetic, hardware

aten = torch.ops.aten
# These synchronise with a GPU, because the host needs a value or a shape.
WAITING = {
    *(aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.repeat_interleave),
}


def use_gpu_branch(monkeypatch):
    monkeypatch.setattr(hardware, "CPU", hardware.GPU)
    monkeypatch.setattr(arithmetic, "runs_on_tensor_cores", lambda x: x.dtype.itemsize == 2)


def truncating_product(a, b):
    """A batched product as an A100's tensor cores round it (Fasi et al., PeerJ CS 7:e330, 2021).

    Eight exact products and the running sum are aligned to the largest, cut to 25 bits and added.
    The sum is cut to 24 bits.
    """

    def cut(x, largest, bits):
        unit = torch.ldexp(torch.ones_like(largest), torch.frexp(largest).exponent - bits)
        return (x / unit).trunc() * unit

    a, b = a.double(), b.double()
    total = a.new_zeros(len(a), a.shape[1], 1, b.shape[2])
    for left, right in zip(a.split(8, 2), b.split(8, 1), strict=True):
        terms = torch.cat([total, left[..., None] * right[:, None]], 2)
        total = cut(terms, terms.abs().amax(2, keepdim=True), 25).sum(2, keepdim=True)
        total = cut(total, total, 24)
    return total[:, :, 0].float()


class GpuModel(TorchDispatchMode):
    """Emulates `bmm(out_dtype=...)` on a CPU, and counts kernels, syncs and products by dtype."""

    def __init__(self, truncate=False):
        super().__init__()
        self.truncate, self.kernels, self.waits = truncate, 0, 0
        self.products = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kind = func.overloadpacket
        indices = args[1] if kind in (aten.index, aten.index_put_, aten.index_put) else ()
        self.waits += kind in WAITING or any(
            x is not None and x.dtype == torch.bool for x in indices
        )
        self.kernels += not func.is_view
        assert kind is not aten.index_add_, "on a GPU it adds by atomics, in any order"
        if kind is aten._grouped_mm:
            assert len(args[2]) < 1024, "CUDA's kernel takes fewer than 1,024 groups"
        if kind in (aten.bmm, aten.mm, aten.addmm, aten.addmm_, aten.baddbmm_):
            self.products[args[1].dtype] += 1
        if func is not aten.bmm.dtype:
            return func(*args, **kwargs or {})
        a, b, dtype = args
        assert (a.dtype, a.dtype.itemsize, dtype) == (b.dtype, 2, torch.float32)
        return truncating_product(a, b) if self.truncate else a.float() @ b.float()


class CountReads(TorchFunctionMode):
    """Counts the reads of a tensor that run no operator on a CPU."""

    reads = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.reads += func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu)
        return func(*args, **kwargs or {})
