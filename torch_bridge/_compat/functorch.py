"""functorch's private functions, which leave a vmap level and re-enter it in a microsecond.

The public way, an autograd.Function with a vmap rule, takes over a hundred. If a probe fails, these
functions report that no transform is running. Attention then uses the public way, and a per-sample
loss runs one example at a time.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from torch_bridge._compat import graph, modules, operators
from torch_bridge._compat.probes import (
    UnsupportedVersionError,
    expect,
    find,
    first_failure,
    probe,
    sample,
)
from torch_bridge._compat.tensors import VIEWS, WITHOUT_DATA

Result = TypeVar("Result")

_END_TRANSFORM = {
    "Vmap": "_vmap_decrement_nesting",
    "Grad": "_grad_decrement_nesting",
    "Jvp": "_jvp_decrement_nesting",
    "Functionalize": "_func_decrement_nesting",
}


@probe("the internals of vmap")
def _vmap() -> None:
    x = sample(3, 2)

    def inside_torch_vmap(column: torch.Tensor) -> torch.Tensor:
        name, level = innermost_transform()
        expect((name, level, transform_depth()) == ("Vmap", lone_vmap_level(), 1), "its stack")
        expect(is_mapped(column) and not is_mapped(x) and unwrap(x, level) is None, "its wrappers")
        examples: Any = unwrap(column, level)
        expect(outside_vmap(transform_depth) == 0, "stepping out of it")
        return wrap(outside_vmap(torch.cumsum, examples, 0), level)

    expect(torch.vmap(inside_torch_vmap, 1, 1)(x).equal(x.cumsum(1)), "stepping back into it")
    level = _start_vmap(3)
    sums = unwrap(wrap_innermost(x).sum(), level)
    randomness = _functorch.CVmapInterpreterPtr(transform := _innermost()).randomness()
    expect(transform.level() == level and randomness.name == "Different", "starting one")
    _end_transform()
    expect(innermost_transform() == ("", 0) and transform_depth() == 0, "ending one")
    expect(sums is not None and sums.equal(x.sum(1)), "running one")
    for name in _END_TRANSFORM.values():
        getattr(_functorch, name)


@probe("the internals of torch.func.grad")
def _grad() -> None:
    """The inner grad must use our backward rule, and the outer one that of the real operation."""

    class Square(SingleLevelFunction):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
            return outside_grad(lambda inner: [inner[0] ** 2], [x])[0]

        @staticmethod
        def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
            return 7 * grad

    def total(x: torch.Tensor) -> torch.Tensor:
        expect(innermost_transform()[0] == "Grad", "its stack")
        return apply_in_grad(Square, (), [x]).sum()

    _vmap.require()
    x = sample(3).requires_grad_()
    inner, value = torch.func.grad_and_value(total)(x)
    (outer,) = torch.autograd.grad(value, x)
    expect(inner.tolist() == [7] * 3 and outer.equal(2 * x), "stepping out of it")


_functorch = _vmap.names("torch._C._functorch")
_innermost = _vmap.function("torch._C._functorch.peek_interpreter_stack", lambda: None)
_is_batched = _vmap.function(
    "torch._C._functorch.is_batchedtensor", lambda x: torch.func.debug_unwrap(x) is not x
)
_load_decompositions = _vmap.function("torch._functorch.vmap:lazy_load_decompositions")
_single_level_functions = _grad.function(
    "torch._functorch.utils.enable_single_level_autograd_function"
)
_set_forward_grad_enabled = _grad.function("torch.autograd.forward_ad._set_fwd_grad_enabled")

transform_depth: Callable[[], int] = _vmap.function(
    "torch._C._functorch.get_dynamic_layer_stack_depth", lambda: 0
)


def is_mapped(x: Any) -> bool:
    """Whether `x` is a tensor with its own values for each example of a vmap."""
    return isinstance(x, torch.Tensor) and _is_batched(x)


def lone_vmap_level() -> int | None:
    """The level of the running vmap, or None unless it is the only running transform."""
    if transform_depth() != 1:
        return None
    transform = _functorch.peek_interpreter_stack()
    return transform.level() if transform.key() == _functorch.TransformType.Vmap else None


def innermost_transform() -> tuple[str, int]:
    """The name and level of the innermost running transform, such as ("Vmap", 1), or ("", 0)."""
    transform = _innermost()
    return ("", 0) if transform is None else (transform.key().name, transform.level())


def unwrap(x: torch.Tensor, level: int) -> torch.Tensor | None:
    """All examples of `x` along a new first axis, or None if that vmap does not map `x`."""
    # A tensor that a finished `vjp` saved is still in that transform's wrapper.
    examples, axis = _functorch._unwrap_batched(_functorch.unwrap_if_dead(x), level)
    if axis is None:
        return None
    return examples.movedim(axis, 0) if axis else examples


def wrap(examples: torch.Tensor, level: int) -> torch.Tensor:
    """The inverse of `unwrap`."""
    return _functorch._add_batch_dim(examples, 0, level)


def wrap_innermost(examples: torch.Tensor) -> torch.Tensor:
    """`wrap`, for the vmap that is running."""
    return wrap(examples, _functorch.current_level())


def outside_vmap(function: Callable[..., Result], *args: Any) -> Result:
    """Calls `function` on unwrapped tensors, as if the innermost transform were not running."""
    layer = _functorch.pop_dynamic_layer_stack()
    try:
        return function(*args)
    finally:
        _functorch.push_dynamic_layer_stack(layer)


# An autograd.Function that only the innermost `grad` sees. torch.func makes such a class for every
# call of an ordinary one, which takes longer than a small kernel.
SingleLevelFunction: Any = find("torch.autograd.function._SingleLevelFunction")


def can_step_out_of_grad() -> bool:
    """Whether `apply_in_grad` and `outside_grad` work on this torch."""
    return _grad.holds


def apply_in_grad(function: Any, constants: Sequence[Any], tensors: Iterable[torch.Tensor]) -> Any:
    """Applies a SingleLevelFunction, whose forward must do its work through `outside_grad`."""
    transform = _functorch.peek_interpreter_stack()  # The pointer below does not keep it alive.
    lift = _functorch.CGradInterpreterPtr(transform).lift
    with _single_level_functions():
        return function.apply(*constants, *[lift(_functorch.unwrap_if_dead(x)) for x in tensors])


def outside_grad(
    function: Callable[[list[torch.Tensor]], Iterable[torch.Tensor]],
    tensors: Iterable[torch.Tensor],
) -> tuple[torch.Tensor, ...]:
    """Calls `function` as if the innermost `grad` were not running. It must return new tensors."""
    transform = _functorch.peek_interpreter_stack()
    level, was_enabled = transform.level(), _functorch.CGradInterpreterPtr(transform).prevGradMode()
    unwrapped = [_functorch._unwrap_for_grad(x, level) for x in tensors]
    with torch.set_grad_enabled(was_enabled), _set_forward_grad_enabled(True):
        results = outside_vmap(function, unwrapped)
    return tuple(_functorch._wrap_for_grad(x, level) for x in results)


@functools.cache
def reason_against_vmap() -> str | None:
    """Returns why the vectorised route cannot run on this torch, or None.

    Its probes run here, before the loss does, because the loss might catch their errors.
    """
    of_autograd = graph.HOOKS, graph.NODE_NUMBERS, modules.HOOKS
    return first_failure(_vmap, *of_autograd, operators.CALLED_BY_MODELS, VIEWS, WITHOUT_DATA)


def start_vmap(examples: int) -> int:
    """Starts a vmap with independent randomness, until `unwind_to`, and returns its level.

    Unlike `torch.vmap`, this cannot be left in a broken state by an interrupt.
    """
    if reason := reason_against_vmap():
        raise UnsupportedVersionError(reason)
    return _start_vmap(examples)


def _start_vmap(examples: int) -> int:
    _load_decompositions()
    return _functorch._vmap_increment_nesting(examples, "different")


def unwind_to(depth: int) -> None:
    """Ends the innermost transforms, until this many are left."""
    # torch 2.11's own function for this pops each transform twice.
    while transform_depth() > depth:
        _end_transform()


def _end_transform() -> None:
    getattr(_functorch, _END_TRANSFORM[_innermost().key().name])()


@probe("its dispatch keys")
def _keys() -> None:
    def within_vmap(y: torch.Tensor) -> torch.Tensor:
        expect(not _are_plain([x]), "vmap sets no dispatch key")
        return y

    x = sample(2)
    expect(_are_plain([x]), "an ordinary tensor looks unusual")
    unusual = [x.to("meta"), x.to(torch.complex64).conj().imag]
    expect(not any(_are_plain([y]) for y in unusual), "an unusual tensor looks plain")
    torch.vmap(within_vmap)(x)


_C = _keys.names("torch._C")
_USUAL_KEYS = ("CPU", "AutogradCPU", "AutocastCPU", "CUDA", "AutogradCUDA", "AutocastCUDA")


@functools.cache
def _unusual_keys() -> int:
    bits = 0
    for name in (*_USUAL_KEYS, "ADInplaceOrView", "BackendSelect"):
        bits |= _C.DispatchKeySet(getattr(_C.DispatchKey, name)).raw_repr()
    return ~bits


def _are_plain(operands: Iterable[torch.Tensor]) -> bool:
    keys = _C._dispatch_tls_local_include_set().raw_repr()
    for x in operands:
        keys |= _C._dispatch_keys(x).raw_repr()
    return not keys & _unusual_keys()


# Whether the tensors' memory holds their values, and no transform or dispatch mode is on. Fake,
# meta, wrapped, lazily negated and lazily zero tensors each have a dispatch key, as do the modes.
are_plain: Callable[[Iterable[torch.Tensor]], bool] = _keys.function(_are_plain, lambda _: False)
