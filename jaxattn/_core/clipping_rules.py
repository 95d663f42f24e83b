"""The `clipping` argument of both packages: its rules, and the bound of each parameter."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

from jaxattn._core.clipping import check_max_grad_norm

Rule = Literal["flat", "automatic", "per_layer"]


class Clipping(NamedTuple):
    """A rule and its bounds. The parameters of one group are clipped together, as one vector."""

    rule: Rule
    bounds: tuple[Any, ...]  # One for each group. Only "per_layer" has more than one group.
    groups: dict[str, int]  # From each parameter's name to its index in `bounds`.
    sensitivity: Any  # The most that one example adds to the whole sum, in L2 norm.


def check_clipping(
    rule: Any,
    max_grad_norm: Any,
    names: Sequence[str],
    check_bound: Callable[[Any], Any] = check_max_grad_norm,
) -> Clipping:
    """Checks both arguments, and assigns the trainable parameters, by dotted name, to bounds."""
    if not isinstance(rule, str) or rule not in get_args(Rule):
        raise ValueError(f"clipping must be 'flat', 'automatic' or 'per_layer', got {rule!r}")
    checked: Any = rule
    is_list = isinstance(max_grad_norm, list | tuple) or getattr(max_grad_norm, "ndim", 0) == 1
    is_mapping = isinstance(max_grad_norm, Mapping)
    if rule != "per_layer":
        if is_mapping or isinstance(max_grad_norm, list | tuple):
            raise TypeError(
                f"max_grad_norm must be a number, got {max_grad_norm!r}; "
                "several bounds need clipping='per_layer'"
            )
        bound = check_bound(max_grad_norm)
        if rule == "automatic" and isinstance(bound, float) and bound == float("inf"):
            raise ValueError(
                "clipping='automatic' scales every gradient to max_grad_norm, which must be "
                "finite: to turn clipping off, use clipping='flat'"
            )
        return Clipping(checked, (bound,), dict.fromkeys(names, 0), bound)

    groups = {name: index for index, name in enumerate(names)}
    if is_mapping:
        prefixes, given = _prefixes(max_grad_norm)
        groups = _match(prefixes, names)
    elif is_list:
        given = list(max_grad_norm)
        if len(given) != len(names):
            raise ValueError(
                f"max_grad_norm must hold one bound for each of the {len(names)} trainable "
                f"parameters ({_some(names)}), got {len(given)}"
            )
    else:
        total = check_bound(max_grad_norm)
        return Clipping(checked, tuple(total / len(names) ** 0.5 for _ in names), groups, total)
    bounds = tuple(map(check_bound, given))
    return Clipping(checked, bounds, groups, sum(bound * bound for bound in bounds) ** 0.5)


def _prefixes(bounds: Mapping[Any, Any]) -> tuple[list[str], list[Any]]:
    """The dotted prefixes of a mapping, which may be nested, and the bound of each."""

    def flatten(tree: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
        if not isinstance(tree, Mapping):
            yield ".".join(filter(None, (str(part).strip(".") for part in path))), tree
            return
        for key, subtree in tree.items():
            yield from flatten(subtree, (*path, *(key if isinstance(key, tuple) else [key])))

    pairs = list(flatten(bounds, ()))
    prefixes = [prefix for prefix, _ in pairs]
    if repeated := [prefix for prefix, n in collections.Counter(prefixes).items() if n > 1]:
        raise ValueError(f"max_grad_norm gives more than one bound for {_some(repeated)}")
    return prefixes, [bound for _, bound in pairs]


def _match(prefixes: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """Each name's longest prefix, in whole parts: "layers.1" does not cover "layers.10"."""
    indices = {prefix: index for index, prefix in enumerate(prefixes)}
    groups = {}
    for name in names:
        prefix = name
        while prefix and prefix not in indices:
            prefix = prefix.rpartition(".")[0]
        if prefix in indices:
            groups[name] = indices[prefix]
    used = set(groups.values())
    # A bound without parameters is probably a typo, and would raise the sensitivity for nothing.
    if unused := [prefix for prefix, index in indices.items() if index not in used]:
        raise ValueError(
            f"max_grad_norm has a bound for {_some(unused)}, which applies to no trainable "
            f"parameter. Their names are {_some(names)}"
        )
    if missing := [name for name in names if name not in groups]:
        raise ValueError(
            f"max_grad_norm has no bound for {_some(missing)}: add a prefix of each name, or the "
            "prefix '' for all that no other covers"
        )
    return groups


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:4]))
    return shown if len(names) <= 4 else f"{shown} and {len(names) - 4} more"
