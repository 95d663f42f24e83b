"""The steps of one recurrent layer in one direction, forwards and backwards, without autograd.

A step is one product and a few elementwise operations, in place. Whatever does not depend on the
step before is computed for all steps at once.

Sequences are `[steps, sequences, width]`. A sequence of states has the initial one in front.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

_aten: Any = torch.ops.aten

Tensors = tuple[torch.Tensor, ...]


class Recurrence(NamedTuple):
    """What the steps need besides the sequences."""

    weight: torch.Tensor  # `[gates, outputs]`
    bias: torch.Tensor | None  # Only for a GRU. Other kinds add it to the input's bias.
    projection: torch.Tensor | None  # `[outputs, width]`, for an LSTM that has one.
    steps: int  # How many to run. Later steps are padding in every sequence, and stay zero.

    def forwards(self, *sequences: torch.Tensor) -> Iterator[Tensors]:
        return zip(*(x[: self.steps].unbind() for x in sequences), strict=True)

    def backwards(self, *sequences: torch.Tensor) -> Iterable[Tensors]:
        return reversed(list(self.forwards(*sequences)))


class Grads(NamedTuple):
    """The gradients of `x @ weight_ih.T` and `hidden @ weight_hh.T`, which make up the gates."""

    of_input_product: torch.Tensor
    of_state_product: torch.Tensor
    of_projection: Tensors = ()  # The two factors of an LSTM's projection, if it has one.


class Scan(NamedTuple):
    """One kind of recurrence: its numbers of gates and states, and its two passes.

    `forward(recurrence, gates, *states)` fills the states, and returns what else to save. `gates`
    holds the input's product, and is overwritten.
    `backward(recurrence, grads, gates, *states, *saved)` adds to each state's gradient what reaches
    it through the later steps.
    """

    gates: int
    states: int
    forward: Callable[..., Tensors]
    backward: Callable[..., Grads]


def add_product(total: torch.Tensor, x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """Adds `x @ matrix` to `total`. The product has the dtype of `matrix`, which may be 16-bit."""
    if matrix.dtype is total.dtype:
        return total.addmm_(x, matrix)
    return total.add_(x.to(matrix.dtype) @ matrix)


def _through_sigmoid(grad: torch.Tensor, y: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return _aten.sigmoid_backward.grad_input(grad, y, grad_input=out)


def _through_tanh(grad: torch.Tensor, y: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return _aten.tanh_backward.grad_input(grad, y, grad_input=out)


def _like(x: torch.Tensor, recurrence: Recurrence) -> torch.Tensor:
    """Returns memory for the steps to fill."""
    result = torch.empty_like(x, memory_format=torch.contiguous_format)
    result[recurrence.steps :] = 0
    return result


def _lstm_forward(
    recurrence: Recurrence, gates: torch.Tensor, hidden: torch.Tensor, cells: torch.Tensor
) -> Tensors:
    weight, projection = recurrence.weight.T.contiguous(), recurrence.projection
    tanh_cells, first_two = _like(cells[1:], recurrence), gates.chunk(2, 2)[0]
    parts = gates, first_two, *gates.chunk(4, 2), tanh_cells, hidden[1:], cells[1:]
    h, c = hidden[0], cells[0]
    for all_gates, i_and_f, i, f, g, o, tanh_c, next_h, next_c in recurrence.forwards(*parts):
        add_product(all_gates, h, weight)
        i_and_f.sigmoid_()
        c = torch.mul(f, c, out=next_c).addcmul_(i, g.tanh_())
        torch.tanh(c, out=tanh_c)
        if projection is None:
            h = torch.mul(o.sigmoid_(), tanh_c, out=next_h)
        else:
            h = add_product(next_h.zero_(), o.sigmoid_() * tanh_c, projection.T)
    return (tanh_cells,)


def _lstm_backward(
    recurrence: Recurrence,
    grads: Tensors,
    gates: torch.Tensor,
    _: torch.Tensor,
    cells: torch.Tensor,
    tanh_cells: torch.Tensor,
) -> Grads:
    (of_hidden, of_cells), (weight, _bias, projection, steps) = grads, recurrence
    # `of_gates` first holds local derivatives: of the new cell by i, f and g, and of the output
    # by o. The loop multiplies them by the incoming gradients.
    i, f, g, o = gates.chunk(4, 2)
    of_i, of_f, of_g, of_o = (of_gates := torch.empty_like(gates)).chunk(4, 2)
    _through_sigmoid(g, i, of_i)
    _through_sigmoid(cells[:-1], f, of_f)
    _through_tanh(i, g, of_g)
    _through_sigmoid(tanh_cells, o, of_o)
    of_gates[steps:] = 0
    by_cell = _through_tanh(o, tanh_cells, torch.empty_like(tanh_cells))
    first_three = of_gates.unflatten(2, (4, -1))[:, :, :3].transpose(1, 2)
    parts = of_gates, first_three, of_o, by_cell, f, of_hidden, of_cells
    dh, dc = of_hidden[steps], of_cells[steps]
    for all_gates, d_ifg, d_o, slope, forget, earlier_h, earlier_c in recurrence.backwards(*parts):
        dh = dh if projection is None else (dh.to(projection.dtype) @ projection).to(dh.dtype)
        d_ifg.mul_(dc.addcmul_(dh, slope))
        d_o.mul_(dh)
        dh, dc = add_product(earlier_h, all_gates, weight), earlier_c.addcmul_(dc, forget)
    return Grads(of_gates, of_gates, () if projection is None else (of_hidden[1:], o * tanh_cells))


def _gru_forward(recurrence: Recurrence, gates: torch.Tensor, hidden: torch.Tensor) -> Tensors:
    weight, width = recurrence.weight.T.contiguous(), hidden.shape[2]
    products = torch.empty_like(gates)
    products[:] = 0 if recurrence.bias is None else recurrence.bias
    parts = *products.split(2 * width, 2), gates[..., : 2 * width], *gates.chunk(3, 2), hidden[1:]
    h = hidden[0]
    for product, for_rz, for_n, r_and_z, r, z, n, next_h in recurrence.forwards(products, *parts):
        add_product(product, h, weight)
        r_and_z.add_(for_rz).sigmoid_()
        h = torch.lerp(n.addcmul_(r, for_n).tanh_(), h, z, out=next_h)
    return (products[..., 2 * width :].contiguous(),)


def _gru_backward(
    recurrence: Recurrence,
    grads: Tensors,
    gates: torch.Tensor,
    hidden: torch.Tensor,
    for_n: torch.Tensor,
) -> Grads:
    (of_hidden,), (weight, _, _, steps) = grads, recurrence
    # `of_product` first holds the new state's local derivatives, which the loop multiplies by dh.
    r, z, n = gates.chunk(3, 2)
    of_r, of_z, of_n = (of_product := torch.empty_like(gates)).chunk(3, 2)
    by_n = _through_tanh(1 - z, n, torch.empty_like(for_n))
    _through_sigmoid(torch.mul(by_n, for_n, out=of_r), r, of_r)
    _through_sigmoid(torch.sub(hidden[:-1], n, out=of_z), z, of_z)
    torch.mul(by_n, r, out=of_n)
    of_product[steps:] = 0
    by_gate, dh = of_product.unflatten(2, (3, -1)).transpose(1, 2), of_hidden[steps]
    for whole, each, update, earlier in recurrence.backwards(of_product, by_gate, z, of_hidden):
        each.mul_(dh)
        dh = add_product(earlier.addcmul_(dh, update), whole, weight)
    return Grads(torch.cat([of_r, of_z, by_n.mul_(of_hidden[1:])], 2), of_product)


def _simple(
    activate: Callable[..., torch.Tensor], slope: Callable[[torch.Tensor], torch.Tensor]
) -> Scan:
    """Returns a plain RNN's scan. `slope` gives the activation's derivative from its result."""

    def forward(recurrence: Recurrence, gates: torch.Tensor, hidden: torch.Tensor) -> Tensors:
        weight, h = recurrence.weight.T.contiguous(), hidden[0]
        for gate, next_h in recurrence.forwards(gates, hidden[1:]):
            h = activate(add_product(gate, h, weight), out=next_h)
        return ()

    def backward(recurrence: Recurrence, grads: Tensors, _: Any, hidden: torch.Tensor) -> Grads:
        (of_hidden,), of_gates = grads, slope(hidden[1:])
        of_gates[recurrence.steps :] = 0
        dh = of_hidden[recurrence.steps]
        for gate, earlier in recurrence.backwards(of_gates, of_hidden):
            dh = add_product(earlier, gate.mul_(dh), recurrence.weight)
        return Grads(of_gates, of_gates)

    return Scan(1, 1, forward, backward)


LSTM = Scan(4, 2, _lstm_forward, _lstm_backward)
GRU = Scan(3, 1, _gru_forward, _gru_backward)
TANH = _simple(torch.tanh, lambda y: 1 - y * y)
RELU = _simple(lambda x, out: torch.clamp(x, min=0, out=out), lambda y: (y > 0).to(y.dtype))
