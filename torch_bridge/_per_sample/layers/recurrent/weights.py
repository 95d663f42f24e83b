"""Reads the arguments of torch's recurrent layers and cells, and finds their results' dtypes."""

import functools
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from torch_bridge._compat import functorch, pytree
from torch_bridge._per_sample.layers.recurrent import scans
from torch_bridge._per_sample.layers.standard import Layers
from torch_bridge._per_sample.layers.weight import ABSENT, Weight, is_autocasting

LAYERS = {
    torch.lstm: scans.LSTM,
    torch.gru: scans.GRU,
    torch.rnn_tanh: scans.TANH,
    torch.rnn_relu: scans.RELU,
}
CELLS = {
    torch.lstm_cell: scans.LSTM,
    torch.gru_cell: scans.GRU,
    torch.rnn_tanh_cell: scans.TANH,
    torch.rnn_relu_cell: scans.RELU,
}


class CellWeights(NamedTuple):
    """The weights of a cell, or of one layer in one direction, in torch's order."""

    input: Weight
    state: Weight
    input_bias: Weight = ABSENT
    state_bias: Weight = ABSENT
    projection: Weight = ABSENT

    @classmethod
    def of(cls, layers: Layers, *given: Any) -> "CellWeights | None":
        """Returns None unless all examples share each weight. Pass None for an absent weight."""
        shared = [x for x in map(functools.partial(_weight_of, layers), given) if x]
        return cls(*shared) if len(shared) == len(given) else None

    def fit(self, scan: scans.Scan, inputs: int, widths: Sequence[int]) -> bool:
        """Whether they have one dtype, and the shapes for an input and states of these widths."""
        rows, present = scan.gates * widths[-1], [x.value for x in self if x is not ABSENT]
        shapes = (rows, inputs), (rows, widths[0]), (rows,), (rows,), (widths[0], widths[-1])
        if self.projection is ABSENT and widths[0] != widths[-1]:
            return False
        pairs = zip(self, shapes, strict=True)
        has_shapes = all(x is ABSENT or x.value.shape == shape for x, shape in pairs)
        return has_shapes and len({(x.dtype, x.device) for x in present}) == 1


def _weight_of(layers: Layers, given: Any) -> Weight | None:
    if weight := layers.weight(given) or layers.matrix(given, 2):
        return weight if weight.subclass is None else None
    is_constant = is_dense(given) and not functorch.is_mapped(given) and not given.requires_grad
    return Weight(given.clone()) if is_constant and given.is_floating_point() else None


def states_in(scan: scans.Scan, given: Any, rank: int) -> list[torch.Tensor] | None:
    """Returns the initial states as a list, if they are what this kind of layer takes."""
    states = list(given) if scan.states > 1 and isinstance(given, list | tuple) else [given]
    are_tensors = all(is_dense(x) and x.ndim == rank and x.numel() for x in states)
    return states if are_tensors and len(states) == scan.states else None


def is_dense(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided


def result_dtypes(
    func: Any, operands: Sequence[torch.Tensor], weights: CellWeights, is_uneven: bool = False
) -> Sequence[torch.dtype] | None:
    """Returns the dtypes of torch's results for this input and states, or None if it raises.

    Under autocast they depend on the layer and on the kernel that torch picks, so we ask torch.
    `is_uneven` says that one example's sequences may differ in length.
    """
    like, dtypes = weights.input.value, tuple(x.dtype for x in operands)
    if any(x.device != like.device for x in operands):
        return None
    if not is_autocasting(like):
        return dtypes[func in CELLS :] if set(dtypes) == {like.dtype} else None
    backends: Any = torch.backends
    settings = torch.get_autocast_dtype(like.device.type), torch.is_grad_enabled()
    form = like.device, like.dtype, weights.projection is not ABSENT, is_uneven
    return _ask_torch(func, dtypes, form, settings, backends.cudnn.enabled, backends.mkldnn.enabled)


@functools.lru_cache(256)
def _ask_torch(func: Any, dtypes: Any, form: Any, settings: Any, *_: Any) -> Any:
    """Runs a tiny layer in a thread of its own, which no mode, transform or checkpoint sees."""
    (device, weight_dtype, projects, is_uneven), (lower, has_grad) = form, settings
    scan, outputs = (LAYERS | CELLS)[func], 1 if projects else 2

    def run() -> Any:
        shapes = [(2 * scan.gates, 1), (2 * scan.gates, outputs), *[(1, 2)] * projects]
        weights = [torch.zeros(x, dtype=weight_dtype, device=device) for x in shapes]
        x, *states = (
            torch.zeros((steps, 2, width)[func in CELLS :], dtype=dtype, device=device)
            for (steps, width), dtype in zip(((2, 1), (1, outputs), (1, 2)), dtypes, strict=False)
        )
        given, options = states if scan.states > 1 else states[0], (False, 1, 0.0, True, False)
        with torch.autocast(device.type, lower), torch.set_grad_enabled(has_grad):
            if func in CELLS:
                return func(x, given, *weights)
            if is_uneven:
                sizes = torch.tensor([2, 1], device="cpu")
                return func(x.flatten(0, 1)[:3], sizes, given, weights, *options)
            return func(x, given, weights, *options, False)

    # cuDNN warns about weights that are not in one flat buffer.
    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings(action="ignore"):
        outcome = pool.submit(run)
        if isinstance(outcome.exception(), RuntimeError):
            return None
    return [x.dtype for x in pytree.tree_leaves(outcome.result())]
