"""Layer rules: each runs a layer once for all examples, and records its gradient's factors.

A rule takes its torch function and that function's arguments. If it returns NotImplemented, the
call runs under vmap on per-example copies of the parameters, which gives dense gradients.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._compat import functorch, graph
from torch_bridge._factors.arithmetic import acc_dtype
from torch_bridge._factors.gradients import Gradients, keeps_factors, matrix_shape
from torch_bridge._factors.hardware import hardware_of
from torch_bridge._per_sample.batch import sparse
from torch_bridge._per_sample.fallback import NeedsLoopError, runs_users_code
from torch_bridge._per_sample.layers import patches, quantised, taps
from torch_bridge._per_sample.layers.deferred import Deferred
from torch_bridge._per_sample.layers.row_sums import RowSums
from torch_bridge._per_sample.layers.taps import as_rows
from torch_bridge._per_sample.layers.uniform import UniformTensors
from torch_bridge._per_sample.layers.weight import (
    ABSENT,
    Weight,
    as_autocast_would,
    is_autocasting,
    swaps_last_axes,
)


class Layers:
    """The layer rules, and the parameters' per-example copies, for one microbatch.

    A rule's `record(x, out_grad)` is called once the output's gradient is known. It must not refer
    to `self`: the autograd graph holds it, and that cycle would never be collected.
    """

    def __init__(
        self,
        values: dict[str, torch.Tensor],
        names_by_id: dict[int, str],
        gradients_by_name: dict[str, Gradients],
        count: int,
    ) -> None:
        """`values` has every parameter, detached. `gradients_by_name` has the trained ones."""
        self._values, self._gradients, self.count = values, gradients_by_name, count
        self.trained = [x.parameter for x in gradients_by_name.values()]
        self.row_sums = RowSums()
        self.taps = taps.Taps(self.trained[0])
        self._names = names_by_id
        self.known = set(self._names)  # The ids of the tensors that the rules recognise.
        self.uniform = UniformTensors(self.known)
        self._views: dict[int, tuple[torch.Tensor, Weight]] = {}  # Held, to keep their ids.
        self.copies: dict[str, torch.Tensor] = {}
        self._mapped_copies: dict[str, torch.Tensor] = {}
        self._last_flattened: tuple[torch.Tensor, torch.Tensor] | None = None

    def per_example(self, x: Any) -> Any:
        """Replaces trained parameters by stride-0 copies, whose gradients are per example."""
        if type(x) is tuple or type(x) is list:
            return type(x)(map(self.per_example, x))
        if type(x) is Deferred:
            return x.computed()
        name = self._names.get(id(x))
        if name not in self._gradients or not x.requires_grad:
            return x
        if name not in self.copies:
            level, expand = self._own_level(), self._values[name].expand
            copy = functorch.outside_vmap(expand, self.count, *x.shape)
            copy.requires_grad = True
            self.copies[name], self._mapped_copies[name] = copy, functorch.wrap(copy, level)
        return self._mapped_copies[name]

    def start_vmap(self) -> int:
        self._level = functorch.start_vmap(self.count)
        return self._level

    def of_all_examples(self, x: torch.Tensor) -> torch.Tensor:
        """Steps out of the vmap: the result has the examples along a new first axis."""
        examples = functorch.unwrap(x, self._own_level())
        if examples is not None:
            return examples
        if isinstance(x, Deferred):
            return self.of_all_examples(x.computed())
        if x.layout != torch.strided:
            raise NeedsLoopError("a layer's input is a sparse constant; make it dense")
        return x.expand(self.count, *x.shape)

    def mapped(self, examples: torch.Tensor) -> torch.Tensor:
        """Steps back into the vmap: the inverse of `of_all_examples`."""
        return functorch.wrap(examples, self._level)

    def is_mapped_within(self, x: Any) -> bool:
        """Whether `x` differs by example, even if nested transforms have wrapped it again."""
        while isinstance(x, torch.Tensor) and functorch.unwrap(x, self._level) is None:
            if (inner := torch.func.debug_unwrap(x, recurse=False)) is x:
                return False
            x = inner
        return isinstance(x, torch.Tensor)

    def follow(self, x: torch.Tensor) -> None:
        """Adds `x` to the tensors that the rules recognise, for as long as it exists."""
        self.known.add(id(x))
        weakref.finalize(x, self.known.discard, id(x))

    def before_a_write(self, x: torch.Tensor) -> None:
        """Forgets what is known about `x`, whose values, strides or storage are about to change."""
        self.uniform.before_a_write(x)
        self._last_flattened = None
        if self._views.pop(id(x), None):
            self.known.discard(id(x))

    def _own_level(self) -> int:
        if functorch.transform_depth() != 1:
            raise NeedsLoopError(
                "a layer runs under a nested torch.func transform; call it outside of that"
            )
        return self._level

    def weight(self, given: Any, rank: int | None = None) -> Weight | None:
        """Returns None unless `given` is a parameter with `rank` axes, or a known view of one."""
        if given is None:
            return ABSENT if rank is None else None
        if (name := self._names.get(id(given))) is None:
            if not (view := self._views.get(id(given))):
                return None
            rank = rank or (2 if view[1].transposed else given.ndim)
            return view[1] if given.ndim == rank else None
        value = self._values[name]
        if rank is not None and value.ndim != rank:
            return None
        if not value.is_floating_point() or value.layout != torch.strided or not value.numel():
            return None
        gradients = self._gradients.get(name) if given.requires_grad else None
        return Weight(value, gradients, False, None if type(value) is torch.Tensor else given)

    def matrix(self, given: Any, rank: int) -> Weight | None:
        """Like `weight`, but also recognises a weight that was computed from parameters alone."""
        if weight := self.weight(given, rank):
            return weight
        if not (uniform := self.uniform.find(given)) or not uniform.matrix or given.ndim != rank:
            return None
        if not uniform.transposed and matrix_shape(given) != uniform.matrix.shape:
            return None
        if not (result := self.of_all_examples(given)).requires_grad:
            return Weight(uniform.value)
        return Weight(uniform.value, uniform.matrix.gradients, uniform.transposed, result=result)

    def _bias(self, given: Any, width: int) -> Weight | None:
        return self.weight(given) if given is None or given.shape == (width,) else None

    def transpose(self, func: Any, input: Any, *axes: Any, **rest: Any) -> Any:
        weight = self.weight(input, 2) or self.weight(input, 3)
        if not weight or rest or not swaps_last_axes(func, axes, weight.value.ndim):
            return NotImplemented
        return self.view(func, input, axes, weight.flipped())

    def reshape(self, func: Any, input: Any, *shape: Any, **rest: Any) -> Any:
        """Recognises a reshape that changes nothing, as in `nn.LinearCrossEntropyLoss`."""
        weight = self.weight(input) if id(input) in self._names else None
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        if not weight or rest or any(type(x) is not int for x in sizes):
            return NotImplemented
        if tuple(sizes) != input.shape or weight.subclass is not None:
            return NotImplemented
        return self.view(func, input, shape, weight)

    def view(self, func: Any, input: Any, args: Any, weight: Weight) -> torch.Tensor:
        """Returns `func(input, *args)`, which the rules will know as `weight`."""
        if not torch.is_grad_enabled():
            weight = weight._replace(gradients=None)
        result = func(self.per_example(input) if weight.gradients else input, *args)
        self._views[id(result)] = result, weight
        self.known.add(id(result))
        return result

    def linear(self, func: Any, input: Any, weight: Any, bias: Any = None) -> Any:
        matrix = self.matrix(weight, 2)
        return self._linear(input, matrix, bias) if matrix else NotImplemented

    def matmul(self, func: Any, *operands: Any, **rest: Any) -> Any:
        matrix = None if rest else self.matrix(operands[1], 2)
        return self._linear(operands[0], matrix.flipped(), None) if matrix else NotImplemented

    def addmm(self, func: Any, *operands: Any, **rest: Any) -> Any:
        matrix = None if rest or len(operands) != 3 else self.matrix(operands[2], 2)
        return (
            self._linear(operands[1], matrix.flipped(), operands[0]) if matrix else NotImplemented
        )

    def _linear(self, x: torch.Tensor, weight: Weight, given_bias: Any) -> torch.Tensor:
        bias = self._bias(given_bias, weight.value.shape[0])
        if not bias:
            out = self._linear(x, weight, None)
            return out + self.per_example(given_bias).to(out.dtype)
        return self.product(x, weight, bias)

    def product(self, x: torch.Tensor, weight: Weight, bias: Weight) -> torch.Tensor:
        """Returns `F.linear(x, weight, bias)`."""
        if isinstance(x, sparse.StandIn):
            return self._sparse_linear(x.part, weight, bias)
        if not x.ndim:
            raise ValueError("a linear layer's input must have an axis")
        if is_autocasting(x):  # The input is then kept in 16 bits.
            x = as_autocast_would(self.per_example(x))
        row_sums = self.row_sums

        def record(x: torch.Tensor, out_grad: torch.Tensor) -> None:
            out_grad = as_rows(out_grad)
            row_sums.add_bias(bias.gradients, out_grad)
            if weight.gradients:
                x = x if x.dtype is out_grad.dtype else x.to(out_grad.dtype)  # As autocast did.
                weight.add_product(out_grad, as_rows(x))

        def forward(x: torch.Tensor) -> torch.Tensor:
            # Only for a 2-D input does torch always make one matmul, with the bias fused.
            out = F.linear(self._flattened(x), weight.value, bias.value)
            return out.view(*x.shape[:-1], out.shape[1])

        return self._run(forward, record, x, weight, bias, is_linear=True)

    def _flattened(self, x: torch.Tensor) -> torch.Tensor:
        """Returns `x` as a matrix. Layers with one small input, as in attention, share the view."""
        # A checkpoint must be able to free `x`, and to run the same operators in both passes.
        if x.ndim == 2 or graph.saved_tensor_hooks():
            return x.flatten(0, -2)
        if self._last_flattened and self._last_flattened[0] is x:
            return self._last_flattened[1]
        matrix = x.flatten(0, -2)
        # A copy would miss later writes, and a view from under `no_grad` would lose the gradient.
        is_small = x.numel() <= hardware_of(x).small_tensor_elements
        if is_small and matrix.grad_fn and x.is_contiguous():
            self._last_flattened = x, matrix
        return matrix

    def _sparse_linear(self, part: sparse.Part, weight: Weight, bias: Weight) -> torch.Tensor:
        if part.entries.dense_dim() or part.entries.ndim < 2:
            raise NeedsLoopError("a sparse input lacks a sparse last axis; use sparse_dim=ndim")
        matrix, (count, *middle, _) = part.matrix(), part.entries.shape

        def forward(_: torch.Tensor) -> torch.Tensor:
            with torch.autocast(matrix.device.type, enabled=False):
                out = torch.sparse.mm(matrix, weight.value.T).reshape(count, 1, *middle, -1)
            return out if bias.value is None else out + bias.value

        row_sums = self.row_sums

        def record(_: torch.Tensor, out_grad: torch.Tensor) -> None:
            out_grad, (row, column) = as_rows(out_grad), matrix.indices()
            row_sums.add_bias(bias.gradients, out_grad)
            if weight.gradients:
                values = out_grad.flatten(0, 1).to(acc_dtype(out_grad.dtype))[row]
                values *= matrix.values()[:, None]
                example = row // math.prod(middle)
                weight.flipped().add_lookups(example, column, values, is_even=False)

        return self._run(forward, record, self.taps.anchor, weight, bias)

    def embedding(self, func: Any, input: Any, weight: Any, **options: Any) -> Any:
        table, padding = self.weight(weight, 2), options.get("padding_idx")
        if not table or options.get("scale_grad_by_freq") or options.get("max_norm") is not None:
            return NotImplemented

        def record(index: torch.Tensor, out_grad: torch.Tensor) -> None:
            values, at = as_rows(out_grad).flatten(0, 1), index.flatten().long()
            if not len(at):
                return
            if padding is not None:  # Dropping these rows would synchronise with a GPU.
                values = values.masked_fill((at == padding % len(table.value))[:, None], 0)
            example = torch.arange(len(at), device=at.device) // (len(at) // len(index))
            table.add_lookups(example, at, values, is_even=True)

        return self._run(lambda index: func(index, table.value, padding), record, input, table)

    def layer_norm(self, func: Any, input: Any, normalized_shape: Any, **options: Any) -> Any:
        """With a per-example gain, vmap would take three passes and save a second activation."""
        gain, bias = (self.weight(options.get(name)) for name in ("weight", "bias"))
        if not gain or not bias or gain.transposed or bias.transposed:
            return NotImplemented
        eps = options["eps"]
        row_sums = self.row_sums

        def record(x: torch.Tensor, out_grad: torch.Tensor) -> None:
            out_grad = out_grad.reshape(x.shape[0], -1, math.prod(normalized_shape))
            row_sums.add_bias(bias.gradients, out_grad)
            row_sums.add_gain(gain.gradients, out_grad, x.reshape(out_grad.shape), eps)

        def forward(x: torch.Tensor) -> torch.Tensor:
            return func(x, normalized_shape, gain.value, bias.value, eps)

        return self._run(forward, record, input, gain, bias)

    def scale(self, func: Any, *operands: Any, **rest: Any) -> Any:
        """The rule for a trained gain along the last axis, as in a hand-written RMS norm."""
        # In a checkpoint, the postponed row sums would hold the recomputed activations.
        if rest or len(operands) != 2 or graph.saved_tensor_hooks():
            return NotImplemented
        given, x = operands if id(operands[0]) in self._names else operands[::-1]
        if type(x) is not torch.Tensor or id(x) in self.known or not functorch.is_mapped(x):
            return NotImplemented
        gain = self.weight(given, 1) if torch.is_grad_enabled() else None
        if not gain or not gain.gradients or gain.subclass is not None:
            return NotImplemented
        if x.dtype is not given.dtype or x.shape[-1:] != given.shape:
            return NotImplemented
        if functorch.transform_depth() != 1:
            return NotImplemented
        row_sums = self.row_sums

        def record(x: torch.Tensor, out_grad: torch.Tensor) -> None:
            row_sums.add_scale(gain.gradients, as_rows(out_grad), as_rows(x))

        return self._run(gain.value.mul, record, x, gain)

    def convolution(
        self,
        func: Any,
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        kernel, offset = self.matrix(weight, weight.ndim), self._bias(bias, len(weight))
        inner = weight.ndim - 1  # The channels, and the axes that the kernel slides along.
        if not kernel or groups != 1 or isinstance(padding, str):
            return NotImplemented
        if input.ndim not in (inner, inner + 1):
            return NotImplemented
        if not offset:
            if bias.shape != weight.shape[:1] or bias.dtype != weight.dtype:
                return NotImplemented
            out = self.convolution(func, input, weight, None, stride, padding, dilation)
            return out + self.per_example(bias).to(out.dtype).view(-1, *[1] * (inner - 1))

        def forward(x: torch.Tensor) -> torch.Tensor:
            images = x.flatten(0, -inner - 1)
            out = func(images, kernel.value, offset.value, stride, padding, dilation)
            return out.unflatten(0, x.shape[:-inner])

        row_sums = self.row_sums

        def record(x: torch.Tensor, out_grad: torch.Tensor) -> None:
            out_grad = as_rows(out_grad.movedim(-inner, -1))
            row_sums.add_bias(offset.gradients, out_grad)
            if kernel.gradients:
                images = x.reshape(len(x), -1, *x.shape[-inner:]).to(out_grad.dtype)
                patches.record(kernel, images, out_grad, (stride, padding, dilation))

        return self._run(
            forward, record, as_autocast_would(self.per_example(input)), kernel, offset
        )

    @runs_users_code
    def _run(
        self,
        forward: Callable[[torch.Tensor], torch.Tensor],
        record: taps.Record,
        x: torch.Tensor,
        weight: Weight,
        bias: Weight = ABSENT,
        is_linear: bool = False,
    ) -> torch.Tensor:
        """Runs `forward` once, on all examples along the first axis of `x`."""
        examples = self.of_all_examples(self.per_example(x))
        is_trained = weight.gradients or bias.gradients
        packed = taps.pack(examples) if is_trained else None
        if weight.subclass is None:
            out = functorch.outside_vmap(forward, examples)  # That avoids vmap's overhead.
        else:
            out = quantised.run_on_subclass(forward, examples, weight.subclass)
        if is_trained:
            # Recording after the backward pass is faster, but holds the input and the output's
            # gradient until then. That costs little if they are small, or are kept as factors.
            may_wait = out.numel() <= hardware_of(out).small_tensor_elements
            if is_linear and weight.gradients and not may_wait:
                p, q = weight.value.shape
                may_wait = keeps_factors(out.numel() // (self.count * p), p, q)
            before = () if weight.result is None else (weight.result,)
            series = (weight.gradients, weight.transposed, bias.gradients) if is_linear else None
            out = self.taps.tap(out, examples, record, may_wait, packed, before, series)
        return self.mapped(out)


_T: Any = torch.Tensor
RULES: dict[Any, Callable[..., Any]] = {
    F.linear: Layers.linear,
    F.embedding: Layers.embedding,
    _T.reshape: Layers.reshape,
    F.layer_norm: Layers.layer_norm,
    **dict.fromkeys((torch.mul, _T.mul), Layers.scale),
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), Layers.convolution),
    **dict.fromkeys((torch.addmm, _T.addmm, torch.sparse.addmm), Layers.addmm),
    **dict.fromkeys(
        (torch.matmul, _T.matmul, _T.__matmul__, torch.mm, _T.mm, torch.sparse.mm),
        Layers.matmul,
    ),
    **dict.fromkeys(
        (torch.t, _T.t, _T.T.__get__, _T.mT.__get__, torch.transpose, _T.transpose),
        Layers.transpose,
    ),
}
