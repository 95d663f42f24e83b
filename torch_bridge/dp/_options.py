"""Checks `make_private`'s plain arguments, and those of Opacus' that change nothing here."""

from typing import Any

# The one value of each that holds here, and why no other does.
_FIXED: dict[str, tuple[Any, str]] = {
    "poisson_sampling": (True, "the accountants assume it"),
    "batch_first": (True, "a batch's first axis is the example; transpose within loss_fn"),
    "noise_generator": (None, "pass seed to PrivacyEngine"),
    "wrap_model": (False, "the module is never wrapped"),
    "rand_on_empty": (False, "empty batches need no stand-in"),
}
_GHOST_MODES = ("ghost", "ghost_fsdp", "ghost_tp")
_GRAD_SAMPLE_MODES = ("hooks", "functorch", "ew", "no_op", *_GHOST_MODES)


def refuse_other_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _FIXED:
            raise TypeError(f"make_private has no option {name!r}")
        only, why = _FIXED[name]
        if value != only:
            raise ValueError(f"cannot honour {name}={value!r}: {why}")


def returns_criterion(grad_sample_mode: str | None) -> bool:
    """Opacus' modes are ways to compute the same gradients, but the ghost modes return more."""
    if grad_sample_mode is not None and grad_sample_mode not in _GRAD_SAMPLE_MODES:
        raise ValueError(
            f"grad_sample_mode must be one of {_GRAD_SAMPLE_MODES}, got {grad_sample_mode!r}"
        )
    return grad_sample_mode in _GHOST_MODES
