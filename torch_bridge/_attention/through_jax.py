"""Runs a pass through JAX: one small XLA program per shape, with a custom call or `xla` inside."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import torch

from jaxattn._backends import selection, xla
from jaxattn._core.call import Layout, run_pass
from jaxattn._core.operands import Arrays
from torch_bridge._attention import dlpack, process, steps
from torch_bridge._attention.steps import Step, Tensors

_CACHED_PROGRAMS = 256

Layouts = tuple[tuple[str, Layout], ...]


@dataclasses.dataclass
class XlaProgram:
    """A function that is compiled on its first call, for that call's shapes."""

    function: Callable[[Arrays], Arrays]
    executable: jax.stages.Compiled | None = None

    def __call__(self, arrays: Arrays) -> Arrays:
        if self.executable is None:
            # The lambda is temporary, because JAX caches a megabyte for as long as the function
            # lives.
            self.executable = jax.jit(lambda x: self.function(x)).lower(arrays).compile()
        return self.executable(arrays)


def serves(device: torch.device) -> bool:
    """Whether JAX can run on this device. On a GPU it needs its CUDA plugin."""
    is_gpu = device.type == "cuda"
    try:
        with process.on_gpu(device) if is_gpu else contextlib.nullcontext():
            jax.local_devices(backend="gpu" if is_gpu else device.type)
    except RuntimeError:
        if is_gpu and torch.cuda.is_current_stream_capturing():
            raise  # `on_gpu` refused the capture before asking JAX.
        return False
    return True


def run(step: Step, tensors: Tensors, like: Tensors, implementation: str) -> Tensors:
    """Returns results with the shapes and strides of `like`."""
    process.refuse_inherited_jax()
    device, dtype = tensors["query"].device, tensors["query"].dtype
    tensors = steps.swap_heads_and_rows(tensors)
    # Undo `expand` on masks and biases. `xla` would copy them in full, and it recognises a padding
    # mask by its shape. A bias that is differentiated must keep its shape.
    is_differentiated = step.bias_grad or any("bias" in x.names for x in step.transforms)
    for name in tensors.keys() & ({"mask"} if is_differentiated else {"mask", "bias"}):
        unexpanded = [slice(None if stride else 1) for stride in tensors[name].stride()[-3:]]
        tensors[name] = tensors[name][..., *unexpanded]
    inputs, outputs = _layouts(tensors), _layouts(steps.swap_heads_and_rows(like))
    with contextlib.ExitStack() as context:
        context.enter_context(_translating_out_of_memory())
        if device.type == "cuda":
            context.enter_context(process.on_gpu(device))
        if dtype == torch.float64:  # Otherwise JAX silently casts to float32.
            context.enter_context(jax.enable_x64(True))
        program = program_for(step, implementation, device, inputs, outputs)
        if implementation == "xla":
            arrays = {name: dlpack.to_jax(x) for name, x in tensors.items()}
            return dlpack.to_torch(program(arrays), like, device)

        layouts = dict(inputs + outputs)
        arrays = _share(tensors, layouts)
        flat_results = program(arrays)
        results = dlpack.to_torch(flat_results, like, device)
    if step.order == 0:
        if device.type == "cpu":  # On a GPU the results are copies.
            tensors, arrays = tensors | results, arrays | flat_results
        shared = {(n, x.data_ptr(), layouts[n]): arrays[n] for n, x in tensors.items()}
        dlpack.save_shared(results["stats"], shared)
    return results


@functools.lru_cache(_CACHED_PROGRAMS)
def program_for(
    step: Step, implementation: str, device: torch.device, inputs: Layouts, outputs: Layouts
) -> XlaProgram:
    layouts = dict(inputs + outputs)

    def on_kernels(buffers: Arrays) -> Arrays:
        results = run_pass(selection.FUSED[implementation].run, step, buffers, layouts)
        if "lse" in layouts:
            results["lse"] = results["stats"][..., 0] + jnp.log(results["stats"][..., 1])
        return {name: jax.lax.reshape(x, (x.size,)) for name, x in results.items()}

    def on_xla(arrays: Arrays) -> Arrays:
        results = _run_transformed(step, arrays) if step.transforms else _run_on_xla(step, arrays)
        return {
            name: jnp.swapaxes(x, -3, -2) if _has_heads_first(name, layouts[name]) else x
            for name, x in results.items()
        }

    return XlaProgram(on_xla if implementation == "xla" else on_kernels)


def _layouts(tensors: Tensors) -> Layouts:
    return tuple((name, dlpack.layout_of(x)) for name, x in tensors.items())


def _has_heads_first(name: str, result: Layout) -> bool:
    return steps.has_rows(name) and result.strides[-2] > result.strides[-3]


def _share(tensors: Tensors, layouts: dict[str, Layout]) -> Arrays:
    """Returns the operands as flat arrays, reusing those that the forward pass imported.

    `out_grad` is always imported, and on a GPU that makes JAX's stream wait for torch's.
    """
    imported = dlpack.take_shared(tensors["stats"]) if "stats" in tensors else {}
    arrays = {
        name: imported.get((name, x.data_ptr(), layouts[name])) for name, x in tensors.items()
    }
    return {
        name: dlpack.share(tensors[name], layouts[name]) if x is None else x
        for name, x in arrays.items()
    }


def _run_on_xla(step: Step, arrays: Arrays) -> Arrays:
    has_lse = step.with_lse and step.order == 0
    return xla.forward_with_lse(step.options, arrays) if has_lse else xla.run(step, arrays)


def _run_transformed(step: Step, arrays: Arrays) -> Arrays:
    """Applies the step's transforms to the `xla` back end. Memory stays linear in the length."""
    if not step.transforms:
        return {name: x for name, x in _run_on_xla(step, arrays).items() if name != "stats"}
    (kind, names), (operands, directions) = step.transforms[-1], step.split(arrays)
    primals = {name: operands[name] for name in names}

    def inner(primals: Arrays) -> Arrays:
        return _run_transformed(step.inner(), operands | primals)

    if kind == "vmap":
        return jax.vmap(inner)(primals)
    if kind == "jvp":
        tangents = {name: directions[name].astype(x.dtype) for name, x in primals.items()}
        return jax.jvp(inner, (primals,), (tangents,))[1]
    (grads,) = jax.vjp(inner, primals)[1](directions)
    return {f"{name}_grad": x for name, x in grads.items()}


@contextlib.contextmanager
def _translating_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        # XLA has no exception class for this, and does not always keep the status code.
        if "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower():
            raise torch.OutOfMemoryError(
                f"XLA ran out of memory: {error}\nJAX cannot use the memory that torch has cached, "
                "so call torch.cuda.empty_cache(), or use a smaller batch"
            ) from error
        raise
