"""Records a back end's custom call, for a test to change and run, or calls the kernels directly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn._backends import cpu, direct, selection
from jaxattn._core.call import run_pass
from jaxattn._core.operands import Options, Pass
from jaxattn._testing.cases import Case

ARGUMENTS = Case(queries=5, keys=7, heads=4, key_heads=2, dim=8).arguments()
FORWARD = {name: ARGUMENTS[name] for name in ("query", "key", "value")}
BACKWARD = FORWARD | {
    "out": FORWARD["query"],
    "stats": np.ones((2, 4, 5, 2), np.float32),
    "out_grad": FORWARD["query"],
}


def recorded_call(name, operands):
    """The target, result types, buffers and attributes that a back end hands to XLA."""
    record = []

    def ffi_call(target, types):
        def call(*buffers, **attributes):
            record.extend([target, types, list(buffers), attributes])
            return [jnp.zeros(x.shape, x.dtype) for x in types]

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.ffi, "ffi_call", ffi_call)
        run_pass(selection.FUSED[name].run, Pass(Options(0.5)), operands)
    return record


def execute(target, types, buffers, attributes):
    return jax.device_get(
        jax.jit(lambda: jax.ffi.ffi_call(target, types)(*buffers, **attributes))()
    )


def launch_on_cpu(options, term_grads, inputs, results, threads=1):
    """Runs a pass on NumPy arrays with heads before rows. `options` may be packed already."""
    packed = options if isinstance(options, bytes) else direct.pack_options(options, term_grads)
    tensors = [direct.DLTensor.of(x) for x in (inputs | results).values()]
    described = (direct.DLTensor * len(tensors))(*tensors)
    cpu.launcher()(
        packed, " ".join(inputs | results).encode(), len(inputs), described, int(threads), None
    )
