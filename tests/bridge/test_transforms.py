"""scaled_dot_product_attention under torch.func, checkpointing, torch.compile and export."""

import functools
import json

import pytest
import torch
import torch._dynamo.testing
from torch.func import grad, jacrev, vmap
from torch.utils.checkpoint import checkpoint

from jaxattn._core.operands import Options
from tests.bridge.attention import Attend, ours, plain, results, tensors_of
from tests.bridge.support import HAS_TORCHSCRIPT, needs_torchscript
from tests.support import run_python
from torch_bridge._attention import steps

# torch deprecates its own TorchScript, and uses it within jvp and the compiler.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.*:DeprecationWarning", "ignore:.*torch.jit.*:FutureWarning"
)
both_routes = pytest.mark.usefixtures("route")


def loss_of(function):
    return lambda *x: function(*x, enable_gqa=True).sin().sum()


@pytest.mark.slow
def test_gradcheck_and_gradgradcheck():
    shapes = [(2, 2, 3, 2), (1, 1, 4, 2), (2, 1, 4, 3), (2, 1, 4), (2,)]
    inputs = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes]

    def attend(*x):
        torch.manual_seed(0)
        return ours(*x[:4], 0.3, True, sinks=x[4], softcap=2.0, implementation="xla")

    assert torch.autograd.gradcheck(attend, inputs)
    assert torch.autograd.gradgradcheck(attend, inputs)


def penalty(function):
    return lambda *x: sum(g.square().sum() for g in grad(loss_of(function), (0, 1, 3))(*x))


def with_create_graph(function):
    def second(*tensors):
        leaves = [x.requires_grad_() for x in map(torch.clone, tensors)]
        (first,) = torch.autograd.grad(loss_of(function)(*leaves), leaves[1], create_graph=True)
        return torch.autograd.grad(first.square().sum(), leaves)

    return second


def behind_no_grad(function):
    def loss(*x):
        with torch.no_grad():
            target = function(*x, enable_gqa=True)
        return (target.sum(-1) * x[0].sin().sum(-1)).sum()

    return grad(lambda *x: grad(loss)(*x).square().sum())


ALL = (0, 1, 2, 3)
TRANSFORMS = {
    "no_grad_within_grad_of_grad": behind_no_grad,
    "vjp": lambda f: lambda *x: torch.func.vjp(loss_of(f), *x)[1](x[0].new_ones(())),
    "jacrev": lambda f: jacrev(functools.partial(f, enable_gqa=True), ALL),
    "create_graph": with_create_graph,
    "grad_of_grad": lambda f: grad(penalty(f), ALL),
    "vmap_of_grad_of_grad": lambda f: vmap(grad(penalty(f), ALL), (0, None, 0, None)),
    "grad_of_vmap_of_grad": lambda f: grad(
        lambda *x: vmap(penalty(f), (0, None, 0, None))(*x).sum(), ALL
    ),
    "vmap_of_vjp": lambda f: vmap(TRANSFORMS["vjp"](f), (0, None, 0, None)),
    "grad_of_vmap": lambda f: grad(lambda *x: vmap(loss_of(f), (0, None, 0, None))(*x).sum(), ALL),
    "grad_beside_no_grad": lambda f: grad(
        lambda *x: (
            loss_of(f)(*x) * torch.no_grad(loss_of(f))(*x) * torch.no_grad(penalty(f))(*x) / 1e3
        ),
        ALL,
    ),
    "jacrev_of_jacrev": lambda f: jacrev(jacrev(loss_of(f), 3), 3),
}


@both_routes
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.sampled(2)
def test_transform(device, name):
    tensors = tensors_of(device=device)
    if "vmap" in name:
        tensors[0], tensors[2] = (torch.stack([x, -x, 2 * x]) for x in (tensors[0], tensors[2]))
    expected = TRANSFORMS[name](plain)(*(x.double() for x in tensors))
    torch.testing.assert_close(
        TRANSFORMS[name](ours)(*tensors), expected, rtol=1e-4, atol=1e-4, check_dtype=False
    )


@both_routes
def test_jacrev_is_one_backward_call(calls):
    TRANSFORMS["jacrev"](ours)(*tensors_of())
    assert calls == ["cpu", "cpu"]


@pytest.mark.slow
def test_a_third_derivative():
    x = torch.randn(2, 5, 8, dtype=torch.float64)

    def third(attend):
        return grad(grad(grad(lambda scale: attend(scale * x, x, x).sin().sum())))(x.new_ones(()))

    torch.testing.assert_close(third(functools.partial(ours, implementation="xla")), third(plain))


@both_routes
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_a_second_backward_keep_the_dropout_mask(device, reentrant):
    def gradient(function, times=1):
        torch.manual_seed(1)
        x = torch.randn(2, 9, 8, device=device, requires_grad=True)
        loss = function(x).sin().sum()
        for _ in range(times):
            x.grad = None
            loss.backward(retain_graph=True)
        return x.grad

    def attend(x):
        return ours(x, x, x, dropout_p=0.5)

    assert torch.equal(gradient(attend, times=2), gradient(attend))
    torch.testing.assert_close(
        gradient(lambda x: checkpoint(attend, x, use_reentrant=reentrant)), gradient(attend)
    )


def test_nested_vmap_in_each_randomness_mode():
    x = torch.randn(2, 9, 8).expand(3, 4, 2, 9, 8)
    function = grad(lambda x: ours(x, x, x, dropout_p=0.5).sin().sum())
    for outer, inner, distinct in [
        ("same", "same", 1),
        ("same", "different", 4),
        ("different", "same", 3),
        ("different", "different", 12),
    ]:
        grads = vmap(vmap(function, randomness=inner), randomness=outer)(x)
        assert len(grads.flatten(0, 1).unique(dim=0)) == distinct


@both_routes
def test_inference_mode():
    tensors = tensors_of()
    with torch.inference_mode():
        torch.testing.assert_close(
            ours(*tensors, enable_gqa=True), plain(*tensors, enable_gqa=True)
        )


@both_routes
def test_meta_tensors_get_the_real_shapes_and_strides(calls):
    described = [
        [
            (x.shape, x.stride(), x.dtype)
            for x in results(ours, tensors_of(device=d), enable_gqa=True, dropout_p=0.1)
        ]
        for d in ("meta", "cpu")
    ]
    assert described[0] == described[1]
    assert calls == ["cpu", "cpu"]


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # opcheck itself reads it.
@pytest.mark.parametrize("implementation", ["cpu", "xla"])
def test_opcheck(implementation):
    tensors = tensors_of(requires_grad=True)
    settings = json.dumps({"enable_gqa": True, "is_causal": True, "implementation": implementation})
    report = torch.library.opcheck(
        torch.ops.jaxattn.attention.default, (tensors, "query key value attn_mask", settings)
    )
    assert set(report.values()) == {"SUCCESS"}

    operator, heads_first = {"cpu": ("run_direct_pass", True), "xla": ("run_pass", False)}[
        implementation
    ]
    operands = [
        (x if heads_first else x.transpose(1, 2)).detach().requires_grad_() for x in tensors[:3]
    ]
    step = steps.Step(Options(0.5, implementation=implementation), heads_first=heads_first)
    report = torch.library.opcheck(
        getattr(torch.ops.jaxattn, operator).default,
        (operands, "query key value", steps.encode(step)),
    )
    assert set(report.values()) == {"SUCCESS"}


def compile_counting(function, **options):
    """Traces through dynamo and AOTAutograd. Also gives the list of graphs so far."""
    torch.compiler.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    return torch.compile(function, fullgraph=True, backend=counter, **options), counter.graphs


@both_routes
def test_compile_with_dynamic_shapes(device, calls):
    compiled, graphs = compile_counting(Attend(), dynamic=True)
    counts = set()
    for sizes in [(3, 5, 7), (5, 9, 11), (7, 13, 20)]:
        tensors = tensors_of(*sizes, device=device)
        torch.testing.assert_close(
            results(compiled, tensors), results(Attend(), tensors), rtol=0, atol=0
        )
        counts.add(len(graphs))
    assert len(counts) == 1  # Only the first call compiled.
    assert calls == [device] * 12


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_of_vmap_of_grad(calls, dynamic):
    function = vmap(grad(loss_of(ours), ALL), (0, 0, 0, None))
    compiled, _ = compile_counting(function, dynamic=dynamic)
    for sizes in [(3, 5, 7), (5, 9, 11)]:
        tensors = tensors_of(*sizes)
        torch.testing.assert_close(compiled(*tensors), function(*tensors))
    assert calls == ["cpu"] * 8


@pytest.mark.slow
def test_compile_with_inductor_and_dropout():
    def attend(x):
        query, key, value = (x * 2).view(2, 9, 3, 4, 8).permute(2, 0, 3, 1, 4)
        return ours(query, key, value, dropout_p=0.25).transpose(1, 2).flatten(2)

    def seeded(function):
        torch.manual_seed(1)
        return results(function, [torch.randn(2, 9, 96)])

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, options={"fallback_random": True})
    torch.testing.assert_close(seeded(compiled), seeded(attend))


STORE = """
import sys, torch
from tests.bridge.attention import Attend, tensors_of
tensors = tuple(tensors_of(3))
if hasattr(torch.jit, "trace"):
    torch.jit.trace(Attend(), tensors).save(sys.argv[1] + "/traced.pt")  # The very first call.
any_size = torch.export.Dim.DYNAMIC
shapes = [{0: any_size, 2: any_size}] * 3 + [{1: any_size, 2: any_size}]
exported = torch.export.export(Attend(), tensors, dynamic_shapes=shapes)
torch.export.save(exported, sys.argv[1] + "/exported.pt2")
torch.export.save(exported.run_decompositions(), sys.argv[1] + "/decomposed.pt2")
"""


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_traces_and_exports_from_another_process_run_on_new_shapes(tmp_path):
    assert "TracerWarning" not in run_python("-c", STORE, tmp_path).stderr
    exports = [
        torch.export.load(tmp_path / f"{name}.pt2").module() for name in ("exported", "decomposed")
    ]
    tensors = tensors_of(5, 9, 12)
    traces = [torch.jit.load(tmp_path / "traced.pt")] if HAS_TORCHSCRIPT else []
    for loaded in (*traces, *exports):
        for _ in range(3):  # TorchScript optimises after two runs.
            torch.testing.assert_close(
                results(loaded, tensors), results(Attend(), tensors), rtol=0, atol=0
            )


@needs_torchscript
def test_a_trace_draws_new_dropout_masks():
    x = torch.randn(2, 9, 8)
    traced = torch.jit.trace(
        lambda x: ours(x, x, x, dropout_p=0.5) - ours(x, x, x, dropout_p=0.5), x, check_trace=False
    )
    outputs = torch.stack([traced(x) for _ in range(4)])
    assert outputs.flatten(1).any(dim=1).all()
    assert len(outputs.unique(dim=0)) == 4


@both_routes
def test_the_stored_operators_of_the_first_release_still_run():
    """Saved traces and exports hold these calls. Add new ones beside them; never edit these."""
    tensors = tensors_of()
    expected = plain(*tensors, scale=0.5, enable_gqa=True)
    settings = '{"dropout_p": 0.0, "is_causal": false, "scale": 0.5, "enable_gqa": true}'
    torch.testing.assert_close(
        torch.ops.jaxattn.attention(tensors, "query key value attn_mask", settings), [expected]
    )
    step = (
        '{"options": {"scale": 0.5, "window": [1099511627776, 1099511627776], "dropout_rate": 0.0, '
        '"softcap": 0.0, "allow_tf32": false, "implementation": null}, '
        '"bias_grad": false, "mapped_axes": 0}'
    )
    operands = [*(x.transpose(1, 2) for x in tensors[:3]), tensors[3][None]]
    out, _ = torch.ops.jaxattn.run_pass(operands, "query key value bias", step)
    torch.testing.assert_close(out.transpose(1, 2), expected)
