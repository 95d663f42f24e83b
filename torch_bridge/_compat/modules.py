"""A module's private tables. Reading them directly is much faster than its public iterators."""

import operator
from collections.abc import Callable
from typing import Any

from torch import nn

from torch_bridge._compat.probes import expect, find, probe, sample

BatchNorm = find("torch.nn.modules.batchnorm._BatchNorm")
NormWithStatistics = find("torch.nn.modules.batchnorm._NormBase")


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


@probe("where it keeps gradient hooks")
def HOOKS() -> None:
    module, parameter = nn.Module(), nn.Parameter(sample(1))
    expect(not backward_hooks(module) and not backward_hooks(parameter), "there seem to be some")
    module.register_full_backward_hook(lambda *_: None)
    parameter.register_hook(lambda _: None)
    expect(backward_hooks(module) and backward_hooks(parameter), "they are elsewhere")


# Of a module or a parameter.
backward_hooks: Callable[[Any], Any] = HOOKS.function(operator.attrgetter("_backward_hooks"))
