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
    Toeplitz matrix `C`, the strategy. It keeps `bands - 1` float32 copies of the trained
    parameters; in PyTorch, only the first rank does.

    Each example is assigned secretly to one of `bands` pools. The steps take the pools in turn, and
    sample each at `bands` times the sample rate, which must be at most 1. A round of `bands` steps
    is charged at its first step, as in jax-privacy's `amplified_bandmf_event`.

    No noise is saved. A seeded run resumes exactly, by drawing all earlier noise again, and needs
    its data in the same order. An unseeded run resumes with new pools and a new noise sequence,
    which costs up to one more round, or nothing if the steps so far are a multiple of `bands`. A
    change of the noise multiplier, the sampling or the trained parameters costs the same, and so
    does another `make_private`.

    Args:
        bands: How many diagonals `C` has. An example takes part at most once in that many steps.
        steps: The number of steps for which jax-privacy optimises `C`, in a child process on the
            CPU. An engine with a `target_epsilon` fills it in. Without it, `C` is the banded square
            root of the prefix-sum matrix.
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
        column = self.coefficients or ((1,) if self.bands == 1 else _solve(self.bands, self.steps))
        return tuple(x / math.hypot(*column) for x in column)


@functools.cache
def _solve(bands: int, steps: int | None) -> list[float]:
    """Runs jax-privacy in a child process, because JAX would reserve most of a GPU's memory."""
    require_installed("jax_privacy", cause="BandMF needs jax-privacy", extra="bandmf")
    settings = {name: x for name, x in os.environ.items() if not name.startswith("JAX_")}
    child = subprocess.run(
        [sys.executable, "-P", "-c", _PROGRAM, json.dumps([bands, steps])],
        env=settings | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    if child.returncode:
        raise _solver_failed(child.stderr[-2000:])
    coefficients: list[float] = json.loads(child.stdout.splitlines()[-1])
    if not all(map(math.isfinite, coefficients)):
        raise _solver_failed(f"It returned {coefficients}")
    return coefficients


def _solver_failed(detail: str) -> RuntimeError:
    return RuntimeError(
        "jax-privacy could not compute BandMF's strategy; pass coefficients to BandMF to do "
        f"without it.\n{detail}"
    )
