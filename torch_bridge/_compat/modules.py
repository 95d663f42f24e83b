"""nn.Module's private dictionaries, which are much faster to read than its public iterators."""

import operator
from collections.abc import Callable
from typing import Any

from torch import nn

from torch_bridge._compat.probes import expect, find, probe, sample

BatchNorm = find("torch.nn.modules.batchnorm._BatchNorm")
NormWithStatistics = find("torch.nn.modules.batchnorm._NormBase")
TABLES = ("_parameters", "_buffers", "_modules")  # The dictionaries that `__getattr__` searches.


@probe("the internals of nn.Module")
def _tables() -> None:
    norm, x = nn.BatchNorm1d(1, device="cpu"), sample(1)
    own_buffers(norm)["running_mean"] = x
    expect(norm.running_mean is x, "its buffers are elsewhere")
    expect(own_parameters(norm) == dict(norm.named_parameters()), "its parameters are elsewhere")
    kinds = nn.BatchNorm2d, nn.SyncBatchNorm, nn.InstanceNorm2d, nn.GroupNorm
    bases = [(issubclass(x, BatchNorm), issubclass(x, NormWithStatistics)) for x in kinds]
    expect(bases == [(1, 1), (1, 1), (0, 1), (0, 0)], "its norms have other base classes")


own_parameters: Callable[[nn.Module], dict[str, Any]] = _tables.function(
    operator.attrgetter("_parameters")
)
own_buffers: Callable[[nn.Module], dict[str, Any]] = _tables.function(
    operator.attrgetter("_buffers")
)


def _by_public_walk(model: nn.Module) -> dict[str, nn.Module]:
    return dict(model.named_modules())


def _by_own_walk(model: nn.Module) -> dict[str, nn.Module]:
    """A faster `named_modules`. torch's yields each module through one generator per ancestor."""
    if type(model).named_modules is not nn.Module.named_modules:
        return _by_public_walk(model)
    by_name = {"": model}
    _add_descendants(model, "", by_name, {id(model), id(None)})
    return by_name


def _add_descendants(module: Any, prefix: str, by_name: dict[str, Any], seen: set[int]) -> None:
    for name, child in module._modules.items():
        if id(child) not in seen:
            seen.add(id(child))
            by_name[prefix + name] = child
            if len(child._modules):
                _add_descendants(child, f"{prefix}{name}.", by_name, seen)


@probe("how a module holds its children")
def _children() -> None:
    shared = nn.Sequential(nn.ReLU())
    model = nn.Sequential(nn.Sequential(shared, nn.Tanh()), shared)
    model.add_module("absent", None)
    own, public = (list(walk(model).items()) for walk in (_by_own_walk, _by_public_walk))
    expect(own == public, "they are elsewhere")


# Returns the same as `dict(model.named_modules())`.
modules_by_name: Callable[[nn.Module], dict[str, nn.Module]] = _children.function(
    _by_own_walk, _by_public_walk
)


@probe("where it keeps gradient hooks")
def HOOKS() -> None:
    module, parameter = nn.Module(), nn.Parameter(sample(1))
    expect(not backward_hooks(module) and not backward_hooks(parameter), "there seem to be some")
    module.register_full_backward_hook(lambda *_: None)
    parameter.register_hook(lambda _: None)
    expect(backward_hooks(module) and backward_hooks(parameter), "they are elsewhere")


# Returns the backward hooks of a module or a parameter.
backward_hooks: Callable[[Any], Any] = HOOKS.function(operator.attrgetter("_backward_hooks"))
