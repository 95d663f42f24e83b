"""Every name of JAX's that has no promise of stability. Each is looked up on its first use.

So a release that drops one never breaks `import jaxattn`. A name that is needed only for speed is
then None, and any other raises an error that names the version. Read them only within functions.
"""

import importlib
import operator
from typing import TYPE_CHECKING, Any

import jax

_REQUIRED = {
    "ClosedJaxpr": "jax.extend.core",
    "Jaxpr": "jax.extend.core",
    "Literal": "jax.extend.core",
    "Primitive": "jax.extend.core",
    "Tracer": "jax.core",
    "dce_jaxpr": "jax.interpreters.partial_eval",
    "eval_context": "jax.core",
    "get_opaque_trace_state": "jax.extend.core",
    "instantiate_zeros": "jax.interpreters.ad",
    "is_undefined_primal": "jax.interpreters.ad",
    "jaxpr_as_fun": "jax.extend.core",
    "jaxprs_in_params": "jax.extend.core",
    "lower_fun": "jax.interpreters.mlir",
    "primitive_batchers": "jax.interpreters.batching",
    "primitive_jvps": "jax.interpreters.ad",
    "primitive_transposes": "jax.interpreters.ad",
    "process_allgather": "jax.experimental.multihost_utils",
    "register_lowering": "jax.interpreters.mlir",
}
_OPTIONAL = {
    # Without it, XLA gathers a sharded attention call's operands.
    "custom_partitioning": "jax.experimental.custom_partitioning",
    # Without it, each eager clipped sum differentiates its loss again.
    "eval_jaxpr": "jax.core",
    # Without one of these, clipping treats that primitive as opaque, which is slower.
    **dict.fromkeys(["jit_p", "reduce_sum_p", "remat_p", "scan_p"], "jax.extend.core.primitives"),
}

if TYPE_CHECKING:
    from jax.core import Tracer as Tracer
    from jax.extend.core import ClosedJaxpr as ClosedJaxpr
    from jax.extend.core import Jaxpr as Jaxpr
    from jax.extend.core import JaxprEqn as JaxprEqn
    from jax.extend.core import Literal as Literal


def __getattr__(name: str) -> Any:
    module = _REQUIRED.get(name) or _OPTIONAL.get(name)
    if module is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        value = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        if name in _REQUIRED:
            raise _lost(f"{module}.{name}") from error
        value = None
    globals()[name] = value
    return value


def member(owner: Any, path: str) -> Any:
    """Reads an undocumented attribute of one of JAX's objects. `path` may have dots."""
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError as error:
        raise _lost(f"{type(owner).__name__}.{path}") from error


def _lost(name: str) -> RuntimeError:
    return RuntimeError(
        f"jax {jax.__version__} no longer has {name}, which this call needs; upgrade jaxattn, or "
        "install an earlier jax"
    )
