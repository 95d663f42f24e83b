"""What calls without a rule do to computed weights, and to the tensors that scale those."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_bridge._compat import functorch, graph, tensors
from torch_bridge._per_sample.computed.operands import uniform_of
from torch_bridge._per_sample.layers.standard import Layers
from torch_bridge._per_sample.layers.uniform import Uniform


def give_own_memory(layers: Layers, operands: Sequence[Any]) -> None:
    """Copies computed weights for each example, before a call that may view or change them.

    The Python object gets the copy as its contents, so every variable that refers to it sees that.
    A weight that cannot move stays shared, and a write into it raises `SharedWeightError`.
    """
    for x in operands:
        uniform = layers.uniform.find(x)
        if not uniform or not uniform.may_move:
            continue
        uniform.may_move = False
        if not uniform.is_in_a_checkpoint and uniform.hooks == graph.saved_tensor_hooks():
            with torch.enable_grad():
                tensors.swap_contents(x, layers.mapped(layers.of_all_examples(x).clone()))
            layers.uniform.forget(id(x))


def note_result(layers: Layers, operands: Sequence[Any], result: Any, is_pure: bool) -> None:
    """`is_pure` says that the call gives equal results for equal operands."""
    if type(result) is not torch.Tensor or not functorch.is_mapped(result):
        return
    for x in operands:
        uniform = layers.uniform.find(x)
        if uniform and uniform.may_move and result is not x:
            uniform.may_move = tensors.storage_of(result) != tensors.storage_of(x)
    if not is_pure or not result.is_floating_point() or functorch.transform_depth() != 1:
        return
    given = [x for x in operands if isinstance(x, torch.Tensor)]
    if all(id(x) in layers.known or not functorch.is_mapped(x) for x in given) and all(
        uniform_of(layers, x) for x in given
    ):
        layers.uniform.note(result, Uniform(layers.of_all_examples(result).detach()[0]))
