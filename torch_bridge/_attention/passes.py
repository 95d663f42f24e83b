"""Runs a pass on plain tensors: chooses its back end and its route, and prepares the operands."""

import functools
import logging
import math
import os
import warnings

import torch

from jaxattn._backends import selection
from jaxattn._backends.cuda import emulator, specs
from jaxattn._backends.cuda.gpu import Gpu
from jaxattn._backends.cuda.plan import Specialisation
from jaxattn._backends.selection import Choice
from jaxattn._core.operands import ROW_OPERANDS, Variant, check_element_count
from torch_bridge._attention import direct, in_torch, steps, through_jax
from torch_bridge._attention.steps import Step, Tensors

_LOGGER = logging.getLogger("torch_bridge")
_ROUTES = ("direct", "jax")
_INT32 = torch.iinfo(torch.int32)


class Plan:
    """Caches how to run one kind of pass: its back end, route and launcher, for any shape."""

    def __init__(
        self, step: Step, route: str, variant: Variant, choice: Choice, gpu: Gpu | None
    ) -> None:
        self.step, self.choice, self._settings = step, choice, (route, variant, choice, gpu)
        self._backward_plans: dict[tuple[str, ...], Plan] = {}
        self.launcher: direct.Launcher | None = None  # None if only `xla` can run the pass.
        name = "xla" if step.transforms else choice.implementation
        if name == "cpu":
            self.launcher = direct.CpuLauncher(step)
        elif name != "xla":
            kernel = Specialisation.of_variant(variant, backward=step.order == 1)
            runner = gpu or emulator.EmulatedGpu(emulator.spec())
            self.launcher = direct.CudaLauncher(name, step, kernel, runner)
        self.is_direct = route == "direct" and self.launcher is not None
        self._uses_jax: bool | None = None

    def falls_back_to_torch(self, device: torch.device) -> bool:
        """Whether torch must replace `xla`. This starts JAX, so ask only if `xla` is needed."""
        if self._uses_jax is None:
            is_named = self.step.options.implementation is not None
            self._uses_jax = is_named or through_jax.serves(device)
            if not self.launcher:
                self.log_route("jax" if self._uses_jax else "torch")
        return not self._uses_jax

    def log_route(self, route: str) -> None:
        if self.step.order == 0 and not self.step.transforms:
            backend = f"torch's own, in place of {self.choice}" if route == "torch" else self.choice
            _LOGGER.debug("route: %s, back end: %s", route, backend)

    def backward(self, wanted: tuple[str, ...]) -> "Plan":
        """Returns the plan of this forward pass's backward pass, on the same back end."""
        if wanted not in self._backward_plans:
            self._backward_plans[wanted] = Plan(self.step.backward(wanted), *self._settings)
        return self._backward_plans[wanted]


def run(plan: Plan, tensors: Tensors) -> Tensors:
    """Returns the results in the order of `steps.result_names`."""
    if plan.step.heads_first:
        return _run(plan, tensors)
    return steps.swap_heads_and_rows(_run(plan, steps.swap_heads_and_rows(tensors)))


def _run(plan: Plan, tensors: Tensors) -> Tensors:
    step, launcher = plan.step, plan.launcher
    counts = tensors["query"].numel(), tensors["key"].numel(), tensors["value"].numel()
    check_element_count(max(counts))
    if launcher and plan.is_direct:
        results = steps.allocate_results(step, tensors)
        if all(counts) and (step.full_batch or next(iter(results.values())).numel()):
            launcher.run(_for_kernels(tensors, launcher.needs_alignment), results)
            return results
        if 0 in next(iter(results.values())).shape[:-1]:  # There is no query.
            return {name: x.zero_() for name, x in results.items()}

    like = steps.allocate_results(step, {name: in_torch.on_meta(x) for name, x in tensors.items()})
    if launcher and all(x.numel() for x in tensors.values()):
        tensors = _for_kernels(tensors, launcher.needs_alignment)
        return through_jax.run(step, tensors, like, launcher.implementation)
    device = tensors["query"].device
    if plan.falls_back_to_torch(device):
        if not launcher:  # With a launcher, we are here only because the input is empty.
            reason = plan.choice.reason or "the kernels have no tangents or second derivatives"
            _warn_once_of_torch(reason, device.type)
        return in_torch.run(step, _for_kernels(tensors, False), like)
    selection.warn_once_of_fallback(plan.choice)
    return through_jax.run(step, _for_kernels(tensors, False), like, "xla")


@functools.cache
def _warn_once_of_torch(reason: str, device: str) -> None:
    cure = " For the xla back end, install jaxattn's cuda12 or cuda13 extra." * (device == "cuda")
    warnings.warn(
        f"jaxattn falls back to torch's own attention: {reason}, and JAX sees no {device} device. "
        f"Every option is still honoured.{cure}",
        stacklevel=2,
    )


def plan_of(step: Step, tensors: Tensors) -> Plan:
    query, bias = tensors["query"], tensors.get("bias")
    return plan_for(
        step,
        os.environ.get("JAXATTN_BRIDGE") or "direct",
        tuple(tensors),
        query.device,
        query.dtype,
        int(query.shape[-1]),
        int(tensors["value"].shape[-1]),
        None if bias is None else bias.dtype,
    )


@functools.lru_cache(256)
@torch.compiler.disable  # After a graph break, dynamo would trace the self-check's NumPy code.
def plan_for(
    step: Step,
    route: str,
    names: tuple[str, ...],
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    value_dim: int,
    bias_dtype: torch.dtype | None,
) -> Plan:
    if route not in _ROUTES:
        raise ValueError(f"JAXATTN_BRIDGE must be one of {_ROUTES}, got {route!r}")
    options, bias_name = step.options, None if bias_dtype is None else _name_of(bias_dtype)
    variant = Variant.of_names(options, names, _name_of(dtype), head_dim, value_dim, bias_name)
    platform = "rocm" if device.type == "cuda" and torch.version.hip else device.type
    gpu = _gpu_of(device)
    choose = functools.partial(selection.choose, options.implementation, variant, platform, gpu)
    try:
        choice = choose()
    except MemoryError:  # The self-check needs a few megabytes, which torch may have cached.
        if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            torch.cuda.empty_cache()
        try:
            choice = choose()
        except MemoryError as error:
            raise torch.OutOfMemoryError(str(error)) from error
    plan = Plan(step, route, variant, choice, gpu)
    if plan.launcher:  # Otherwise the route is not known until `falls_back_to_torch` asks JAX.
        plan.log_route(route)
    return plan


def _gpu_of(device: torch.device) -> Gpu | None:
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    spec = specs.GpuSpec(10 * properties.major + properties.minor, properties.multi_processor_count)
    return Gpu(spec, device.index)


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _for_kernels(tensors: Tensors, needs_alignment: bool) -> Tensors:
    """Casts integer operands to int32, and copies rows that the kernels cannot load as vectors.

    An unaligned tensor is copied because its CUDA kernel would be slower, and would need its own
    self-check.
    """
    if "key_segments" in tensors:
        tensors = tensors | _int32_segments(tensors["query_segments"], tensors["key_segments"])
    for name, x in tensors.items():
        if name in ROW_OPERANDS:
            strides = x.stride()
            if (strides[-1] != 1 and x.shape[-1] > 1) or (
                needs_alignment and (math.gcd(*strides[:-1]) * x.itemsize | x.data_ptr()) % 16
            ):
                tensors = tensors | {name: x.clone(memory_format=torch.contiguous_format)}
        elif name == "lse_grad":  # The gradient of a sum has stride 0.
            tensors = tensors | {name: x.contiguous()}
        elif x.dtype is torch.int64:  # Clamping a length or an offset leaves the mask unchanged.
            tensors = tensors | {name: x.clamp(_INT32.min, _INT32.max).int()}
    return tensors


def _int32_segments(query_ids: torch.Tensor, key_ids: torch.Tensor) -> Tensors:
    """Replaces int64 ids with their int32 ranks among the keys' ids, so no two ids collide."""
    if query_ids.dtype == key_ids.dtype == torch.int32 or not key_ids.numel():
        return {}
    query_ids, key_ids = query_ids.long().contiguous(), key_ids.long().contiguous()
    sorted_ids = key_ids.flatten().sort().values
    first, end = (torch.searchsorted(sorted_ids, query_ids, right=right) for right in (False, True))
    return {
        "query_segments": first.where(first < end, -1).int(),
        "key_segments": torch.searchsorted(sorted_ids, key_ids).int(),
    }
