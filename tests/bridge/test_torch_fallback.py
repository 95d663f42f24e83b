"""torch's own attention, for a call that neither the fused kernels nor JAX can run."""

import contextlib
import copy

import jax
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_bridge
from jaxattn._backends import selection
from jaxattn._backends.native import UnavailableError
from tests.bridge.attention import plain, results, tensors_of, widen
from tests.bridge.support import assert_as_accurate, loop_grads
from tests.per_sample.support import clip_and_sum
from tests.support import run_python
from torch_bridge import scaled_dot_product_attention as ours
from torch_bridge._attention import in_torch, passes, through_jax

WARNING = "falls back to torch's own attention: .* is unavailable: it failed its self-check"


@pytest.fixture
def without_back_ends(monkeypatch, device):
    """Returns a device whose kernels fail their self-check, and which JAX cannot see.

    A call with `implementation="xla"` still runs, as the reference.
    """

    def fail(*_):
        raise UnavailableError("it failed its self-check")

    def only_if_named(step, *arguments, run=through_jax.run):
        assert step.options.implementation == "xla"
        with monkeypatch.context() as patches:
            patches.setattr(jax, "local_devices", local_devices)
            return run(step, *arguments)

    def no_devices(backend=None):
        raise RuntimeError(f"Unknown backend {backend}")

    local_devices = jax.local_devices
    monkeypatch.setattr(selection.FUSED[device], "run_self_check", fail)
    monkeypatch.setattr(jax, "local_devices", no_devices)
    monkeypatch.setattr(through_jax, "run", only_if_named)
    passes._warn_once_of_torch.cache_clear()
    yield device
    passes.plan_for.cache_clear()


@contextlib.contextmanager
def one_warning():
    with pytest.warns(UserWarning, match=WARNING) as caught:
        yield
    assert sum("jaxattn" in str(x.message) for x in caught) == 1


def assert_all_close(found, expected):
    for a, b in zip(found, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_causal", [False, True])
def test_both_passes_call_torchs_function(without_back_ends, monkeypatch, dtype, is_causal):
    tensors, options = tensors_of(device=without_back_ends, dtype=dtype)[:3], {"enable_gqa": True}
    exact = results(plain, map(widen, tensors), is_causal=is_causal, **options)
    stock = results(plain, tensors, is_causal=is_causal, **options)
    seen, attend = [], F.scaled_dot_product_attention

    def record(query, *others, **keywords):
        seen.append(query.requires_grad)
        return attend(query, *others, **keywords)

    monkeypatch.setattr(F, "scaled_dot_product_attention", record)
    with one_warning():
        found = results(ours, tensors, is_causal=is_causal, **options)
    assert seen == [False, True]
    for triple in zip(found, stock, exact, strict=True):
        assert_as_accurate(*triple)


def test_the_log_names_the_route_that_ran(without_back_ends, caplog):
    x = torch.ones(1, 2, 3, 8, device=without_back_ends)
    with caplog.at_level("DEBUG", "torch_bridge"), one_warning():
        for implementation in (None, "xla") * 2:
            results(ours, (x, x, x), implementation=implementation)
    first, second = (x.getMessage() for x in caplog.records if x.name == "torch_bridge")
    assert first.startswith("route: torch, back end: torch's own, in place of xla (the ")
    assert second == "route: jax, back end: xla"


def test_a_named_back_end_still_raises(without_back_ends):
    x = torch.ones(1, 2, 3, 8, device=without_back_ends)
    with pytest.raises(RuntimeError, match="is unavailable: it failed its self-check"):
        ours(x, x, x, implementation=without_back_ends)


OPTIONS = {
    "mask": lambda: {"attn_mask": torch.rand(2, 1, 5, 7) > 0.7},
    "mask of rows": lambda: {"attn_mask": torch.rand(5, 1) > 0.5},
    "window": lambda: {"local_window_size": (1, 2), "query_offset": torch.tensor([-3, 2])},
    "lengths": lambda: {
        "query_seq_lengths": torch.tensor([3, 5]),
        "key_value_seq_lengths": torch.tensor([4, 0]),
    },
    "segments": lambda: {
        "query_segment_ids": torch.randint(3, (2, 5)) << 40,
        "key_segment_ids": torch.randint(2, (7,)) << 40,
    },
    "bias": lambda: {"bias": torch.randn(4, 5, 7)},
    "lowest bias": lambda: {"bias": torch.full((1, 7), torch.finfo(torch.float32).min)},
    "sinks": lambda: {"sinks": torch.randn(4), "query_seq_lengths": torch.tensor([3, 5])},
    "softcap": lambda: {"softcap": 1.5, "scale": 0.7},
    "dropout": lambda: {"dropout_p": 0.6},
    "residual": lambda: {"return_residual": True, "local_window_size": (2, -1)},
}
COMBINED = ["window", "bias", "sinks", "softcap", "dropout", "residual"]


@pytest.mark.parametrize("names", [*([x] for x in OPTIONS), COMBINED], ids="+".join)
def test_every_option_gives_what_xla_gives(without_back_ends, monkeypatch, names):
    """That includes the dropout mask of a seed. The mapped examples share all but the query."""
    monkeypatch.setattr(in_torch, "_BLOCK_SCORES", 0)
    monkeypatch.setattr(in_torch, "_MIN_BLOCK_ROWS", 2)
    given = dict(zip(["query", "key", "value"], tensors_of(), strict=False))
    for name in names:
        given |= OPTIONS[name]()
    given = {
        name: x.to(without_back_ends) if torch.is_tensor(x) else x for name, x in given.items()
    }
    inputs = {name: x for name, x in given.items() if torch.is_tensor(x) and x.is_floating_point()}
    queries = torch.randn(3, *given["query"].shape, device=without_back_ends)

    def run(implementation):
        def loss(inputs):
            found = ours(**given | inputs, enable_gqa=True, implementation=implementation)
            found = found if isinstance(found, tuple) else (found,)
            return found[0].sin().sum(), found

        def of_query(query):
            grads, found = torch.func.grad(loss, has_aux=True)(inputs | {"query": query})
            return *found, *grads.values()

        torch.manual_seed(1)
        return torch.vmap(of_query, randomness="different")(queries)

    with one_warning():
        assert_all_close(run(None), run("xla"))


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_padding_may_hold_nan(without_back_ends, softcap):
    query, key, value, _ = tensors_of(device=without_back_ends)
    is_real = torch.arange(7, device=without_back_ends) < 4
    padded = [query, *(x.where(is_real[:, None], torch.nan) for x in (key, value))]
    options = {"enable_gqa": True, "softcap": softcap}
    with one_warning():
        expected = results(ours, [query, key, value], attn_mask=is_real, **options)
    assert_all_close(results(ours, padded, attn_mask=is_real.expand(5, 7), **options), expected)
    assert_all_close(
        results(ours, padded, key_value_seq_lengths=is_real.sum(), **options), expected
    )


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0}, {"keys": 0}])
def test_empty_calls(without_back_ends, sizes):
    tensors = tensors_of(device=without_back_ends, **sizes)
    with one_warning():
        found = results(ours, tensors, enable_gqa=True)
    assert_all_close(found, [torch.zeros_like(x) for x in found])
    assert [x.shape for x in found[1:]] == [x.shape for x in tensors]


def hessian(loss, x):
    return torch.func.hessian(loss)(x)


def third_derivative(loss, x):
    for _ in range(3):
        loss = torch.func.grad(lambda x, loss=loss: loss(x).square().sum())
    return loss(x)


def nested_tangent(loss, x):
    return torch.func.jvp(lambda y: torch.func.jvp(loss, (y,), (y,))[1], (x,), (x.cos(),))[1]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.parametrize("derivative", [hessian, third_derivative, nested_tangent])
def test_higher_derivatives(without_back_ends, derivative):
    x = torch.randn(2, 3, 2, device=without_back_ends)

    def loss_with(attend):
        return lambda x: attend(x, x.sin(), x.square(), is_causal=True).sin().sum()

    with one_warning():
        found = derivative(loss_with(ours), x)
    assert_all_close([found], [derivative(loss_with(plain), x.double()).float()])


@pytest.mark.parametrize("dropout_p", [0, 0.3])
@pytest.mark.parametrize("how", ["checkpoint", "compile", "offload"])
def test_it_works_within(without_back_ends, how, dropout_p):
    def attend(*tensors):
        return ours(*tensors, dropout_p=dropout_p, is_causal=True, enable_gqa=True)

    wrapped = {
        "checkpoint": lambda *x: checkpoint(attend, *x, use_reentrant=False),
        "compile": torch.compile(attend, backend="aot_eager", fullgraph=True),
    }.get(how, attend)
    tensors = tensors_of(device=without_back_ends)[:3]
    hooks = torch.autograd.graph.save_on_cpu() if how == "offload" else contextlib.nullcontext()
    torch.manual_seed(1)
    with one_warning(), hooks:
        found = results(wrapped, tensors)
    torch.manual_seed(1)
    assert_all_close(found, results(attend, tensors))
    with torch.inference_mode():
        torch.manual_seed(1)
        assert_all_close([attend(*(x.clone() for x in tensors))], found[:1])


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_converted_models_clipped_sum(without_back_ends, is_checkpointed):
    def loss(model, batch):
        out = checkpoint(model, batch["x"], use_reentrant=False) if is_checkpointed else None
        return (model(batch["x"]) if out is None else out).sin().sum()

    stock = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True)
    model, batch = copy.deepcopy(stock).to(without_back_ends), {"x": torch.randn(3, 5, 6)}
    torch_bridge.convert(model)
    with one_warning():
        found = torch_bridge.clipped_grad_sum(
            loss, model, {"x": batch["x"].to(without_back_ends)}, max_grad_norm=0.5
        )
    for name, expected in clip_and_sum(loop_grads(loss, stock, batch), 0.5).items():
        torch.testing.assert_close(found.grads[name].cpu(), expected.float(), rtol=0, atol=1e-5)


def test_a_process_in_which_jax_cannot_start():
    script = """
import torch, torch_bridge
x = torch.randn(2, 3, 4, dtype=torch.float64, requires_grad=True)
print(torch.autograd.gradcheck(torch_bridge.scaled_dot_product_attention, (x, x, x)))
torch_bridge.scaled_dot_product_attention(x, x, x, implementation="xla")
"""
    ran = run_python("-c", script, check=False, JAX_PLATFORMS="missing")
    assert ran.stdout == "True\n"
    assert ran.stderr.count("jaxattn falls back to torch's own attention: the kernels take") == 1
    assert "RuntimeError: Unable to initialize backend 'missing'" in ran.stderr
