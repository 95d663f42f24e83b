"""Adaptive clipping, whose bound follows a quantile of the norms."""

import math
from typing import Any, NamedTuple

from jaxattn._core.options import check_positive


class Adaptive(NamedTuple):
    """Opacus' arguments for adaptive clipping (Andrew et al., arXiv:1905.03871)."""

    target_unclipped_quantile: float
    clipbound_learning_rate: float
    max_clipbound: float
    min_clipbound: float
    unclipped_num_std: float

    def gradient_multiplier(self, noise_multiplier: float) -> float:
        """Returns the gradient's noise multiplier, after the noisy count has taken its share.

        Together they cost as much as one step at `noise_multiplier` (the paper's Theorem 1). Each
        example adds 1/2 to the count if its norm is within the bound, and -1/2 if not.
        """
        if not noise_multiplier:
            return 0.0
        if noise_multiplier >= 2 * self.unclipped_num_std:
            raise ValueError(
                f"noise_multiplier must be below 2 * unclipped_num_std, got {noise_multiplier:g} "
                f"and {self.unclipped_num_std:g}: the noisy count alone would use up the step's "
                "budget; raise unclipped_num_std"
            )
        return (noise_multiplier**-2 - (2 * self.unclipped_num_std) ** -2) ** -0.5

    def next_bound(self, bound: float, noisy_count: float, expected_batch_size: float) -> float:
        """Updates the bound. It uses the expected batch size, because the real one is secret."""
        excess = noisy_count / expected_batch_size + 0.5 - self.target_unclipped_quantile
        logarithm = math.log(bound) - self.clipbound_learning_rate * excess
        if logarithm >= math.log(self.max_clipbound):
            return self.max_clipbound
        return max(math.exp(logarithm), self.min_clipbound)


def take_adaptive(options: dict[str, Any], is_adaptive: bool) -> Adaptive | None:
    """Removes adaptive clipping's arguments from `options`, and checks them."""
    given = {name: options.pop(name) for name in Adaptive._fields if name in options}
    if not is_adaptive:
        if given:
            raise TypeError(f"{next(iter(given))} needs clipping='adaptive'")
        return None
    if missing := [name for name in Adaptive._fields if name not in given]:
        raise TypeError(f"clipping='adaptive' needs {', '.join(missing)}")
    adaptive = Adaptive(*(check_positive(n, x, not n.endswith("bound")) for n, x in given.items()))
    if adaptive.target_unclipped_quantile > 1:
        quantile = adaptive.target_unclipped_quantile
        raise ValueError(f"target_unclipped_quantile must be at most 1, got {quantile}")
    if adaptive.max_clipbound <= adaptive.min_clipbound:
        raise ValueError(
            f"max_clipbound must be above min_clipbound, got {adaptive.max_clipbound} and "
            f"{adaptive.min_clipbound}"
        )
    return adaptive
