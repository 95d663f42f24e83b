"""Equinox and Flax NNX modules: their leaves, which of those are parameters, and their state.

Neither library is imported here. If the caller has not imported one, it has no such modules.
"""

import contextlib
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax

from jaxattn._clipping.inputs.pitfalls import NNX_RANDOMNESS_CURE

_STATE_CURE = "call eval() on the layer, or use one without state, such as LayerNorm"


class Leaf(NamedTuple):
    """One leaf of `params`, with what is needed to name it and to decide whether it is trained."""

    path: tuple[Any, ...]  # Of keys, indices and attribute names, as NNX's filters take them.
    value: Any
    variable: Any  # The NNX variable that holds it, or None.
    is_parameter: bool  # Whether `nnx.grad` or `eqx.filter_grad` would take it, if it is a float.


class Structure(NamedTuple):
    """Like a treedef, but an NNX variable that two layers share stays one variable."""

    outer: Any  # The treedef down to the NNX modules.
    inner: Any  # The treedef with each module's state in its place.
    graph: Any  # The modules' `nnx.GraphDef`, or None if there are none.
    modules: tuple[int, ...]  # Their indices among the leaves of `outer`.

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        tree = self.inner.unflatten(leaves)
        if not self.modules:
            return tree
        nodes = self.outer.flatten_up_to(tree)
        state = _nnx("State")({i: nodes[index] for i, index in enumerate(self.modules)})
        for index, module in zip(self.modules, _nnx("merge")(self.graph, state), strict=True):
            nodes[index] = module
        return self.outer.unflatten(nodes)


def flatten(params: Any) -> tuple[list[Leaf], Structure]:
    equinox, variable = _class("equinox", "Module"), _nnx("Variable")
    nodes, outer = jax.tree.flatten(params, lambda x: isinstance(x, _nnx("Module")))
    modules = tuple(index for index, x in enumerate(nodes) if isinstance(x, _nnx("Module")))
    graph, is_parameter = None, []
    if modules:
        graph, states = _nnx("split")([nodes[index] for index in modules])
        for i, index in enumerate(modules):
            nodes[index] = _ModuleState(states[i].raw_mapping if i in states else {})
    tree = jax.tree.unflatten(outer, nodes)
    for node in _nodes(tree, (equinox, _ModuleState, variable)):
        parts = _nodes(node, variable)
        has_params = any(isinstance(part, _nnx("Param")) for part in parts)
        for part in parts:
            if isinstance(node, _ModuleState) and (has_params or isinstance(part, variable)):
                is_taken = isinstance(part, _nnx("Param"))
            elif isinstance(node, equinox):
                is_taken = hasattr(part, "dtype")
            else:
                is_taken = not isinstance(part, _nnx("BatchStat"))
            is_parameter += [is_taken] * len(jax.tree.leaves(part))
    leaves: list[Leaf] = []
    for path, part in jax.tree.leaves_with_path(tree, lambda x: isinstance(x, variable)):
        holder = part if isinstance(part, variable) else None
        for rest, value in jax.tree.leaves_with_path(part):
            keys = tuple(map(_key, (*path, *rest[1:])))  # A variable's own key is "value".
            leaves.append(Leaf(keys, value, holder, is_parameter[len(leaves)]))
    return leaves, Structure(outer, jax.tree.structure(tree), graph, modules)


def nnx_selection(wrt: Any, leaves: list[Leaf]) -> list[bool]:
    """Which leaves an NNX filter or a `DiffState` selects."""
    is_state = isinstance(wrt, _nnx("DiffState"))
    matches = _nnx("filterlib").to_predicate(wrt.filter if is_state else wrt)
    return [x.variable is not None and bool(matches(x.path, x.variable)) for x in leaves]


def to_nnx_state(grads: Any) -> Any:
    """Turns an NNX module of gradients into a `State` of its trained variables."""
    if not isinstance(grads, _nnx("Module")):
        return grads
    return _nnx("state")(grads, lambda _, variable: bool(jax.tree.leaves(variable)))


@contextlib.contextmanager
def watching_state(params: Any, messages: list[str]) -> Iterator[None]:
    """Catches the loss's writes to NNX state.

    A write outside `params` raises, and one inside adds a warning to `messages`.
    """
    variable, exempt = _nnx("Variable"), (_nnx("Param"), _nnx("RngState"))
    nodes = jax.tree.leaves_with_path(params, lambda x: isinstance(x, variable)) if variable else []
    state = [
        (path, x, jax.tree.leaves(x))
        for path, x in nodes
        if isinstance(x, variable) and not isinstance(x, exempt)
    ]
    try:
        yield
    except _class("flax.errors", "TraceContextError") as error:
        raise ValueError(
            "loss_fn writes NNX state that it closes over, which all examples would share. If it "
            f"is a random stream, {NNX_RANDOMNESS_CURE}. Otherwise {_STATE_CURE}"
        ) from error
    written = [path for path, x, old in state if any(map(operator.is_not, jax.tree.leaves(x), old))]
    if written:
        messages.append(
            f"loss_fn writes params{jax.tree_util.keystr(written[0])}, and the write is dropped, "
            f"because it would reveal the example without noise: {_STATE_CURE}"
        )


class _ModuleState(dict[Any, Any]):
    """The variables of an NNX module, nested as its attributes are."""


jax.tree_util.register_pytree_with_keys(
    _ModuleState,
    lambda state: (
        [(jax.tree_util.DictKey(k), state[k]) for k in sorted(state)],
        (*sorted(state),),
    ),
    lambda keys, values: _ModuleState(zip(keys, values, strict=True)),
)


def _key(entry: Any) -> Any:
    """The key, index or attribute name in one entry of a JAX key path."""
    return next((getattr(entry, x) for x in ("key", "idx", "name") if hasattr(entry, x)), entry)


def _class(module: str, name: str) -> Any:
    """Looks up a class, or returns `()`, which no `isinstance` matches, if it is not imported."""
    return getattr(sys.modules.get(module), name, ())


def _nnx(name: str) -> Any:
    return _class("flax.nnx", name)


def _nodes(tree: Any, classes: Any) -> list[Any]:
    return jax.tree.leaves(tree, lambda x: isinstance(x, classes))
