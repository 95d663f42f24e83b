"""`default_collate` with support for sparse tensors, which needs torch's private table of rules."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import default_collate

from torch_bridge._compat import pytree
from torch_bridge._compat.probes import expect, probe

StackSparse = Callable[[list[torch.Tensor]], torch.Tensor]


@probe("the rules of default_collate, which sparse examples need")
def _rules() -> None:
    row = torch.ones(2, device="cpu")
    batch = _with_rule([{"x": (row.to_sparse(), row)}] * 3, lambda rows: row[:1])
    expect([x.shape for x in batch["x"]] == [(1,), (3, 2)], "it ignores a rule for tensors")


_torch = _rules.names("torch.utils.data._utils.collate")


def collate(examples: list[Any], stack_sparse: StackSparse) -> Any:
    """Collates examples. If the probe fails, only those with sparse tensors are refused."""
    if _rules.holds:
        return _with_rule(examples, stack_sparse)
    if any(map(_is_sparse, pytree.tree_leaves(examples))):
        _rules.require()
    return default_collate(examples)


def _with_rule(examples: list[Any], stack_sparse: StackSparse) -> Any:
    def stack(rows: list[torch.Tensor], **options: Any) -> torch.Tensor:
        is_sparse = _is_sparse(rows[0])
        return stack_sparse(rows) if is_sparse else _torch.collate_tensor_fn(rows, **options)

    rules = _torch.default_collate_fn_map | {torch.Tensor: stack}
    return _torch.collate(examples, collate_fn_map=rules)


def _is_sparse(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.layout != torch.strided
