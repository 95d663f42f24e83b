"""The rule for a recurrent cell: two linear layers, and the gates under ordinary autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_bridge._compat import functorch
from torch_bridge._factors.arithmetic import acc_dtype
from torch_bridge._per_sample.fallback import runs_users_code
from torch_bridge._per_sample.layers.recurrent import scans
from torch_bridge._per_sample.layers.recurrent.weights import (
    CELLS,
    CellWeights,
    is_dense,
    result_dtypes,
    states_in,
)
from torch_bridge._per_sample.layers.standard import Layers


@runs_users_code
def _cell(layers: Layers, func: Any, *args: Any, **rest: Any) -> Any:
    if rest or not 4 <= len(args) <= 6 or not is_dense(input := args[0]) or input.ndim != 2:
        return NotImplemented
    scan, weights = CELLS[func], CellWeights.of(layers, *args[2:])
    if not weights or not (states := states_in(scan, args[1], 2)):
        return NotImplemented
    widths = [state.shape[1] for state in states]
    if {len(x) for x in states} != {len(input)} or not weights.fit(scan, input.shape[1], widths):
        return NotImplemented
    if not (dtypes := result_dtypes(func, [input, *states], weights)):
        return NotImplemented
    products = (
        layers.product(input, weights.input, weights.input_bias),
        layers.product(states[0], weights.state, weights.state_bias),
    )
    operands = [layers.of_all_examples(x) for x in (*products, layers.per_example(states[-1]))]
    results = functorch.outside_vmap(_one_step, scan, operands, dtypes)
    return tuple(map(layers.mapped, results)) if scan.states > 1 else layers.mapped(results[0])


def _one_step(
    scan: scans.Scan, operands: Sequence[torch.Tensor], dtypes: Sequence[torch.dtype]
) -> list[torch.Tensor]:
    """`operands` are the input's product, the state's product, and an LSTM's cell or the state."""
    of_input, of_state, state = (_cast(x, acc_dtype(operands[0].dtype)) for x in operands)
    if scan is scans.LSTM:
        gates = of_input + of_state
        i, f, _, o = gates.sigmoid().chunk(4, 2)
        cell = torch.addcmul(f * state, i, gates.chunk(4, 2)[2].tanh())
        results = [o * cell.tanh(), cell]
    elif scan is scans.GRU:
        (a, b), (c, d) = (x.split(2 * state.shape[2], 2) for x in (of_input, of_state))
        r, z = (a + c).sigmoid().chunk(2, 2)
        results = [torch.lerp(torch.addcmul(b, r, d).tanh(), state, z)]
    else:
        results = [(torch.tanh if scan is scans.TANH else torch.relu)(of_input + of_state)]
    return list(map(_cast, results, dtypes))


def _cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x if x.dtype is dtype else x.to(dtype)


RULES: dict[Any, Callable[..., Any]] = dict.fromkeys(CELLS, _cell)
