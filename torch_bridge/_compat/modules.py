"""A module's private tables. Reading them directly is much faster than its public iterators."""

import operator
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

BatchNorm, NormWithStatistics = _BatchNorm, _NormBase

own_parameters: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
# Of a module or a parameter.
backward_hooks: Callable[[Any], Any] = operator.attrgetter("_backward_hooks")
