"""Writes the advice in the error for a batch that cannot be split into examples.

Every example would see all of a value that the loss closes over. So closing over a value is advised
only if it holds none of the examples' data.
"""

import collections
from typing import Any

Shapes = dict[str, tuple[int, ...]]

_PAD_OR_LIST = (
    "pad each example's part to one size and stack the parts, or pass a list with one item for "
    "each example"
)
_GRAPHS = (
    "give each graph a row of its own, as padded node features with a dense adjacency matrix, or "
    "pass a dict of lists with one tensor for each graph. The nodes of one graph are not separate "
    "examples, because each changes its neighbours' gradients"
)
_UNBOUNDED = "or clipping no longer bounds their influence"


def for_an_object(x: Any) -> str:
    """Returns what to add to the refusal of a leaf that is no tensor, if there is more to say."""
    return f"; {_GRAPHS}" if hasattr(x, "edge_index") else ""


def for_shapes(shapes: Shapes, lists: set[str]) -> str:
    """Returns advice for a batch whose first axes disagree.

    `shapes` has every tensor, array and list, by name. `lists` has the names of the lists.
    """
    if not shapes:
        return "pass the examples as tensors, or as lists with one item for each"
    if edges := [name for name, x in shapes.items() if "edge" in name and 2 in x]:
        return f"{edges[0]} joins graphs into one; {_GRAPHS}"
    count = _likeliest_count(shapes)
    odd = {name: x for name, x in shapes.items() if x[:1] != (count,)} or shapes
    by_advice = collections.defaultdict(list)
    for name, shape in odd.items():
        by_advice[_advice_for(name, shape, name in lists, shapes)].append(name)
    cures = [cure.format(" and ".join(names)) for cure, names in by_advice.items()]
    if _may_be_sequence_first(shapes) and not any(_is_mask(x, shapes) for x in odd.values()):
        cures.append(
            "if the examples lie along a second axis, as in a sequence-first batch, move that axis "
            "to the front in the collator, and back within loss_fn"
        )
    return ". Also, ".join(cures)


def _advice_for(name: str, shape: tuple[int, ...], is_list: bool, shapes: Shapes) -> str:
    """Returns the advice for one field, as a format string that takes its name."""
    if not shape:
        return (
            "{} has no axes. If it is computed from the examples, as a count of tokens is, compute "
            f"it within loss_fn, {_UNBOUNDED}; if it is a constant, pass it as a number"
        )
    if is_list:
        return (
            "let loss_fn close over {} only if it holds nothing of the examples, "
            f"{_UNBOUNDED}; otherwise give it one item for each example"
        )
    if "pixel_values" in name or "grid_thw" in name:
        return (
            "{} holds the patches or images of all examples in a row. Give it an example axis: "
            f"{_PAD_OR_LIST}. Within loss_fn, take that axis and the padding away again"
        )
    if _is_mask(shape, shapes):
        return (
            "{} looks like a mask that all examples share. If it depends on positions alone, build "
            "it within loss_fn; if it depends on the examples, give each its own along a first axis"
        )
    return (
        f"if {{}} holds the examples' data, {_PAD_OR_LIST}; only a constant, such as class "
        "weights, may be kept outside the batch"
    )


def _likeliest_count(shapes: Shapes) -> int | None:
    """The commonest first size, among the tensors that are likely to have an example axis."""
    likely = [x for n, x in shapes.items() if "pixel_values" not in n and not _is_mask(x, shapes)]
    sizes = [x[0] for x in likely if x]
    return max(sizes, key=sizes.count, default=None)


def _is_mask(shape: tuple[int, ...], shapes: Shapes) -> bool:
    """Whether it is a square whose side is another tensor's length."""
    lengths = {size for x in shapes.values() if not _is_square(x) for size in x[1:]}
    return _is_square(shape) and shape[-1] in lengths


def _is_square(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and shape[-1] == shape[-2] > 1 and set(shape[:-2]) <= {1}


def _may_be_sequence_first(shapes: Shapes) -> bool:
    seconds = {x[1] for x in shapes.values() if len(x) > 1}
    return any(all(size in x[:2] for x in shapes.values()) for size in seconds)
