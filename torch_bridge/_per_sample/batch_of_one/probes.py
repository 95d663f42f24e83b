"""Function modes that turn dropout off, and that simulate rounding errors."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from torch_bridge._attention.entry import attention
from torch_bridge._per_sample.fallback import runs_users_code

_DROPOUTS = (
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout),
    *(torch.dropout, torch.dropout_, torch.feature_dropout, torch.alpha_dropout),
)
# The position and the keyword of each function's dropout rate.
_RATES: dict[Any, tuple[int, str]] = {
    **dict.fromkeys(_DROPOUTS, (1, "p")),
    F.scaled_dot_product_attention: (4, "dropout_p"),
    F.multi_head_attention_forward: (10, "dropout_p"),
    attention: (3, "dropout_p"),
}
_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d)
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_PRODUCTS = {
    *(F.linear, torch.addmm, torch.matmul, torch.Tensor.matmul, torch.bmm, torch.einsum),
    *(F.scaled_dot_product_attention, *_CONVOLUTIONS),
}


class NoDropout(TorchFunctionMode):
    """Sets every dropout rate to 0, and records which dtypes the loss computes in.

    Unlike `model.eval()`, it leaves checkpointing on.
    """

    def __init__(self) -> None:
        super().__init__()
        self._dtypes: set[torch.dtype] = set()

    @runs_users_code
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _RATES:
            position, keyword = _RATES[func]
            if position < len(args):
                args = (*args[:position], 0.0, *args[position + 1 :])
            else:
                kwargs = kwargs | {keyword: 0.0}
        result = func(*args, **kwargs)
        if isinstance(out := result[0] if func in _RECURRENT else result, torch.Tensor):
            self._dtypes.add(torch.float16 if _may_use_tf32(func, out) else out.dtype)
        if func in _DROPOUTS and func is not torch.dropout_ and not kwargs.get("inplace"):
            return result.clone()  # The model may change it in place, as it could dropout's.
        return result

    @property
    def may_overflow(self) -> bool:
        return torch.float16 in self._dtypes

    def narrowest_dtype(self) -> torch.dtype:
        """Returns the least precise dtype that the loss has used. TF32 counts as float16."""
        order = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
        seen = {dtype.to_real() for dtype in self._dtypes}
        return next((dtype for dtype in order if dtype in seen), torch.float32)


def _may_use_tf32(func: Any, result: torch.Tensor) -> bool:
    if (func not in _PRODUCTS and func not in _RECURRENT) or result.dtype != torch.float32:
        return False
    backends: Any = torch.backends
    if func in _RECURRENT:
        operation = backends.cudnn.rnn if result.is_cuda else backends.mkldnn.rnn
    elif func in _CONVOLUTIONS:
        operation = backends.cudnn.conv if result.is_cuda else backends.mkldnn.conv
    else:
        operation = backends.cuda.matmul if result.is_cuda else backends.mkldnn.matmul
    return operation.fp32_precision not in ("ieee", "none")


class RoundingNoise(NoDropout):
    """Also perturbs each matrix product, by a little more than reordering its sums would."""

    def __init__(self, dtype: torch.dtype, sign: int = 1) -> None:
        super().__init__()
        self._size = sign * torch.finfo(dtype).eps * (16 if dtype.itemsize > 2 else 1)

    @runs_users_code
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if func not in _PRODUCTS or not result.is_floating_point():
            return result
        # The noise is a hash of the values, so a checkpoint's recomputation gets the same.
        values = result.detach()
        noise = torch.sin(1e6 * torch.frexp(values.double()).mantissa).to(values.dtype)
        return result + self._size * noise * values
