"""Runs quantised layers outside vmap, because their kernels have no batching rule.

Some also quantise their input, with a scale or a set of outliers that all its rows share. Such a
layer would mix the examples, so that layer runs once for each example.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils.weak import WeakIdKeyDictionary

from torch_bridge._compat import functorch
from torch_bridge._per_sample.fallback import runs_users_code

Forward = Callable[[torch.Tensor], torch.Tensor]

_mixes_examples = WeakIdKeyDictionary()  # By parameter.


@runs_users_code
def run_on_subclass(forward: Forward, examples: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Returns `forward(examples)` for a layer whose weight is a tensor subclass, as in torchao."""
    if weight not in _mixes_examples and examples.is_floating_point():
        _mixes_examples[weight] = functorch.outside_vmap(_mixes, forward, examples)
    return functorch.outside_vmap(_run, forward, examples, _mixes_examples.get(weight, False))


@runs_users_code
def _mixes(forward: Forward, like: torch.Tensor) -> bool:
    """Tests on two random examples whether scaling one changes the other's output."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn((2, *like.shape[1:]), generator=generator, device="cpu").to(like)
    with torch.no_grad():
        before = forward(x)[0]
        x[1] *= 999
        return not torch.equal(forward(x)[0], before)


@runs_users_code
def _run(forward: Forward, examples: torch.Tensor, one_at_a_time: bool) -> torch.Tensor:
    return torch.cat(list(map(forward, examples.split(1)))) if one_at_a_time else forward(examples)


def prepare_bitsandbytes(modules: Iterable[torch.nn.Module]) -> None:
    """Wraps the `forward` of bitsandbytes' frozen linear layers. The caller restores it."""
    if (library := sys.modules.get("bitsandbytes.nn")) is None:
        return
    kinds = library.Linear4bit, library.Linear8bitLt
    for module in modules:
        if isinstance(module, kinds) and not any(p.requires_grad for p in module.parameters()):
            vars(module)["forward"] = functools.partial(bitsandbytes_layer, module, module.forward)
            # Otherwise a CPU in eval mode would rewrite the weight, for inference only.
            vars(module)["support_avx512bf16_for_cpu"] = False


@runs_users_code
def bitsandbytes_layer(module: Any, forward: Forward, x: torch.Tensor) -> torch.Tensor:
    if has_torch_function((x,)):  # The modes see the layer as one operation.
        return handle_torch_function(bitsandbytes_layer, (x,), module, forward, x)
    level, bias = functorch.lone_vmap_level(), module.bias
    stored_bias = None if bias is None else bias.data
    try:
        if level is None:
            return forward(x)
        if (examples := functorch.unwrap(x, level)) is None:
            return functorch.outside_vmap(forward, x)
        shares_outliers = hasattr(module, "state") and module.state.threshold > 0  # LLM.int8().
        rows = examples.reshape(len(examples), -1, x.shape[-1])
        out = functorch.outside_vmap(_run, forward, rows, shares_outliers)
        return functorch.wrap(out.view(*examples.shape[:-1], -1), level)
    finally:
        if bias is not None:  # The layer permanently casts its bias, so undo that.
            bias.data = stored_bias
