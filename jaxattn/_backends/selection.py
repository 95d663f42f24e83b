"""Chooses the back end of a call, for its forward and backward passes together."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any, Protocol

from jaxattn._backends import cpu
from jaxattn._backends.cuda import emulator, families, gpu, specs
from jaxattn._backends.cuda.gpu import Gpu
from jaxattn._backends.native import UnavailableError
from jaxattn._core.call import Call
from jaxattn._core.operands import Arrays, Options, Sizes, Typed, Variant

_MAX_HEAD_DIM = 512


class FusedBackend(Protocol):
    """What the module of each fused back end provides."""

    PLATFORM: str

    def register(self) -> Any:
        """Makes its custom call known to XLA."""

    def probe(self, gpu: Gpu | None = None) -> str:
        """Describes what it runs on, or raises UnavailableError. The default GPU is JAX's."""

    def refusal(self, variant: Variant, gpu: Gpu | None = None) -> str | None:
        """Says why it has no kernels for this variant, or returns None if it has."""

    def run_self_check(self, variant: Variant, gpu: Gpu | None = None) -> None:
        """Raises UnavailableError if this variant's kernels fail their self-check."""

    def run(self, call: Call, buffers: Arrays) -> Arrays: ...


FUSED: dict[str, FusedBackend] = {"cuda": gpu, "cpu": cpu, "cuda_emulator": emulator}
DEFAULTS = {"cuda": "cuda", "cpu": "cpu"}  # By platform.


@dataclasses.dataclass(frozen=True)
class Choice:
    """The back end that a call gets and, if that is the fallback, why it gets no faster one."""

    implementation: str
    reason: str | None = None
    kernels: str | None = None  # The family of CUDA kernels.
    note: str | None = None  # Which part of a score or mask function needs a dense operand.

    def __str__(self) -> str:
        detail = f"{self.kernels} kernels" if self.kernels else self.reason
        detail = "; ".join(filter(None, (detail, self.note)))
        return f"{self.implementation} ({detail})" if detail else self.implementation


def register_all() -> None:
    """Registers the custom calls, as an exported program may run without any being traced."""
    for backend in FUSED.values():
        with contextlib.suppress(UnavailableError):
            backend.register()


def platform_name(device: Any) -> str:
    """The name under which JAX lowers for this device; it calls CUDA and ROCm devices "gpu"."""
    if device.platform != "gpu":
        return device.platform
    return "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"


def choose_on_any_platform(requested: str | None, variant: Variant) -> Choice | None:
    """Returns the choice if it does not depend on the platform, which a trace does not know yet."""
    choice = _choose_by_variant(requested, variant)
    if requested is not None and not choice:
        try:
            FUSED[requested].probe()
        except UnavailableError as error:
            raise _unavailable(requested, error) from None
    return choice


def choose(
    requested: str | None, variant: Variant, platform: str, device: Gpu | None = None
) -> Choice:
    """Chooses the back end for a platform, and self-checks its kernels.

    Given a `device`, it does not start JAX's client.
    """
    if choice := _choose_by_variant(requested, variant):
        return choice
    name = requested or DEFAULTS.get(platform)
    if name is None:
        return Choice("xla", f"there are no kernels for the {platform} platform")
    if (needed := FUSED[name].PLATFORM) != platform:
        raise ValueError(
            f"implementation={name!r} needs its arrays on a {needed} device, got {platform}"
        )
    try:
        FUSED[name].probe(device)
        if reason := FUSED[name].refusal(variant, device):
            return refuse(requested, reason)
        if spec := cuda_spec(name, device):
            specs.require_dtype(spec, variant.dtype)
        if variant.head_dim and variant.value_dim:  # An empty call runs no kernel.
            FUSED[name].run_self_check(variant, device)
    except UnavailableError as error:
        if requested is not None:
            raise _unavailable(requested, error) from None
        return Choice("xla", f"the {name} back end is unavailable: {error}")
    return Choice(name, kernels=families.family_for(variant) if spec else None)


def cuda_spec(name: str, device: Gpu | None = None) -> specs.GpuSpec | None:
    """Describes the GPU that a back end compiles for, or returns None if it is not a CUDA one."""
    if name == "cuda":
        return gpu.spec_of(device)
    return emulator.spec() if name == "cuda_emulator" else None


def kernels_for(options: Options, operands: Mapping[str, Typed], platform: str) -> str | None:
    """The fused back end that runs a pass, or None for `xla`. It warns of a fallback."""
    choice = choose(options.implementation, Variant.of(options, operands), platform)
    warn_once_of_fallback(choice)
    is_fused = choice.implementation != "xla" and not Sizes.of(operands).empty
    return choice.implementation if is_fused else None


def _choose_by_variant(requested: str | None, variant: Variant) -> Choice | None:
    if requested == "xla":
        return Choice("xla")
    if variant.dtype not in ("float32", "bfloat16", "float16"):
        reason = f"the kernels take float32, bfloat16 and float16, got {variant.dtype}"
    elif (dim := max(variant.head_dim, variant.value_dim)) > _MAX_HEAD_DIM:
        reason = f"the kernels take head dims up to {_MAX_HEAD_DIM}, got {dim}"
    else:
        return None
    return refuse(requested, reason)


def refuse(requested: str | None, reason: str) -> Choice:
    """Raises if the caller named a fused back end, and otherwise chooses `xla`."""
    if requested == "xla":
        return Choice("xla")
    if requested is not None:
        raise ValueError(
            f"implementation={requested!r} cannot serve this call: {reason}. Pass "
            "implementation=None to allow a slower fallback"
        )
    return Choice("xla", reason)


def _unavailable(requested: str, error: UnavailableError) -> RuntimeError:
    return RuntimeError(f"implementation={requested!r} is unavailable: {error}")


@functools.cache
def warn_once_of_fallback(choice: Choice) -> None:
    if choice.reason:
        warnings.warn(
            f"jaxattn falls back to its slower xla back end: {choice.reason}. "
            "Pass implementation='xla' to choose it without this warning.",
            stacklevel=2,
        )
