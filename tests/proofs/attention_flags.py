"""Prints what reaches CUDA's attention kernels from an unconverted model, on fake tensors.

torch chooses a kernel by asking the GPU, so this program replaces that choice in torch's library.
"""

import contextlib
import ctypes
from pathlib import Path

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode

from torch_bridge import per_sample_grads


class Reached(BaseException):
    """Ends the forward pass, because a backward pass would need a device."""


class StopAtAttention(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "attention" in (name := func.overloadpacket.__name__):
            given = dict(zip((x.name for x in func._schema.arguments), args, strict=False))
            print(f"{name}, compute_log_sumexp={given['compute_log_sumexp']}")
            raise Reached
        return func(*args, **kwargs or {})


def heads(model, x):
    return model.out_proj(x).unflatten(-1, (2, 64)).transpose(1, 2)


LOSSES = {
    "function": lambda m, x: F.scaled_dot_product_attention(*[heads(m, x)] * 3, is_causal=True),
    "grouped heads": lambda m, x: F.scaled_dot_product_attention(
        h := heads(m, x), *[h.narrow(1, 0, 1)] * 2, enable_gqa=True
    ),
    "module": lambda m, x: m(x, x, x, need_weights=False)[0],
}

if __name__ == "__main__":
    library = ctypes.CDLL(Path(torch.__file__).parent / "lib/libtorch_cpu.so")
    # The table's second entry is CUDA's function.
    choosers = (ctypes.c_void_p * 2).in_dll(library, "_ZN2at6native22_fused_sdp_choice_stubE")
    torch.cuda.get_rng_state = lambda _: torch.get_rng_state()
    for backend in (SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        choose = ctypes.CFUNCTYPE(ctypes.c_int64)(backend.__int__)
        choosers[1] = ctypes.cast(choose, ctypes.c_void_p).value
        for title, loss_fn in LOSSES.items():
            print(title, end=": ")
            options = {"device": "cuda:0", "dtype": torch.float16}
            with FakeTensorMode(allow_non_fake_inputs=True), contextlib.suppress(Reached):
                model = torch.nn.MultiheadAttention(128, 2, batch_first=True, **options)
                with StopAtAttention():
                    per_sample_grads(loss_fn, model, torch.empty(3, 64, 128, **options))
