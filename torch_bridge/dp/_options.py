"""Checks the options of Opacus' `make_private` that this engine accepts but cannot vary."""

from typing import Any

# Each option's only allowed value, and the reason that an error gives.
_FIXED: dict[str, tuple[Any, str]] = {
    "poisson_sampling": (True, "the accountants assume Poisson sampling; leave it out"),
    "batch_first": (True, "a batch's first axis is the example; transpose within loss_fn"),
    "noise_generator": (None, "pass seed to PrivacyEngine"),
    "wrap_model": (False, "the module is never wrapped; leave it out"),
    "rand_on_empty": (False, "backward and step accept an empty batch as it is; leave it out"),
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
    """Whether this is one of Opacus' ghost modes, in which `make_private` returns a criterion."""
    if grad_sample_mode is not None and grad_sample_mode not in _GRAD_SAMPLE_MODES:
        raise ValueError(
            f"grad_sample_mode must be one of {_GRAD_SAMPLE_MODES}, got {grad_sample_mode!r}"
        )
    return grad_sample_mode in _GHOST_MODES
