"""Checks the engine's arguments for the noise, and reads and writes its state."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxattn._core.optional import require_installed
from jaxattn._core.options import check_count, check_flag
from jaxattn._mechanisms.band_mf import BandMF
from jaxattn._mechanisms.randomness import Randomness, check_secure_mode

_STATE = "jaxattn_privacy"


def make_randomness(seed: Any, secure_mode: Any) -> Randomness:
    if not check_flag("secure_mode", secure_mode):
        return Randomness(int(seed) if isinstance(seed, np.integer) else seed)
    check_secure_mode(seed, extra="dp")
    from jaxattn._mechanisms.secure import SecureRandomness

    return SecureRandomness()


def planned_steps(noise_multiplier: Any, **target: Any) -> int | None:
    """Requires either a noise multiplier or a whole target. Returns the target's `steps`."""
    given = [name for name, x in target.items() if x is not None]
    if noise_multiplier is not None and not given:
        return None
    if noise_multiplier is None and len(given) == len(target):
        return check_count("steps", target["steps"])
    given = ["noise_multiplier"] * (noise_multiplier is not None) + given
    raise TypeError(
        "give either noise_multiplier, or all of target_epsilon, target_delta and steps; got "
        + (" and ".join(given) or "none of them")
    )


def bands_of(noise: Any) -> int:
    if noise is None or isinstance(noise, BandMF):
        return noise.bands if noise else 1
    raise TypeError(
        f"noise must be None or dp.BandMF(bands=...), got {noise!r}. No other noise can be "
        "accounted for; for your own correlated Gaussian noise, give BandMF its coefficients"
    )


def strategy_of(noise: BandMF | None, steps: int | None) -> tuple[float, ...] | None:
    """None stands for independent noise."""
    if noise is None or noise.bands == 1:
        return None
    if noise.coefficients is None:
        require_installed("jax_privacy", cause="BandMF needs jax-privacy", extra="dp")
    return dataclasses.replace(noise, steps=noise.steps or steps).strategy()


def packed(state: Mapping[str, Any]) -> dict[str, str]:
    """Packs the state into one string, whose structure is fixed and which no library rounds."""
    return {_STATE: json.dumps(state)}


def unpacked(state: Any) -> Any:
    """Undoes `packed`. Other input passes through, since the ledger also reads PyTorch's state."""
    if not isinstance(state, Mapping) or _STATE not in state:
        return state
    try:
        return json.loads(np.asarray(state[_STATE]).item())
    except (TypeError, ValueError) as error:
        raise ValueError(f"the checkpoint is damaged: {_STATE} is not JSON ({error})") from error
