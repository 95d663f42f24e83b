"""The rule for a recurrent layer over whole sequences, with its several layers and directions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._compat import functorch
from torch_bridge._factors.arithmetic import joined
from torch_bridge._per_sample.fallback import runs_users_code
from torch_bridge._per_sample.layers.recurrent import fused, stepwise
from torch_bridge._per_sample.layers.recurrent.passes import Lengths, Pass
from torch_bridge._per_sample.layers.recurrent.weights import (
    LAYERS,
    CellWeights,
    is_dense,
    result_dtypes,
    states_in,
)
from torch_bridge._per_sample.layers.standard import Layers
from torch_bridge._per_sample.layers.taps import Taps
from torch_bridge._per_sample.layers.weight import as_autocast_would


@runs_users_code
def over_sequences(
    layers: Layers, func: Any, x: torch.Tensor, lengths: Lengths | None, *arguments: Any
) -> list[torch.Tensor] | None:
    """Returns the output and the final states of all examples, or None if unsupported.

    `x` and the output are `[examples, steps, sequences, width]`, padded with zeros. `arguments` are
    those of `torch.lstm`, from the initial states to `bidirectional`.
    """
    given, parameters, has_biases, depth, dropout, is_training, is_bidirectional = arguments
    scan, directions, (count, _, sequences, width) = LAYERS[func], 1 + is_bidirectional, x.shape
    if (
        x.is_meta
        or not x.numel()
        or not (states := states_in(scan, given, 3))
        or not 0 <= dropout <= 1
    ):
        return None
    widths = [state.shape[2] for state in states]
    size = 2 + 2 * has_biases + (widths[0] != widths[-1])
    if {state.shape[:2] for state in states} != {(depth * directions, sequences)}:
        return None
    if len(parameters) != size * depth * directions:
        return None
    cells = []
    for number in range(depth * directions):
        weights = list(parameters[number * size : (number + 1) * size])
        weights[2:2] = [] if has_biases else [None, None]
        inputs = width if number < directions else directions * widths[0]
        if not (cell := CellWeights.of(layers, *weights)) or not cell.fit(scan, inputs, widths):
            return None
        cells.append(cell)
    if len({(cell.input.value.dtype, cell.input.value.device) for cell in cells}) > 1:
        return None
    is_uneven = lengths is not None and sequences > 1
    if not (dtypes := result_dtypes(func, [x, *states], cells[0], is_uneven)):
        return None
    dtype = as_autocast_would(cells[0].input.value.new_empty(0)).dtype
    passes = [Pass(scan, cell, dtype, count, lengths) for cell in cells]
    states = [layers.of_all_examples(layers.per_example(state)) for state in states]
    with torch.autocast(x.device.type, enabled=False):
        first, *initial = (y.transpose(0, 1).flatten(1, 2) for y in (x, *states))
        results = _run_stacked_layers(
            layers.taps, passes, first, initial, directions, dropout * is_training
        )
        return [
            y.unflatten(1, (count, sequences))
            .transpose(0, 1)
            .to(result_dtype, memory_format=torch.contiguous_format, copy=True)
            for y, result_dtype in zip(results, dtypes, strict=True)
        ]


@runs_users_code
def _run_stacked_layers(
    taps: Taps,
    passes: list[Pass],
    x: torch.Tensor,
    initial: Sequence[torch.Tensor],
    directions: int,
    dropout: float,
) -> list[torch.Tensor]:
    """Runs the layers in turn. The states are `[passes, sequences, width]`."""
    finals, outputs = [], list[torch.Tensor]()
    for number, (layer, *states) in enumerate(zip(passes, *initial, strict=True)):
        if len(outputs) == directions:
            x, outputs = functorch.outside_vmap(F.dropout, joined(outputs, 2), dropout), []
        run, is_reversed = (
            fused.run if fused.is_faster(layer, x) else stepwise.run,
            number % directions,
        )
        out, last = run(layer, taps, layer.reversed(x) if is_reversed else x, states)
        outputs.append(layer.reversed(out) if is_reversed else out)
        finals.append(last)
    return [joined(outputs, 2), *map(torch.stack, zip(*finals, strict=True))]


@runs_users_code
def _layer(layers: Layers, func: Any, *args: Any, **rest: Any) -> Any:
    """The rule for sequences that are not packed."""
    if rest or len(args) != 9 or not is_dense(args[0]) or args[0].ndim != 3:
        return NotImplemented
    input, *arguments, batch_first = args
    x = layers.of_all_examples(layers.per_example(input))
    results = over_sequences(
        layers, func, x.transpose(1, 2) if batch_first else x, None, *arguments
    )
    if results is None:
        return NotImplemented
    results[0] = results[0].transpose(1, 2) if batch_first else results[0]
    return tuple(map(layers.mapped, results))


RULES: dict[Any, Callable[..., Any]] = dict.fromkeys(LAYERS, _layer)
