"""The engine's `clipping` argument: a rule, and a bound that adaptive clipping moves."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxattn._accounting.ledger import Ledger
from jaxattn._clipping.factors.grouping import Grouping
from jaxattn._clipping.factors.rules import Rule
from jaxattn._clipping.inputs import arguments
from jaxattn._clipping.inputs.parameters import Skeleton, named_leaves
from jaxattn._core.options import check_positive
from jaxattn._mechanisms.adaptive import take_adaptive
from jaxattn.dp._weight_function import WeightFunction

WeightFn = Callable[[jax.Array], Any]

_RULES = ("flat", "per_layer", "automatic", "adaptive")


class StepClipping(NamedTuple):
    """The clipping rule and the bounds for one step."""

    rule: Rule
    grouping: Grouping
    bounds: tuple[float, ...]
    sensitivity: float  # The most that one unit adds to the whole sum.


class Bounds:
    """Holds the clipping rule and its bounds, and updates the bound of adaptive clipping."""

    def __init__(
        self, clipping: str | WeightFn, max_grad_norm: Any, options: dict[str, Any], ledger: Ledger
    ) -> None:
        """Removes adaptive clipping's arguments from `options`."""
        if not callable(clipping) and clipping not in _RULES:
            raise ValueError(f"clipping must be one of {_RULES} or a function, got {clipping!r}")
        self.adaptive = take_adaptive(options, clipping == "adaptive")
        self.name = "custom" if callable(clipping) else clipping
        self._function = clipping if callable(clipping) else None
        if self._function:
            WeightFunction.trace(self._function)  # It raises now if JAX cannot trace it.
        self._given, self._ledger = max_grad_norm, ledger
        given = list(named_leaves(arguments.with_dotted_keys(max_grad_norm)).values())
        if clipping != "per_layer" or not given:
            if isinstance(max_grad_norm, dict | list | tuple) and given:
                raise TypeError("several bounds in max_grad_norm need clipping='per_layer'")
            given = [max_grad_norm]
        elif getattr(max_grad_norm, "ndim", 0) == 1:
            given = list(max_grad_norm)
        self._sensitivity = math.hypot(*(check_positive("max_grad_norm", x) for x in given))
        # The last step's count of unclipped units, the noise to add to it, and the batch size.
        self._pending: tuple[jax.Array, float, float] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pending": None}  # The engine applies it before it is pickled.

    @property
    def sensitivity(self) -> float:
        """The next step's bound. The ledger keeps an adaptive one, so that checkpoints hold it."""
        self.apply_pending_count()
        return (self.adaptive and self._ledger.mechanism.adaptive_bound) or self._sensitivity

    def for_step(self, params: Any, skeleton: Skeleton) -> StepClipping:
        name = self.name if self.name in ("per_layer", "automatic") else "flat"
        given = self.sensitivity if self.adaptive else self._given
        policy = arguments.clipping(name, given, params, skeleton)
        self._sensitivity = policy.sensitivity  # A tree's bounds for frozen leaves do not count.
        rule = WeightFunction.trace(self._function) if self._function else name
        grouping = Grouping(tuple(policy.groups.values()), len(policy.bounds))
        return StepClipping(rule, grouping, policy.bounds, policy.sensitivity)

    def adapt(self, centred_count: jax.Array, standard_noise: float, batch_size: float) -> None:
        """Stores a step's count. It is read later, so that the step never waits for the device."""
        assert self.adaptive
        self._pending = centred_count, standard_noise * self.adaptive.unclipped_num_std, batch_size

    def apply_pending_count(self) -> None:
        """Updates the adaptive bound from the last step's noisy count, unless that is done."""
        pending, self._pending = self._pending, None
        if pending and self.adaptive:
            count, noise, batch_size = pending
            noisy = float(np.asarray(count)) + noise
            bound = self.adaptive.next_bound(self.sensitivity, noisy, batch_size)
            self._ledger.update_mechanism(adaptive_bound=bound)
