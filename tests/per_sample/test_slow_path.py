"""Calls that plain vmap gets wrong, and the slow path for calls that the table lacks."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.bridge.support import loop_grads
from tests.per_sample.support import Function, assert_like_the_loop, loss, plain, two_layers
from tests.proofs.trials import assert_close, by_our_routes, by_plain_loop
from torch_bridge import clipped_grad_sum, per_sample_grads, verify

ROUTES = {"vectorised": {}, "one at a time": {"microbatch_size": 1}, "loop": {"in_a_loop": True}}
routes = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


def assert_exact(loss_fn, model, batch, route, expected=None, share=1e-5):
    def with_aux(*args):
        return loss_fn(*args), None

    found = by_our_routes(with_aux, model, batch, **route)
    for name, x in (expected or by_plain_loop(with_aux, model, batch).grads).items():
        assert_close(found.grads[name], x, share, name)
    return found


def test_cross_entropy_under_autocast_keeps_a_small_gradient():
    model = nn.ParameterDict({"logits": torch.tensor([4.0, -4.0])})
    with torch.autocast("cpu", torch.bfloat16):
        grads = per_sample_grads(
            lambda m, y: F.cross_entropy(m["logits"].bfloat16()[None], y),
            model,
            torch.zeros(2).long(),
        )
    expected = torch.tensor([-1.0, 1.0]) * torch.tensor(-8.0).sigmoid()
    torch.testing.assert_close(grads["logits"], expected.expand(2, 2), rtol=2**-7, atol=0)


def written_through_flatten(m, x, i):
    h = (m.w * x)[:, torch.cat([i, i + 1])]
    h.flatten()[0] = 0
    return h


def scaled_as_a_list(m, x, i):
    h = m.layer(x)
    torch._foreach_mul_([h[:, 1:]], 3.0)
    return h


def overlapping(m, x, i):
    h = m.layer(x)
    torch._foreach_mul_([h, h[:, 1:]], 3.0)
    return h


def chunked_head(m, x, i):
    options = nn.LinearCrossEntropyOptions()
    return F.linear_cross_entropy(m.layer(x), m.w, i.abs().expand(2), options=options)


class Doubled(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return 2 * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


# Each takes the model, `x` of shape [2, 4] and an index of shape [1], and names its slow call.
# None means that the whole loss must fall back to the loop.
CALLS = {
    "index_fill": (lambda m, x, i: (m.w * x).index_fill(0, i, 0.0), "torch.Tensor.index_fill"),
    "chunked loss": (chunked_head, "torch.nn.functional.linear_cross_entropy"),
    "foreach": (scaled_as_a_list, "torch._foreach_mul_"),
    "operator": (lambda m, x, i: torch.ops.aten.mul.Tensor(m.w, x), "aten.mul.Tensor"),
    "function": (lambda m, x, i: Doubled.apply(m.w * x), "torch.autograd.Function.apply"),
    "keywords": (lambda m, x, i: torch.reshape(shape=(-1,), input=m.w * x), "torch.reshape"),
    "no axes": (lambda m, x, i: m.w * (x > 0).all(dim=()), "torch.Tensor.all"),
    "narrow integers": (
        lambda m, x, i: m.w * (x > 0).byte() / 2 * ((x > 0).byte() / (i[0] + 300)),
        "torch.Tensor.div",
    ),
    "own size": (
        lambda m, x, i: m.w * F.interpolate(torch.ones(1, 1, 2).to(x.dtype), (i[0] * 0 + 4,))[0],
        "torch.nn.functional.interpolate",
    ),
    "sgn": (lambda m, x, i: m.w.sgn() * x + m.layer(x).sgn(), "torch.Tensor.sgn"),
    "as_strided": (lambda m, x, i: m.w.as_strided((2,), (1,)).sum() * x, None),
    "squeeze_": (lambda m, x, i: (m.w * x)[None].squeeze_()[1], None),
    "t_": (lambda m, x, i: (m.w * x)[:, :2].t_(), None),
    "foreach on overlapping views": (overlapping, None),
    "flatten": (written_through_flatten, None),
}


@routes
@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_vmap_gets_wrong(name, route):
    if name == "chunked loss" and not hasattr(nn, "LinearCrossEntropyOptions"):
        pytest.skip("this torch has no chunked loss")
    call, slow_call = CALLS[name]
    model = Function(None, w=(2, 4), layer=nn.Linear(4, 4))
    batch = {"x": torch.randn(3, 2, 4), "i": torch.tensor([[0], [-1], [1]])}

    def loss_fn(model, batch):
        return (call(model, batch["x"][0], batch["i"][0]) + 0.3).sin().sum()

    found = assert_exact(loss_fn, model, batch, route)
    if not route:
        assert (slow_call in found.slow_calls) if slow_call else found.why_loop
        assert bool(found.why_loop) == (slow_call is None)


class Reversible(torch.autograd.Function):
    """It recomputes its layer, and runs a backward pass of its own."""

    @staticmethod
    def forward(x, layer):
        return layer(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.x, ctx.layer = inputs

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.layer(x := ctx.x.detach().requires_grad_()).backward(grad)
        return x.grad, None


def test_a_function_without_a_vmap_rule_takes_the_guarded_loop():
    model, batch = two_layers(plain), {"x": torch.randn(3, 4)}
    expected = loop_grads(loss, model, batch)
    model.compute = lambda m, x: Reversible.apply(m.first(x).tanh(), m.second)
    with pytest.warns(UserWarning, match="Reversible has no vmap rule"):
        assert_like_the_loop(loss, model, batch, expected)
    assert [p.grad for p in model.parameters()] == [None] * 4


def test_a_random_size_takes_the_loop_even_if_the_examples_agree():
    model = two_layers(lambda m, x: plain(m, x).topk(torch.randint(2, 3, (1,))).values)
    with pytest.warns(UserWarning, match="branches on a value that may be random"):
        per_sample_grads(loss, model, {"x": torch.randn(3, 4)})


def test_verify_names_the_slow_calls_and_no_others():
    batch = {"x": torch.randn(3, 4)}
    assert verify(loss, two_layers(plain), batch).slow_calls == ()
    found = verify(loss, two_layers(lambda m, x: torch.special.i0(plain(m, x)).cumprod(1)), batch)
    assert found.slow_calls == ("torch.special.i0", "torch.Tensor.cumprod")
    assert found.vectorised


def test_a_gradient_that_is_zero_everywhere_can_be_clipped():
    model = nn.ParameterDict({"w": torch.randn(200, 200), "v": torch.randn(3)})
    found = clipped_grad_sum(
        lambda m, x: m["w"].sgn().sum() * x.sum() + m["v"].sgn().sum(),
        model,
        torch.ones(2, 3),
        max_grad_norm=1,
    )
    assert found.norms.tolist() == [0, 0]
    assert not found.grads["w"].add_(0).any()


@routes
def test_cond_differentiates_what_its_branches_capture(route):
    def branching(cond):
        return two_layers(
            lambda m, x: cond(
                x.sum() > 0, lambda y: plain(m, y), lambda y: m.first(y)[:, :3] * 2, (x,)
            )
        )

    model, batch = branching(torch.cond), {"x": torch.tensor([[1.0], [-1], [2], [-3]]).expand(4, 4)}
    twin = branching(lambda test, if_true, if_false, x: (if_true if test else if_false)(*x))
    twin.load_state_dict(model.state_dict())
    expected = by_plain_loop(lambda *x: (loss(*x), None), twin, batch).grads
    assert_exact(loss, model, batch, route, expected)


@pytest.mark.filterwarnings("ignore:.*one example at a time")
@pytest.mark.parametrize("starts_from_a_layer", [True, False])
def test_a_loop_operator_that_would_lose_a_gradient_is_refused(starts_from_a_layer):
    def forward(m, x):
        start = (
            torch.zeros((), dtype=torch.long),
            (m.first(x)[:, :4] if starts_from_a_layer else x).clone(),
        )
        return torch.while_loop(
            lambda n, y: n < 2, lambda n, y: (n + 1, m.first(y)[:, :4] * 1), start
        )[1]

    with pytest.raises(ValueError, match="while_loop captures a tensor that needs a gradient"):
        per_sample_grads(loss, two_layers(forward), {"x": torch.randn(3, 4)})


@pytest.mark.filterwarnings("ignore:.*one example at a time")
def test_an_exported_model_keeps_its_padding_row_and_its_range():
    stock = nn.Sequential(nn.Embedding(5, 3, padding_idx=1), nn.Linear(3, 2))
    tokens = torch.tensor([[1, 0, 4], [2, 1, 1], [3, 1, 0]])
    model = torch.export.export(copy.deepcopy(stock), (tokens[:1],)).module()
    assert_like_the_loop(loss, model, {"x": tokens}, loop_grads(loss, stock, {"x": tokens}))
    tokens[0, 0] = 5
    with pytest.raises(IndexError, match="out of range"):
        per_sample_grads(loss, model, {"x": tokens})


@routes
@pytest.mark.parametrize("autocast", [True, False])
def test_a_convolutions_input_that_is_overwritten_within_a_checkpoint(autocast, route):
    def block(m, x):
        h = x * 2
        h += F.conv1d(h, m.kernel, padding=1)
        return h

    def loss_fn(model, batch):
        with torch.autocast("cpu", torch.bfloat16, autocast):
            return loss(model, batch)

    model = Function(lambda m, x: checkpoint(block, m, x, use_reentrant=False), kernel=(3, 3, 3))
    batch = {"x": torch.randn(3, 3, 5)}
    if autocast:  # The convolution then saves a copy, so the write is allowed.
        assert assert_exact(loss_fn, model, batch, route, share=2**-6).slow_calls == ()
    elif "in_a_loop" not in route:
        assert (
            "changes a layer's input in place"
            in assert_exact(loss_fn, model, batch, route).why_loop
        )


@routes
@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_a_norm_before_a_class_token_equals_finite_differences(kind, is_trained, route):
    """For a batch of one, torch's own backward pass reads this gradient in the wrong order."""

    def forward(m, x):
        return torch.cat([m.token, m.norm(m.conv(x)).flatten(2).transpose(1, 2)], 1)

    norm = kind(4, affine=True).eval().requires_grad_(is_trained)
    model = Function(forward, conv=nn.Conv2d(2, 4, 3), norm=norm, token=(1, 1, 4)).double()
    x, direction = torch.randn(3, 2, 5, 5).double(), torch.randn(4, 2, 3, 3).double()
    found = by_our_routes(lambda *args: (loss(*args), None), model, {"x": x}, **route)

    def losses(step):
        moved = {"conv.weight": model.conv.weight + step * direction}
        calls = (torch.func.functional_call(model, moved, (row[None],)) for row in x)
        return torch.stack([(out + 0.3).sin().sum() for out in calls])

    slopes = (found.grads["conv.weight"] * direction).flatten(1).sum(1)
    torch.testing.assert_close(slopes, (losses(1e-6) - losses(-1e-6)) / 2e-6, rtol=1e-6, atol=1e-6)


def test_an_error_of_one_example_that_the_loss_catches_reaches_no_other():
    def forgiving(model, batch):
        hidden = model(batch["x"])
        try:
            return hidden[0, batch["i"]].sin().sum()
        except IndexError:
            return hidden.sum()

    batch = {"x": torch.randn(3, 4), "i": torch.tensor([0, 7, 1])}
    assert assert_exact(forgiving, two_layers(plain), batch, {}).why_loop


def test_running_statistics_never_carry_one_example_to_another():
    def forward(m, x):
        mean, variance = torch.zeros(6), torch.ones(6)
        return F.batch_norm(m.first(x[0]), mean, variance, training=True) * mean

    assert_exact(loss, two_layers(forward), {"x": torch.randn(3, 5, 4)}, {})


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.randperm(50),
        lambda: F.gumbel_softmax(torch.zeros(50)),
        lambda: torch.ops.aten.rand([50]),
        lambda: torch.empty(50).exponential_(),
        lambda: torch.poisson(torch.ones(50), generator=GENERATOR),
    ],
)
def test_an_unlisted_random_call_draws_for_each_example(draw):
    model = Function(lambda m, x: m.w * draw() + 0 * x, w=(50,))
    grads = per_sample_grads(lambda m, x: m(x).sum(), model, torch.zeros(4, 50))
    assert len(grads["w"].unique(dim=0)) == 4


GENERATOR = torch.Generator()


def test_a_write_after_a_reshape_whose_source_is_not_used_again_stays_vectorised():
    def forward(m, x):
        hidden = m.first(x).reshape(2, 3).T.contiguous()
        hidden += 1
        return hidden.flatten().relu_()

    assert assert_exact(loss, two_layers(forward), {"x": torch.randn(3, 4)}, {}).ran_under_vmap


def test_a_mask_that_the_loss_makes_with_a_vmap_of_its_own():
    def forward(m, x):
        places, is_positive = torch.arange(4), x[0] > 0
        mask = torch.vmap(
            torch.vmap(lambda q, k: (q >= k) & is_positive.any(), (None, 0)), (0, None)
        )
        return plain(m, x * mask(places, places))

    assert assert_exact(loss, two_layers(forward), {"x": torch.randn(3, 4)}, {}).ran_under_vmap
