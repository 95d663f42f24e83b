"""Keeps a forward pass from changing the model.

What it stored there would reach later examples, and be released with the weights, without noise.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_T: Any = torch.Tensor
_ALIASING = (_T.data.__get__, _T.detach, torch.detach)
_OPERATORS = ("iadd", "isub", "imul", "idiv", "itruediv", "ipow", "setitem")
_WRITING = {_T.data.__set__, *(getattr(_T, f"__{name}__") for name in _OPERATORS)}


@contextlib.contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Modules get their attributes back. Meanwhile their buffers and other tensors are copies."""
    parameters = [(name, p, p._version, p.requires_grad) for name, p in model.named_parameters()]
    copies: dict[int, torch.Tensor] = {}
    with contextlib.ExitStack() as stack:
        for _, p, _, requires_grad in parameters:
            stack.callback(setattr, p, "requires_grad", requires_grad)
        for module in model.modules():
            for x in (vars(module), *vars(module).values()):
                if isinstance(x, dict | list | set):
                    stack.callback(_refill, x, dict(x) if isinstance(x, dict) else list(x))
            scripted = not isinstance(module._buffers, dict)  # It only has items.
            for holder in (vars(module), module._buffers):
                for name, x in list(holder.items()):
                    if isinstance(x, torch.Tensor) and not x.requires_grad:
                        if scripted:
                            stack.callback(holder.__setitem__, name, x)
                        if id(x) not in copies:
                            copies[id(x)] = x.clone()
                        holder[name] = copies[id(x)]
        yield
    for name, p, version, _ in parameters:
        if p._version != version:
            raise ValueError(f"the loss changed the parameter {name} in place")


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
    elif isinstance(container, set):
        container.clear()
        container.update(contents)
    elif _identities(container) != _identities(contents):
        for key in list(container):
            del container[key]
        container.update(contents)


def _identities(mapping: dict[Any, Any]) -> list[tuple[int, int]]:
    return [(id(key), id(x)) for key, x in mapping.items()]


class ReadOnlyParameters(TorchFunctionMode):
    """Refuses a write before it lands, also one through `.data`, which leaves no other trace."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._guarded = {id(p): (name, p) for name, p in model.named_parameters()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, _ = self._guarded.get(id(args[0]) if args else 0, (None, None))
        if name is not None and _writes(func):
            raise ValueError(
                f"the loss changes the parameter {name} in place, so the data would reach it "
                "without noise; do that outside the forward pass"
            )
        result = func(*args, **kwargs or {})
        if name is not None and func in _ALIASING:
            self._guarded[id(result)] = (name, result)
        return result


def _writes(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    return in_place or func in _WRITING
