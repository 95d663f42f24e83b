"""The operations whose result is a product of two factors: matmuls, convolutions, lookups, heads.

Each gives one term of a weight's gradient, for one use of that weight in the loss.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._clipping.factors.layout import GROUP, LEFT, RIGHT, Layout
from jaxattn._clipping.factors.stacking import STATIC
from jaxattn._clipping.jaxpr.nodes import Node, is_zero
from jaxattn._clipping.jaxpr.operands import Loop, Operand, View, Windows
from jaxattn._head.rules import WEIGHT_GRADIENT
from jaxattn._head.softmax import LogitGrads, map_tokens

DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)
_SCATTER_MODES = (
    lax.GatherScatterMode.CLIP,
    lax.GatherScatterMode.FILL_OR_DROP,
    lax.GatherScatterMode.PROMISE_IN_BOUNDS,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Term:
    """One use's share of a gradient: `left.mT @ right` in each group, arranged by `layout`.

    A lookup's left factor is one-hot, so `left` holds its indices, whose column i is below
    `extents[i]`. An index out of range is clamped if `clamps`, and otherwise dropped. For
    `linear_cross_entropy`, `left` is a `LogitGrads`, with an `Operand` for each per-token array.
    """

    left: Operand | LogitGrads
    right: Operand
    layout: Layout = dataclasses.field(metadata=STATIC)
    extents: tuple[int, ...] = dataclasses.field(default=(), metadata=STATIC)
    clamps: bool = dataclasses.field(default=False, metadata=STATIC)

    @property
    def is_lookup(self) -> bool:
        return bool(self.extents)

    @property
    def is_head(self) -> bool:
        return isinstance(self.left, LogitGrads)

    def swapped(self) -> "Term":
        """Swaps the factors, except in a lookup or a head, whose special factor must stay left."""
        if self.is_lookup or isinstance(self.left, LogitGrads):
            return self
        return Term(self.right, self.left, self.layout.swapped())

    def looped(self, loop: Loop) -> "Term":
        """The term for all steps of a scan, whose values have been stacked."""
        assert isinstance(self.left, Operand)
        left, right = (
            dataclasses.replace(x, loops=(loop, *x.loops)) for x in (self.left, self.right)
        )
        layout = self.layout.stacked(loop.length) if loop.is_stacked else self.layout
        return dataclasses.replace(self, left=left, right=right, layout=layout)

    def transposed(self, shape: Sequence[int], permutation: Sequence[int]) -> "Term | None":
        layout = self.layout.transposed(shape, permutation)
        return None if layout is None else dataclasses.replace(self, layout=layout)

    def sliced(self, shape: Sequence[int], axis: int, kept: range) -> "Term | None":
        if kept == range(shape[axis]):
            return self
        if (sliced := self.layout.sliced(shape, axis, kept)) is None:
            return None
        layout, cut = sliced
        if (self.is_lookup or self.is_head) and cut.digit.side == LEFT:
            return None
        left = self.left.cut(cut, LEFT) if isinstance(self.left, Operand) else self.left
        return dataclasses.replace(self, left=left, right=self.right.cut(cut, RIGHT), layout=layout)


def term_of(node: Node) -> Term | None:
    if node.operation == "scatter-add":
        return _lookup(node)
    if node.operation == "dynamic_update_slice":
        return _single_lookup(node)
    if node.operation == WEIGHT_GRADIENT:
        return _head(node)
    read = {"dot_general": _matmul, "conv_general_dilated": _convolution}.get(node.operation)
    if read is None or any(x.dtype not in DTYPES or 0 in x.shape for x in (node, *node.operands)):
        return None
    return read(node)


def _matmul(node: Node) -> Term:
    row_axes, group_axes = node.params["dimension_numbers"]
    left, right = (
        Operand(x.value, View.of(x.shape, groups, rows))
        for x, groups, rows in zip(node.operands, group_axes, row_axes, strict=True)
    )
    sides = [GROUP] * len(group_axes[0])
    sides += [LEFT] * len(left.view.columns) + [RIGHT] * len(right.view.columns)
    return Term(left, right, Layout.of(sides, node.shape))


def _head(node: Node) -> Term | None:
    """Reads the weight gradient of `linear_cross_entropy`, if all examples share that weight.

    Keeping a weight for each example would take as much memory as the gradients.
    """
    grads = node.params["structure"].unflatten(node.operands[1:])
    if not all(x.is_shared for x in jax.tree.leaves(grads.head)) or 0 in grads.cotangents.shape:
        return None
    grads = dataclasses.replace(grads, head=jax.tree.map(lambda x: x.value, grads.head))
    left = map_tokens(
        lambda x: Operand(x.value, View.of(x.shape, (), range(len(x.shape) - 1))), grads
    )
    return Term(left, left.softmax.hidden, Layout.of([LEFT, RIGHT], node.shape))


def _convolution(node: Node) -> Term:
    """A kernel's gradient is itself a convolution, of the input with the output's gradient.

    In it, the kernel's taps are the output positions, and the image's positions are the window.
    So the rows are the window and the contracted features, and the left factor holds the patches.
    """
    (lhs, rhs), params = node.operands, node.params
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    batch_groups, feature_groups = params["batch_group_count"], params["feature_group_count"]
    groups = batch_groups * feature_groups  # One of the two is 1.

    # Every axis of `lhs` becomes two: a group and the rest of it, or the windows and their size.
    pairs = {
        lhs_spec[0]: (batch_groups, lhs.shape[lhs_spec[0]] // batch_groups),
        lhs_spec[1]: (feature_groups, lhs.shape[lhs_spec[1]] // feature_groups),
    }
    windows, columns = [], {out_spec[0]: 2 * lhs_spec[0] + 1}
    for i, axis in enumerate(lhs_spec[2:]):
        number, size = node.shape[out_spec[2 + i]], rhs.shape[rhs_spec[2 + i]]
        before, after = map(int, params["padding"][i])
        padding = before, after, int(params["lhs_dilation"][i]) - 1
        stride, dilation = int(params["window_strides"][i]), int(params["rhs_dilation"][i])
        windows.append(Windows(axis, padding, number, stride, size, dilation))
        pairs[axis], columns[out_spec[2 + i]] = (number, size), 2 * axis
    left = View(
        shape=tuple(size for axis in sorted(pairs) for size in pairs[axis]),
        groups=(2 * lhs_spec[0], 2 * lhs_spec[1]),
        rows=tuple(2 * axis + 1 for axis in lhs_spec[1:]),
        columns=tuple(columns[axis] for axis in sorted(columns)),
        windows=tuple(sorted(windows, reverse=True)),
    )

    def with_groups(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
        return (*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])

    rows = [axis + (axis > rhs_spec[0]) for axis in rhs_spec[1:]]
    right = View.of(with_groups(rhs.shape, rhs_spec[0]), [rhs_spec[0]], rows)
    sides = [LEFT] * len(node.shape)
    sides[out_spec[1] : out_spec[1] + 1] = GROUP, RIGHT
    layout = Layout.of(sides, with_groups(node.shape, out_spec[1]))
    return Term(Operand(lhs.value, left), Operand(rhs.value, right), layout)


def _lookup(node: Node) -> Term | None:
    """Reads a scatter of whole slices, such as the rows of a table, and no other."""
    _, indices, updates = node.operands
    numbers, mode = node.params["dimension_numbers"], node.params["mode"]
    indexed, window = tuple(numbers.inserted_window_dims), numbers.update_window_dims
    whole = [n for axis, n in enumerate(node.shape) if axis not in indexed]
    if (
        not indexed
        or tuple(numbers.scatter_dims_to_operand_dims) != indexed
        or [updates.shape[axis] for axis in window] != whole
        or mode not in _SCATTER_MODES
    ):
        return None
    row_axes = [axis for axis in range(len(updates.shape)) if axis not in window]
    sides = [LEFT if axis in indexed else RIGHT for axis in range(len(node.shape))]
    return Term(
        Operand(indices.value, View.of(indices.shape, (), range(len(indices.shape) - 1))),
        Operand(updates.value, View.of(updates.shape, (), row_axes)),
        Layout.of(sides, node.shape),
        extents=tuple(node.shape[axis] for axis in indexed),
        clamps=mode == lax.GatherScatterMode.CLIP,
    )


def _single_lookup(node: Node) -> Term | None:
    """Reads the gradient of `table[i]` for a scalar i, which is one row written into zeros."""
    table, update, *starts = node.operands
    indexed = [axis for axis, size in enumerate(update.shape) if size != node.shape[axis]]
    if not indexed or any(update.shape[axis] != 1 for axis in indexed) or not is_zero(table):
        return None
    indices = jnp.stack([starts[axis].value for axis in indexed])
    sides = [LEFT if axis in indexed else RIGHT for axis in range(len(node.shape))]
    return Term(
        Operand(indices, View.of(indices.shape, (), ())),
        Operand(update.value, View.of(update.shape, (), ())),
        Layout.of(sides, node.shape),
        extents=tuple(node.shape[axis] for axis in indexed),
        clamps=True,
    )
