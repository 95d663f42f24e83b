"""flex_attention under torch's transforms and compiler, and in per-sample gradients."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_bridge
from tests.bridge import flex
from tests.bridge.flex import BATCH, HEADS, KEYS, QUERIES, VARIANTS, captured, inputs
from tests.bridge.support import assert_same_grads, loop_grads
from tests.bridge.test_flex_tracing import ReversedGradient
from tests.bridge.test_torch_fallback import one_warning, without_back_ends  # noqa: F401
from tests.per_sample.support import assert_clipped_like

pytestmark = flex.ignores_torchs_own_warnings
SHARED = ("slopes", "table", "relative", "cap")


def per_example_grads(attend, variant, tensors, in_a_loop=False):
    """The examples share the tables, and each has its own gates, prefix and documents."""

    def loss(floats, integers):
        one = {n: x if n in SHARED else x[None] for n, x in (floats | integers).items()}
        return flex.loss_of(*flex.attend_with(attend, variant, one))

    floats = {name: x for name, x in tensors.items() if x.is_floating_point()}
    both = floats, {name: x for name, x in tensors.items() if name not in floats}
    if not in_a_loop:
        dims = tuple({name: None if name in SHARED else 0 for name in part} for part in both)
        return torch.vmap(torch.func.grad(loss), dims)(*both)
    rows = [
        torch.func.grad(loss)(
            *({n: x if n in SHARED else x[i] for n, x in y.items()} for y in both)
        )
        for i in range(len(tensors["query"]))
    ]
    return {name: torch.stack([row[name] for row in rows]) for name in floats}


@pytest.mark.parametrize("name", VARIANTS)
def test_vmap_of_grad_is_one_call_each_way_and_equals_a_loop(name, device, calls):
    tensors = inputs(device=device) | captured(device=device)
    actual = per_example_grads(flex.ours, VARIANTS[name], tensors)
    assert calls == [device] * 2
    usual, exact = (
        per_example_grads(flex.plain, VARIANTS[name], x, in_a_loop=True)
        for x in (tensors, flex.widened(tensors))
    )
    flex.assert_all_as_accurate(actual, usual, exact)


def test_only_a_captured_tensor_may_be_mapped():
    tensors, tables = inputs(queries=6, keys=7) | captured(), torch.randn(5, 32, HEADS)

    def loss(attend, table):
        return flex.loss_of(*flex.attend_with(attend, VARIANTS["t5"], tensors | {"table": table}))

    expected = torch.stack([torch.func.grad(loss, 1)(flex.plain, table) for table in tables])
    assert_close(torch.vmap(torch.func.grad(functools.partial(loss, flex.ours)))(tables), expected)


def test_one_examples_nan_leaves_the_others_bits_on_several_threads():
    tensors, threads = inputs(queries=4, keys=4000) | captured(), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        before = per_example_grads(flex.ours, VARIANTS["t5"], tensors)
        tensors["query"][0] = torch.nan
        after = per_example_grads(flex.ours, VARIANTS["t5"], tensors)
    finally:
        torch.set_num_threads(threads)
    assert after["table"][0].isnan().any()
    assert all(before[name][1:].equal(after[name][1:]) for name in before)


def both(tensors):
    return VARIANTS["gates"](tensors)[0], VARIANTS["prefix"](tensors)[1]


def higher_derivatives(attend):
    torch.manual_seed(1)
    tensors = inputs(queries=6, keys=7) | captured()
    moving = {name: tensors[name] for name in ("query", "gate")}

    def function(moving):
        return flex.attend_with(attend, both, tensors | moving)

    grad = torch.func.grad(lambda x: flex.loss_of(*function(x)))
    second = torch.func.grad(lambda x: sum(y.square().sum() for y in grad(x).values()))
    return torch.func.jvp(function, (moving,), (moving,))[1], second(moving)


@pytest.mark.slow
def test_tangents_and_second_derivatives():
    assert_close(*map(higher_derivatives, (flex.ours, flex.plain)), rtol=1e-4, atol=1e-4)


def test_without_kernels_or_jax_it_runs_in_torch(without_back_ends, monkeypatch):  # noqa: F811
    monkeypatch.setattr("torch_bridge._attention.in_torch._BLOCK_SCORES", 1)
    tensors = inputs(device=without_back_ends) | captured(device=without_back_ends)
    with one_warning():
        for variant in (both, VARIANTS["t5"], VARIANTS["dilated"], VARIANTS["softcap"]):
            flex.assert_right(variant, tensors)
        assert_close(*map(higher_derivatives, (flex.ours, flex.plain)), rtol=1e-4, atol=1e-4)


class Layer(nn.Module):
    """Its functions capture a parameter, an embedding, activations and a part of the batch."""

    def __init__(self, attend):
        super().__init__()
        self.attend, self.qkv, self.gate = attend, nn.Linear(6, 3 * HEADS * 8), nn.Linear(6, HEADS)
        self.buckets, self.slopes = nn.Embedding(32, HEADS), nn.Parameter(torch.rand(HEADS))
        self.cap = nn.Parameter(torch.tensor(3.0))

    def forward(self, x, documents):
        gate = self.gate(x)

        def score_mod(s, b, h, q, k):
            bias = self.buckets(flex.t5_bucket(k - q)) if self.attend is flex.ours else None
            bias = self.buckets.weight[flex.t5_bucket(k - q), h] if bias is None else bias[h]
            s = self.cap * (s * gate[b, q, h] / self.cap).tanh()
            return s + bias - self.slopes.exp()[h] * (q - k).abs() / 8

        def mask_mod(b, h, q, k):
            return documents[b, q] == documents[b, k]

        qkv = self.qkv(x).unflatten(-1, (3, HEADS, 8)).permute(2, 0, 3, 1, 4)
        return flex.loss_of(*self.attend(*qkv, score_mod, mask_mod))


def layers_and_batch():
    ours, plain = Layer(flex.ours), Layer(flex.plain)
    plain.load_state_dict(ours.state_dict())
    documents = (torch.rand(5, 11) < 0.2).cumsum(-1)
    return ours, plain, {"x": torch.randn(5, 11, 6), "documents": documents}


LOSSES = {
    "plain": lambda model, batch: model(**batch),
    "checkpoint": lambda model, batch: checkpoint(model, **batch, use_reentrant=False),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_captured_parameters_get_per_example_gradients_and_are_clipped(loss, calls):
    ours, plain, batch = layers_and_batch()
    expected = loop_grads(LOSSES["plain"], plain, batch)
    assert_same_grads(torch_bridge.per_sample_grads(LOSSES[loss], ours, batch), expected)
    assert calls == ["cpu"] * (2 + (loss == "checkpoint"))
    found = torch_bridge.clipped_grad_sum(LOSSES[loss], ours, batch, max_grad_norm=0.5)
    assert_clipped_like(found, expected, 0.5)


class ContinuousBias(nn.Module):
    """A small network maps each distance to a bias, as in Swin V2."""

    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(1, 5), nn.Tanh(), nn.Linear(5, HEADS))

    def forward(self, query, key, value):
        score_mod = lambda s, b, h, q, k: s + self.network((q - k).float()[None])[h]  # noqa: E731
        return flex.loss_of(*flex.ours(query, key, value, score_mod))


def test_layers_within_a_score_function_stay_vectorised(calls):
    model, batch = ContinuousBias(), inputs(queries=6, keys=7)
    found = torch_bridge.per_sample_grads(LOSSES["plain"], model, batch)
    assert calls == ["cpu"] * 2

    def densely(model, batch):
        def score_mod(s, b, h, q, k):
            return s + model.network((q - k)[..., None].to(s.dtype)).movedim(-1, 0)

        return flex.loss_of(*flex.plain(**batch, score_mod=score_mod))

    assert_same_grads(found, loop_grads(densely, model, batch))


def test_a_compiled_loss_replays_them_on_new_examples():
    (ours, plain, batch), loss = layers_and_batch(), LOSSES["plain"]
    compiled_loss = torch_bridge.compile(loss, backend="eager")
    for _ in range(3):
        found = torch_bridge.clipped_grad_sum(compiled_loss, ours, batch, max_grad_norm=0.5)
        assert_clipped_like(found, loop_grads(loss, plain, batch), 0.5)
        batch = layers_and_batch()[2]


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_compiles_whole(name, calls):
    flex.assert_right(VARIANTS[name], inputs() | captured(), compiled(flex.ours))
    assert calls == ["cpu"] * 2


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_layer_follows_its_weights_and_its_inputs(backend):
    ours, plain, batch = layers_and_batch()
    function = compiled(ours, backend)
    for _ in range(2):
        grads = [
            torch.autograd.grad(f(**batch), list(m.parameters()))
            for f, m in ((function, ours), (plain, plain))
        ]
        assert_close(*grads, rtol=1e-4, atol=1e-4)
        batch["documents"] = batch["documents"].flip(0)
        for model in (ours, plain):
            model.slopes.data.neg_()


@pytest.mark.slow
def test_a_compiled_block_mask_and_a_compiled_vmap_of_grad():
    tensors = inputs() | captured()
    block_mask = create_block_mask(both(tensors)[1], BATCH, None, QUERIES, KEYS, "cpu")
    variant = VARIANTS["gates"]
    flex.assert_right(variant, tensors, compiled(flex.ours), both, block_mask=block_mask)
    function = functools.partial(per_example_grads, flex.ours, VARIANTS["t5"])
    assert_close(compiled(function)(tensors), function(tensors))


@pytest.mark.slow
def test_one_graph_serves_all_lengths_and_offsets():
    def function(attend, query, key, value, table):
        offset = key.shape[2] - query.shape[2]
        score_mod = lambda s, b, h, q, k: s + table[h, q - k]  # noqa: E731
        return attend(query, key, value, score_mod, lambda b, h, q, k: q + offset >= k)

    dynamic = compiled(functools.partial(function, flex.ours), dynamic=True)
    for i, (queries, keys) in enumerate([(131, 140), (133, 150), (300, 310)]):
        arguments = *inputs(queries=queries, keys=keys).values(), torch.randn(HEADS, 2 * keys + 1)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert_close(dynamic(*arguments), function(flex.plain, *arguments))


@pytest.mark.parametrize(
    ("position", "numbers", "reusing"),
    [
        (lambda q, n: q * n, [3, 5, 7, 1103515245, 1103515247, 2**33 + 1], [7, 1103515247]),
        (lambda q, n: (q + n) * 4099, [3, 5, 10**6], [10**6]),
    ],
    ids=["a factor", "an offset"],
)
def test_an_integer_that_changes_between_compiled_calls_does_not_overflow(
    position, numbers, reusing
):
    """The numbers in `reusing` must also run on a graph that is already compiled."""

    def function(attend, number):
        return attend(*tensors, None, lambda b, h, q, k: (position(q, number) + k) % 7 < 4)

    tensors = tuple(inputs(queries=5, keys=6).values())
    ours = compiled(functools.partial(function, flex.ours))
    for number in numbers:
        with torch.compiler.set_stance("fail_on_recompile" if number in reusing else "default"):
            assert_close(ours(number), function(flex.plain, number))


def test_a_small_factor_that_changes_needs_no_dense_operand(operand_names):
    def function(attend, size):
        return attend(*tensors, lambda s, b, h, q, k: s.where(k - q // size * size < 2, -9.0), None)

    tensors = tuple(inputs(queries=32, keys=32).values())
    ours = compiled(functools.partial(function, flex.ours))
    for size in (3, 4):
        assert_close(ours(size), function(flex.plain, size))
    assert "query" in operand_names
    assert not any(x.startswith("dense") for x in operand_names)


def test_compiling_keeps_the_backward_pass_of_an_autograd_function():
    torch.compiler.reset()
    attend = torch.compile(functools.partial(flex.ours, implementation="xla"), backend="eager")
    variant = lambda _: [lambda s, *_: ReversedGradient.apply(s)]  # noqa: E731
    flex.assert_right(variant, inputs(queries=5, keys=6), attend)


@pytest.mark.slow
def test_an_export_can_be_differentiated_on_other_values():
    ours, plain, batch = layers_and_batch()
    exported = torch.export.export(ours, (), batch).module()
    batch = {name: x.flip(0) for name, x in batch.items()}
    x = batch["x"].requires_grad_()
    assert_close(*(torch.autograd.grad(f(**batch), x) for f in (exported, plain)))
