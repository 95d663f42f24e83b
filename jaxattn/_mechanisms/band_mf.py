"""The public description of banded correlated noise, and its strategy from jax-privacy."""

import dataclasses
import functools
import json
import math
import os
import subprocess
import sys
from collections.abc import Sequence

from jaxattn._core.optional import require_installed
from jaxattn._core.options import check_count

_PROGRAM = """
import json, sys
from jax_privacy.matrix_factorization import toeplitz
bands, steps = json.loads(sys.argv[1])
if steps is None:
    coefficients = toeplitz.optimal_max_error_strategy_coefs(bands)
else:
    coefficients = toeplitz.optimize_banded_toeplitz(max(steps, bands), bands)
print(json.dumps(coefficients.tolist()))
"""


@dataclasses.dataclass(frozen=True)
class BandMF:
    """Noise that later steps partly cancel (Choquette-Choo et al., arXiv:2306.08153).

    The steps' noise is `C^-1 z`, for independent Gaussian `z` and a lower-triangular banded
    Toeplitz matrix `C`, the strategy. It keeps `bands - 1` copies of the trained parameters.

    Args:
        bands: How many diagonals `C` has. An example takes part at most once in that many steps.
        steps: The length of run for which jax-privacy optimises `C`. A `target_epsilon` fills it
            in. Without it, `C` is the banded square root of the prefix-sum matrix.
        coefficients: Your own first column of `C`, of length `bands`, at any scale.
    """

    bands: int
    steps: int | None = None
    coefficients: Sequence[float] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "bands", check_count("bands", self.bands))
        if self.steps is not None:
            object.__setattr__(self, "steps", check_count("steps", self.steps))
        if self.coefficients is not None:
            given = tuple(map(float, self.coefficients))
            if len(given) != self.bands or not given[0] or not all(map(math.isfinite, given)):
                raise ValueError(
                    f"coefficients must be {self.bands} finite numbers, of which the first is not "
                    f"zero, got {given}"
                )
            object.__setattr__(self, "coefficients", given)

    def strategy(self) -> tuple[float, ...]:
        """Returns the `bands` entries of the first column of `C`, scaled to a norm of 1."""
        found = self.coefficients or ((1,) if self.bands == 1 else _solve(self.bands, self.steps))
        return tuple(x / math.hypot(*found) for x in found)


@functools.cache
def _solve(bands: int, steps: int | None) -> list[float]:
    """Runs jax-privacy in a child process: here, JAX would take most of a GPU's memory."""
    require_installed("jax_privacy", cause="BandMF needs jax-privacy", extra="bandmf")
    settings = {name: x for name, x in os.environ.items() if not name.startswith("JAX_")}
    child = subprocess.run(
        [sys.executable, "-P", "-c", _PROGRAM, json.dumps([bands, steps])],
        env=settings | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    if child.returncode:
        raise RuntimeError(
            f"jax-privacy could not compute BandMF's strategy:\n{child.stderr[-2000:]}"
        )
    coefficients: list[float] = json.loads(child.stdout.splitlines()[-1])
    if not all(map(math.isfinite, coefficients)):
        raise RuntimeError(f"jax-privacy could not compute BandMF's strategy: got {coefficients}")
    return coefficients
