"""Keeps computed weights correct when a call without a rule uses them or their scales."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_bridge._compat import functorch, graph, tensors
from torch_bridge._per_sample.computed.operands import uniform_of
from torch_bridge._per_sample.layers.standard import Layers
from torch_bridge._per_sample.layers.uniform import Uniform


def give_own_memory(layers: Layers, operands: Sequence[Any]) -> None:
    """Copies computed weights for each example, before a call that may view or change them.

    The copy is swapped into the same Python object, so every variable that refers to it sees it. A
    weight that is already viewed, or used in a checkpoint, stays shared, and a write into it raises
    `SharedWeightError`.
    """
    for x in operands:
        uniform = layers.uniform.find(x)
        if not uniform or not uniform.may_unshare:
            continue
        uniform.may_unshare = False
        if not uniform.is_in_a_checkpoint and uniform.hooks == graph.saved_tensor_hooks():
            with torch.enable_grad():
                tensors.swap_contents(x, layers.mapped(layers.of_all_examples(x).clone()))
            layers.uniform.forget(id(x))


def note_result(layers: Layers, operands: Sequence[Any], result: Any, is_pure: bool) -> None:
    """Notes whether `result` views a computed weight, and whether it is equal for all examples.

    `is_pure` says that the call gives equal results for equal operands.
    """
    if type(result) is not torch.Tensor or not functorch.is_mapped(result):
        return
    for x in operands:
        uniform = layers.uniform.find(x)
        if uniform and uniform.may_unshare and result is not x:
            uniform.may_unshare = tensors.storage_of(result) != tensors.storage_of(x)
    if not is_pure or not result.is_floating_point() or functorch.transform_depth() != 1:
        return
    given = [x for x in operands if isinstance(x, torch.Tensor)]
    if all(id(x) in layers.known or not functorch.is_mapped(x) for x in given) and all(
        uniform_of(layers, x) for x in given
    ):
        layers.uniform.note(result, Uniform(layers.of_all_examples(result).detach()[0]))
