"""The direct route and the route through JAX, with dispatch modes and tensor subclasses."""

import functools
import sys
import threading

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_bridge
from tests.bridge.attention import ours, plain, results
from torch_bridge._attention import autograd, operators, passes, steps


def tensors_of(queries=5, keys=7, **options):
    return [torch.randn(2, 3, length, 8, **options) for length in (queries, keys, keys)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_routes_give_the_same_bits(monkeypatch, device, calls, dtype):
    tensors, found = tensors_of(70, 50, dtype=dtype, device=device), []
    tensors += [40 * torch.randn(3, 70, 50, device=device)]  # Some weights are subnormal.
    for route in ("direct", "jax"):
        monkeypatch.setenv("JAXATTN_BRIDGE", route)
        torch.manual_seed(1)
        found.append(results(ours, tensors, dropout_p=0.25, is_causal=True))
    torch.testing.assert_close(*found, rtol=0, atol=0, check_stride=True)
    assert calls == [device] * 4


def test_an_unknown_route_is_refused(monkeypatch):
    monkeypatch.setenv("JAXATTN_BRIDGE", "xla")
    with pytest.raises(ValueError, match=r"JAXATTN_BRIDGE must be one of .*, got 'xla'"):
        ours(*tensors_of())


def test_new_shapes_share_one_plan():
    for size in range(1, 9):
        results(ours, tensors_of(size, 2 * size))
    assert passes.plan_for.cache_info().currsize == 1


def test_eager_calls_skip_the_operator_and_torch_funcs_rules(monkeypatch, calls):
    monkeypatch.delattr(operators, "run")
    monkeypatch.delattr(autograd, "_Pass")
    results(ours, tensors_of())
    results(torch.func.vmap(ours), tensors_of())
    torch.func.vmap(torch.func.grad(lambda *x: ours(*x).sum()))(*tensors_of())
    assert calls == ["cpu"] * 6


def test_other_threads_run_during_a_kernel(monkeypatch):
    x, events, started = torch.randn(1, 4, 2048, 64), [], threading.Event()
    launcher = passes.plan_of(
        steps.Step(steps.Options(0.125)), {"query": x, "key": x, "value": x}
    ).launcher
    entry = launcher._entry

    def watched(*arguments):
        started.set()
        entry(*arguments)
        events.append("kernel ended")

    monkeypatch.setattr(launcher, "_entry", watched)
    other = threading.Thread(target=lambda: started.wait() and events.append("other ran"))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Only a call that releases the GIL lets the other thread run.
    try:
        for _ in range(20):
            if "other ran" not in events:
                ours(x, x, x)
    finally:
        sys.setswitchinterval(interval)
    other.join()
    assert events[-2:] == ["other ran", "kernel ended"]


def test_a_native_refusal_is_a_value_error():
    query, key = (
        torch.zeros(*batch, 1, 1, 1).expand(*[2] * 8, 1, 1, 1) for batch in ([2, 1] * 4, [1, 2] * 4)
    )
    with pytest.raises(ValueError, match="at most 6 batch axes that are broadcast differently"):
        ours(query, key, key)


@pytest.mark.parametrize("tracing_mode", ["real", "fake"])
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_only_the_direct_route_is_traced_as_safe_for_cuda_graphs(
    route, implementation, tracing_mode
):
    def function(*tensors):
        return results(ours, tensors, implementation=implementation)

    graph = make_fx(function, tracing_mode=tracing_mode)(*tensors_of())
    ops = [n.target for n in graph.graph.nodes if getattr(n.target, "namespace", "") == "jaxattn"]
    unsafe = route == "jax" or implementation == "xla"
    assert [torch.Tag.cudagraph_unsafe in op.tags for op in ops] == [unsafe] * 2
    tensors = tensors_of()
    torch.testing.assert_close(graph(*tensors), function(*tensors), rtol=0, atol=0)


@pytest.mark.parametrize("saved", [False, True])
def test_selective_checkpointing_can_save_or_recompute_a_call(calls, saved):
    operators = [torch.ops.jaxattn.run_direct_pass.default] * saved
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, operators)

    def checkpointed(*tensors):
        return checkpoint.checkpoint(ours, *tensors, use_reentrant=False, context_fn=contexts)

    tensors = tensors_of()
    torch.testing.assert_close(results(checkpointed, tensors), results(plain, tensors))
    assert calls == ["cpu"] * (2 if saved else 3)


def test_a_saved_tensor_hook_may_return_a_subclass():
    tensors = tensors_of()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x.as_subclass(Tagged)):
        actual = results(ours, tensors)
    assert all(map(torch.equal, actual, results(ours, tensors)))


def test_a_dispatch_mode_that_starts_between_the_passes_sees_the_second():
    leaves, counted = tensors_of(requires_grad=True), []
    formulas = {torch.ops.jaxattn.run_direct_pass: lambda *_, **__: counted.append(1) or 0}
    loss = ours(*leaves).sin().sum()
    with FlopCounterMode(display=False, custom_mapping=formulas):
        grads = torch.autograd.grad(loss, leaves)
    assert counted == [1]
    torch.testing.assert_close(grads, results(plain, leaves)[1:])


def test_a_function_mode_sees_one_call_and_may_replace_its_tensors():
    (query, key, value), seen = tensors_of(), []

    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args[:2], 2 * args[2], **kwargs)

    with Doubling():
        out = ours(query, key, value)
    assert len(seen) == 1
    torch.testing.assert_close(out, plain(query, key, 2 * value))


class Attend(torch.nn.Module):
    def forward(self, query, key, value, mask):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask)


@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
@pytest.mark.parametrize("lengths", [(6, 6), (3, 6)], ids=str)
def test_torchs_causal_biases_are_fused(device, calls, make, lengths):
    tensors, bias = tensors_of(*lengths, device=device), make(*lengths)
    expected = results(plain, tensors, attn_mask=bias._materialize(device))
    torch.testing.assert_close(results(ours, tensors, attn_mask=bias), expected)
    converted = torch_bridge.convert(Attend())
    torch.testing.assert_close(results(converted, tensors, mask=bias), expected)
    torch.testing.assert_close(
        results(torch.func.vmap(lambda *x: ours(*x, bias)), tensors), expected
    )
    assert calls == [device] * 6


def test_a_causal_bias_under_compile():
    tensors, bias = tensors_of(3, 6), causal_lower_right(3, 6)
    torch.compiler.reset()
    compiled = torch.compile(lambda *x: ours(*x), backend="aot_eager")
    torch.testing.assert_close(compiled(*tensors, bias), plain(*tensors, bias._materialize()))


def test_a_causal_bias_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match=r"for the lengths \(3, 6\), got \(5, 7\)"):
        ours(*tensors_of(), causal_lower_right(3, 6))
    with pytest.raises(ValueError, match="cannot be combined with is_causal"):
        ours(*tensors_of(), causal_upper_left(5, 7), is_causal=True)


class Tagged(torch.Tensor):
    pass


class Symbolic(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


def test_other_subclasses_work_or_are_refused():
    tensors = [*tensors_of(), torch.randn(5, 7)]
    out = ours(*(x.as_subclass(Tagged) for x in tensors))
    assert type(out) is Tagged
    torch.testing.assert_close(out.as_subclass(torch.Tensor), plain(*tensors))
    torch.testing.assert_close(ours(*map(torch.nn.Parameter, tensors)), plain(*tensors))
    with pytest.raises(TypeError, match=r"attn_mask is a Symbolic.*pass the mask as a plain"):
        ours(*tensors[:3], tensors[3].as_subclass(Symbolic))
