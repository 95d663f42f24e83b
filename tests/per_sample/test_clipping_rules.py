"""Each clipping rule, groups of examples, a loss scale and a sink, against the loop."""

import types

import pytest
import torch
from torch import nn

from tests.bridge.support import loop_grads
from tests.per_sample.layer_cases import tied
from tests.per_sample.support import length, loss, norms_of, weighted
from torch_bridge import clipped_grad_sum
from torch_bridge._factors.clipping import ClippingAccumulator
from torch_bridge._factors.rules import make_rule
from torch_bridge._per_sample.api import clip_and_sum

ROUNDING = 1 + 1e-6
NAMES = ["0.0.weight", "0.2.bias", *(f"{i}.{x}" for i in (1, 2, 3) for x in ("weight", "bias"))]
LIST = [0.1 * (i + 1) ** 2 for i in range(len(NAMES))]
# Each has `clipping`, `max_grad_norm`, and for each group of parameters a map from norm to scale.
RULES = {
    "flat": ("flat", 30.0, [(NAMES, lambda n: (30 / n).clamp(max=1))]),
    "automatic": ("automatic", 0.7, [(NAMES, lambda n: 0.7 / (n + 0.01))]),
    "list": (
        "per_layer",
        LIST,
        [([x], lambda n, c=c: (c / n).clamp(max=1)) for x, c in zip(NAMES, LIST, strict=True)],
    ),
    "number": ("per_layer", 8**0.5 * 4, [([x], lambda n: (4 / n).clamp(max=1)) for x in NAMES]),
    "prefixes": (
        "per_layer",
        {"0": 0.5, "": 25.0},
        [
            (NAMES[:2], lambda n: (0.5 / n).clamp(max=1)),
            (NAMES[2:], lambda n: (25 / n).clamp(max=1)),
        ],
    ),
    "function": (
        lambda norm: 40 / norm - norm / 15,
        20.0,
        [(NAMES, lambda n: (40 / n - n / 15).clamp(-20 / n, 20 / n))],
    ),
}


def make_model():
    return nn.Sequential(tied(), nn.Linear(30, 30), nn.Linear(30, 30), nn.LayerNorm(30))


def clipped(grads, groups):
    sums = {}
    for names, weight in groups:
        weights = weight(norms_of({name: grads[name] for name in names}))
        sums |= {name: torch.tensordot(weights, grads[name], 1) for name in names}
    return sums


def assert_clipped(found, grads, groups):
    torch.testing.assert_close(found.norms.double(), norms_of(grads), rtol=1e-5, atol=0)
    expected = clipped(grads, groups)
    assert list(found.grads) == NAMES
    for name, x in expected.items():
        assert (found.grads[name] - x).norm() <= 3e-5 * x.norm(), name


@pytest.fixture(params=["ghost norms", "exact path"])
def path(request, monkeypatch):
    if request.param == "exact path":
        monkeypatch.setattr("torch_bridge._factors.factored.GradientBlocks.max_error", 1e-9)
    else:
        monkeypatch.delattr(ClippingAccumulator, "_add_exactly")


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("tokens", [2, 30])
def test_each_rule(device, rule, tokens):
    (clipping, bound, groups), model = RULES[rule], make_model().to(device)
    batch = {"x": torch.randint(1, 30, (5, tokens), device=device)}
    expected = loop_grads(loss, model, batch)
    for size in (None, 2):
        if callable(clipping):
            made = make_rule(clipping, bound, NAMES)
            found = clip_and_sum(loss, model, batch, made, microbatch_size=size)
        else:
            options = {"max_grad_norm": bound, "clipping": clipping, "microbatch_size": size}
            found = clipped_grad_sum(loss, model, batch, **options)
        assert_clipped(found, expected, groups)


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("rule", ["automatic", "list", "function"])
@pytest.mark.parametrize("microbatch_size", [None, 1, 4])
def test_groups_of_examples_under_a_loss_scale(rule, microbatch_size):
    (clipping, bound, groups), model, sizes = RULES[rule], make_model(), [2, 1, 6, 2, 1]
    batch = {"x": torch.randint(1, 30, (12, 2))}
    means = {
        name: torch.stack([part.mean(0) for part in x.split(sizes)])
        for name, x in loop_grads(loss, model, batch).items()
    }
    found = clip_and_sum(
        lambda model, batch: 1024 * loss(model, batch),
        model,
        batch,
        make_rule(clipping, bound, NAMES),
        microbatch_size=microbatch_size,
        group_sizes=sizes,
        loss_scale=1024.0,
    )
    assert_clipped(found, means, groups)
    assert found.losses.shape == (12,)


@pytest.mark.usefixtures("path")
def test_a_sink_gets_each_part_once_a_microbatch():
    model, batch, calls = make_model(), {"x": torch.randint(1, 30, (4, 2))}, []
    parts = [NAMES[:4], [], NAMES[4:]]
    sink = types.SimpleNamespace(parts=parts, add=lambda *arguments: calls.append(arguments))
    rule = make_rule("flat", 30.0, NAMES)
    assert not clip_and_sum(loss, model, batch, rule, microbatch_size=2, sink=sink).grads
    assert [(i, set(sums)) for i, sums in calls] == 2 * list(enumerate(map(set, parts)))
    for name, x in clipped(loop_grads(loss, model, batch), RULES["flat"][2]).items():
        total = sum(sums[name].view(x.shape) for _, sums in calls if name in sums)
        assert (total - x).norm() <= 1e-5 * x.norm()


@pytest.mark.parametrize("rule", RULES)
def test_an_example_that_is_not_finite_adds_zero_to_every_layer(rule):
    def partly_spoilt(model, batch):
        return loss(model, batch) + (model[3].bias * batch["extra"]).sum()

    (clipping, bound, groups), model = RULES[rule], make_model()
    batch = {"x": torch.randint(1, 30, (3, 2)), "extra": torch.tensor([0, torch.inf, 0])}
    found = clip_and_sum(partly_spoilt, model, batch, make_rule(clipping, bound, NAMES))
    assert found.norms[1] == torch.inf
    others = loop_grads(loss, model, {"x": batch["x"][::2]})
    assert_clipped(found._replace(norms=found.norms[::2]), others, groups)


@pytest.mark.parametrize("clipping", ["automatic", "per_layer", lambda norm: 1e30 / norm])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("second", [1.0, -0.9, -0.999])
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_the_bound_holds_for_each_rule(clipping, dtype, second, size):
    model = nn.Linear(768, 8, dtype=dtype)
    x = size * torch.tensor([[[1.7], [1.7 * second]]]).repeat(1, 1, 768)
    batch = {"x": x.to(dtype), "g": torch.full((1, 2, 8), size, dtype=dtype)}
    bounds = [1e-13, 2e-13] if clipping == "per_layer" else 1e-13
    found = clip_and_sum(weighted, model, batch, make_rule(clipping, bounds, ["weight", "bias"]))
    assert 0 < length(found.grads) <= found.sensitivity * ROUNDING
    if clipping == "per_layer":
        assert length({"weight": found.grads["weight"]}) <= 1e-13 * ROUNDING


@pytest.mark.parametrize(
    ("function", "words"),
    [(lambda n: min(1, 1 / n), "torch.clamp"), (lambda n: n.expand(2), r"got shape \(2,\)")],
)
def test_a_function_that_cannot_be_used(function, words):
    model, batch = make_model(), {"x": torch.randint(1, 30, (3, 2))}
    with pytest.raises(ValueError, match=words):
        clip_and_sum(loss, model, batch, make_rule(function, 1.0, NAMES))


def test_a_function_cannot_see_other_examples():
    model, batch = make_model(), {"x": torch.randint(1, 30, (3, 2))}
    found = clip_and_sum(loss, model, batch, make_rule(lambda n: 1 / n.max(), 9.0, NAMES))
    assert_clipped(found, loop_grads(loss, model, batch), [(NAMES, torch.reciprocal)])


def test_has_aux():
    model, x = nn.Linear(2, 4), torch.randn(5, 2)
    options = {"max_grad_norm": 1.0, "microbatch_size": 2}
    found, aux = clipped_grad_sum(
        lambda m, x: (m(x).sum(), m(x)), model, x, has_aux=True, **options
    )
    torch.testing.assert_close(aux, model(x)[:, None])
    torch.testing.assert_close(
        found, clipped_grad_sum(lambda m, x: m(x).sum(), model, x, **options)
    )
