"""jvp, jacfwd, hessian and dual tensors, against plain attention in float64."""

import copy
import functools
import json

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jvp, vmap

from tests.bridge.attention import ours, tensors_of
from tests.bridge.models import MODELS, PADDING, Direct
from tests.bridge.support import assert_as_accurate, assert_same_grads, loop_grads
from tests.stored.support import FOLDER
from torch_bridge import convert, per_sample_grads
from torch_bridge._attention import steps, through_jax

# torch deprecates its own TorchScript, and uses it within jvp.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.*:DeprecationWarning", "ignore:.*torch.jit.*:FutureWarning"
)
assert_close = functools.partial(
    torch.testing.assert_close, rtol=1e-4, atol=1e-4, check_dtype=False
)
ALL, SOME = (0, 1, 2, 3), (0, None, 0, None)


def plain(query, key, value, bias, enable_gqa):
    """Plain attention. torch's in-place softmax fails in reverse mode over dual tensors."""
    weights = (query @ key.repeat_interleave(2, 1).mT / 8**0.5 + bias).exp()
    return weights / weights.sum(-1, keepdim=True) @ value.repeat_interleave(2, 1)


def directions(tensors):
    """Returns tangents that do not depend on the tensors' values, and are exact in every dtype."""
    return tuple((torch.arange(x.numel()) % 7 / 4 - 0.75).view(x.shape).to(x) for x in tensors)


def tangent_of(function):
    return lambda *x: jvp(function, x, directions(x))[1]


def loss_of(function):
    return lambda *x: function(*x).sin().sum()


def by_duals(function):
    def tangent(*tensors):
        with forward_ad.dual_level():
            duals = map(forward_ad.make_dual, tensors, directions(tensors))
            return forward_ad.unpack_dual(function(*duals)).tangent

    return tangent


def by_autograd(function):
    """Returns the key's gradient, which can be differentiated again."""

    def gradient(query, key, *others):
        key = key if key.requires_grad else key + torch.zeros_like(key, requires_grad=True)
        return torch.autograd.grad(loss_of(function)(query, key, *others), key, create_graph=True)[
            0
        ]

    return gradient


def over_three(function):
    """Maps the query and the value, and shares the key and the bias."""
    return lambda query, key, value, bias: vmap(function, SOME)(
        torch.stack([query, -query, 2 * query]), key, torch.stack([value, value, -value]), bias
    )


def along_a_scale(transform):
    """Differentiates twice with respect to two factors, of the query and of the bias."""
    return lambda f: (
        lambda q, k, v, b: transform(lambda s: loss_of(f)(s[0] * q, k, v, s[1] * b))(q.new_ones(2))
    )


TRANSFORMS = {
    "jvp": tangent_of,
    "duals": by_duals,
    "jacfwd_of_the_bias": lambda f: jacfwd(f, 3),
    "hessian": lambda f: hessian(loss_of(f), 3),
    "vmap_of_jvp": lambda f: over_three(tangent_of(f)),
    "jvp_of_vmap": lambda f: tangent_of(over_three(f)),
    "jvp_of_vmap_of_grad": lambda f: tangent_of(over_three(grad(loss_of(f), ALL))),
    "vmap_of_grad_of_jvp": lambda f: over_three(grad(loss_of(tangent_of(f)), ALL)),
    "jacfwd_of_jacfwd": along_a_scale(lambda f: jacfwd(jacfwd(f))),
    "duals_through_backward": lambda f: by_duals(by_autograd(f)),
    "backward_through_duals": lambda f: by_autograd(by_duals(f)),
    "duals_within_grad": lambda f: grad(loss_of(by_duals(f)), 1),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(device, name):
    tensors = tensors_of(device=device)
    actual, expected = (
        TRANSFORMS[name](functools.partial(attend, enable_gqa=True))(*map(cast, tensors))
        for attend, cast in ((ours, torch.Tensor.float), (plain, torch.Tensor.double))
    )
    assert_close(actual, expected)


def test_every_option_on_both_routes(device, route, calls):
    query, key, value, bias = tensors_of(device=device)
    sinks, rows, columns = (torch.arange(n, device=device) for n in (4, 5, 7))
    mask = torch.rand(2, 1, 5, 7, device=device) < 0.8
    lengths, ids = torch.tensor([7, 6], device=device), (columns > 1).long()
    distance = columns - rows[:, None] - 2
    visible = mask & (distance <= 0) & (distance >= -3) & (ids[:5, None] == ids)
    visible = visible & (columns < lengths[:, None, None, None])
    options = {"is_causal": True, "local_window_size": 3, "query_offset": 2, "softcap": 2.0}
    options |= {"query_segment_ids": ids[:5], "key_segment_ids": ids, "attn_mask": mask}
    options |= {"key_value_seq_lengths": lengths, "return_residual": True}

    def dropping(*tensors, **options):
        torch.manual_seed(1)
        return ours(*tensors, dropout_p=0.25, enable_gqa=True, **options)

    def reference(query, key, value, bias, sinks):
        key, value = (x.repeat_interleave(2, 1) for x in (key, value))
        logits = 2 * (query @ key.mT / 8**0.5 / 2).tanh() + bias
        total = (logits.exp() * visible).sum(-1) + sinks.exp()[:, None]
        weights = logits.exp() * visible / total[..., None]
        return (weights * kept / 0.75) @ value, total.log().detach()

    kept = dropping(query, key, torch.eye(7, device=device).expand(2, 2, 7, 7)) > 0
    tensors = query, key, value, bias, sinks.float()
    wide = tuple(x.double() for x in tensors)
    actual = jvp(
        lambda *x: dropping(*x[:3], bias=x[3], sinks=x[4], **options), tensors, directions(tensors)
    )
    assert_close(actual, jvp(reference, wide, directions(wide)))
    assert calls == [device, device]


def test_a_bfloat16_tangent_is_as_accurate_as_plain_attentions(device):
    tensors = tensors_of(device=device, dtype=torch.bfloat16)
    actual, rounded, exact = (
        tangent_of(functools.partial(attend, enable_gqa=True))(*inputs)
        for attend, inputs in [
            (ours, tensors),
            (plain, tensors),
            (plain, map(torch.Tensor.double, tensors)),
        ]
    )
    assert_as_accurate(actual, rounded, exact)


@pytest.mark.parametrize(
    "transform",
    [tangent_of, lambda f: tangent_of(grad(loss_of(f))), lambda f: grad(loss_of(tangent_of(f)))],
    ids=["jvp", "jvp_of_grad", "grad_of_jvp"],
)
def test_memory_is_linear_in_the_length(monkeypatch, transform):
    sizes, call = [], through_jax.XlaProgram.__call__

    def record(program, arrays):
        results = call(program, arrays)
        memory = program.executable.memory_analysis()
        sizes.append(memory.temp_size_in_bytes + memory.argument_size_in_bytes)
        return results

    monkeypatch.setattr(through_jax.XlaProgram, "__call__", record)
    length = 4096
    bias = torch.randn(length).expand(length, length)
    transform(lambda x: ours(x, x, x, bias, is_causal=True))(torch.randn(length, 4))
    # The scores of all queries would take 32 times the memory of one block's.
    assert 0 < max(sizes) < 16 * (128 * length * 4)


def test_a_scale_with_a_tangent_is_refused():
    x, scale = torch.randn(5, 8), torch.tensor(0.5)
    with pytest.raises(TypeError, match="scale must be a constant, got a tensor that is being"):
        jvp(lambda scale: ours(x, x, x, scale=scale), (scale,), (scale,))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.11 crashes; docs/torch.md says so")
def test_compile_of_jvp():
    function = tangent_of(functools.partial(ours, enable_gqa=True))
    torch.compiler.reset()
    tensors = tensors_of()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*tensors), function(*tensors))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("transform", [tangent_of, by_duals])
def test_a_decomposed_export_refuses_a_tangent(transform):
    with pytest.raises(NotImplementedError, match="does not work on a decomposed export"):
        transform(torch.export.load(FOLDER / "decomposed.pt2").module())(*tensors_of())


def test_a_stored_second_derivative_reads_as_a_transform():
    stored = {"options": {"scale": 0.5, "window": [9, 0]}, "order": 2}
    names = "query key value out_grad query_grad_cotangent key_grad_cotangent value_grad_cotangent"
    step = steps.decode(json.dumps(stored), names)
    assert (step.order, step.suffix) == (1, "_cotangent")
    assert step.transforms == (("vjp", ("query", "key", "value", "out_grad")),)
    assert steps.decode(steps.encode(step), names) == step


CONVERTED = {
    "gemma2": lambda: (
        MODELS["gemma2"](),
        (torch.randint(1, 50, (7, 7)), PADDING.clamp(min=PADDING[3])),
    ),
    "encoder": lambda: (nn.TransformerEncoderLayer(16, 4, 24), (torch.randn(7, 3, 16),)),
}


@pytest.mark.parametrize("name", CONVERTED)
def test_jvp_in_the_parameters_of_a_converted_model(calls, name):
    stock, inputs = CONVERTED[name]()
    names, parameters = zip(*stock.eval().named_parameters(), strict=True)

    def tangent(model):
        def output(*values):
            out = functional_call(model, dict(zip(names, values, strict=True)), inputs)
            return getattr(out, "logits", out)

        return tangent_of(output)(*parameters)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = tangent(stock)
    assert_close(
        tangent(convert(copy.deepcopy(stock))), expected, atol=1e-5 * expected.abs().max().item()
    )
    assert set(calls) == {"cpu"}


@pytest.mark.filterwarnings("ignore:per_sample_grads runs one example at a time")
def test_per_sample_grads_of_a_loss_with_a_tangent():
    def loss(model, batch):
        out, tangent = jvp(model, (batch["x"],), (batch["x"].cos(),))
        return (out - tangent).square().sum()

    model, batch = Direct(), {"x": torch.randn(3, 7, 16)}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = loop_grads(loss, model, batch)
    assert_same_grads(per_sample_grads(loss, convert(model), batch), expected)
