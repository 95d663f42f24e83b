"""Every call that the table lets run under vmap, against a plain loop."""

import contextlib
import itertools
import random

import pytest
import torch

from tests.proofs import samples
from tests.proofs.trials import InvalidTrialError, Trial, by_our_routes
from torch_bridge import per_sample_grads
from torch_bridge._compat import packing
from torch_bridge._per_sample.layers import quantised
from torch_bridge._per_sample.vmap.calls import name_of
from torch_bridge._per_sample.vmap.table import TABLE, Entry, Result

F = torch.nn.functional
DTYPES = (torch.float64, torch.float32, torch.complex128, torch.int64, torch.bool)
MAIN_ROLES = ("activation", "parameter", "constant")

# Each draws numbers with a mean of 0.5, in the shape of `x`.
RANDOM = {
    torch.rand: lambda x: torch.rand(x.shape),
    torch.randn: lambda x: torch.randn(x.shape) / 2 + 0.5,
    torch.randint: lambda x: torch.randint(2, x.shape),
    torch.rand_like: torch.rand_like,
    torch.randn_like: lambda x: torch.randn_like(x) / 2 + 0.5,
    torch.Tensor.normal_: lambda x: x.clone().normal_(0.5, 0.5),
    torch.Tensor.uniform_: lambda x: x.clone().uniform_(),
    torch.Tensor.bernoulli_: lambda x: x.clone().bernoulli_(0.5),
    F.dropout: lambda x: F.dropout(x, 0.25) / 2,
    F.dropout1d: lambda x: F.dropout1d(x.view(1, -1, 1), 0.25).view(-1) / 2,
    F.dropout2d: lambda x: F.dropout2d(x.view(1, -1, 1, 1), 0.25).view(-1) / 2,
}
# These need whole models: see tests/per_sample/test_quantised.py, and test_recurrent.py here.
ELSEWHERE = {quantised.bitsandbytes_layer, packing.pack}
DETERMINISTIC = [func for func in TABLE if func not in RANDOM and func not in ELSEWHERE]


def repeatable(call):
    """Clears uninitialised memory, and turns dropout off."""
    if "empty" in name_of(call.func):
        return call._replace(func=lambda *args, **kwargs: call.func(*args, **kwargs).zero_())
    return call._replace(
        kwargs=call.kwargs | {"dropout_p": 0.0} if "dropout_p" in call.kwargs else call.kwargs
    )


def reads_out_of_bounds(call):
    """torch's weight norm reads one gain for each slice, even if it was given a scalar."""
    return call.func is torch._weight_norm and call.args[2] >= 0 and not call.args[1].ndim


def trials_of(func, rng):
    """Yields the number of samples, then endless trials. The first try each main role in turn."""
    by_dtype = [list(map(repeatable, samples.calls_for(func, dtype))) for dtype in DTYPES]
    assert any(by_dtype), "the table has an entry without samples"
    main = next(calls for calls in by_dtype if calls)
    yield sum(map(len, by_dtype))
    for call in rng.sample(main, min(len(main), 3)):
        count = len(call.tensors())
        for place, role in itertools.product(range(min(count, 4)), MAIN_ROLES):
            yield Trial(call, [role if i == place else "activation" for i in range(count)])
    weights = [
        bool(calls) * weight for calls, weight in zip(by_dtype, (4, 4, 1, 1, 1), strict=True)
    ]
    while True:
        trial = Trial.drawn(rng, rng.choice(rng.choices(by_dtype, weights)[0]))
        if not reads_out_of_bounds(trial.call):
            yield trial


@pytest.mark.parametrize("func", DETERMINISTIC, ids=name_of)
def test_an_entry_equals_the_loop_and_keeps_the_examples_apart(func, rng, exhaustive):
    count = next(trials := trials_of(func, rng))
    wanted, valid, under_vmap = min(60 + count, 300) if exhaustive else 14, 0, 0
    for trial in itertools.islice(trials, 3000):
        try:
            under_vmap += trial.run().ran_under_vmap
        except InvalidTrialError:
            continue
        if (valid := valid + 1) >= wanted and under_vmap:
            break
    assert under_vmap, f"none of {valid} trials ran under vmap"


@pytest.mark.parametrize("role", ["data", "constant"])
@pytest.mark.parametrize("func", RANDOM, ids=name_of)
def test_each_example_draws_its_own_numbers(func, role):
    def loss_fn(model, batch):
        drawn = RANDOM[func](batch["x"][0] if role == "data" else torch.ones(4000))
        return (model["w"] * drawn).sum(), None

    torch.manual_seed(0)
    model = torch.nn.ParameterDict({"w": torch.ones(4000)})
    found = by_our_routes(loss_fn, model, {"x": torch.ones(3, 4000)})
    assert found.ran_under_vmap
    draws = found.grads["w"]
    assert (draws.mean(1) - 0.5).abs().max() < 0.04  # Five standard errors.
    assert (draws.corrcoef() - torch.eye(3)).abs().max() < 0.08


LOOKUPS = {
    "index": lambda x, i: x[i],
    "own integer": lambda x, i: x[i[0]],
    "assignment": lambda x, i: x.__setitem__(i, x[:1] * 2) or x,
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "index_select": lambda x, i: x.index_select(0, i),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 1.0),
    "scatter_add": lambda x, i: x.scatter_add(0, i[:, None], x[:1, :1]),
    "index_add": lambda x, i: x.index_add(0, i, x[:1]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:1] * 2),
    "index_fill": lambda x, i: x.index_fill(0, i, 0.0),
    "take": lambda x, i: x[:, 0].take(i),
    "embedding": lambda x, i: F.embedding(i, x),
    "operator": lambda x, i: torch.ops.aten.embedding.default(x, i),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:, 0][None], i),
}


@pytest.mark.filterwarnings("ignore:.*one example at a time")
@pytest.mark.parametrize("index", [-4, -1, 3])
@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_never_reaches_another_example(name, index):
    """If torch refuses the middle example's index, we must raise too."""
    call = samples.Call(LOOKUPS[name], (torch.randn(3, 2), torch.tensor([index])), {})
    try:
        Trial(call, ["activation", "data"]).run()
    except InvalidTrialError:
        batch = {"x": torch.randn(3, 3, 2), "i": torch.tensor([[1], [index], [1]])}
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            per_sample_grads(
                lambda m, b: call.func(b["x"][0] * m["w"], b["i"][0]).sum(),
                torch.nn.ParameterDict({"w": torch.ones(3, 2)}),
                batch,
            )


@pytest.mark.parametrize("func", [torch.Tensor.add, torch.sub])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32])
def test_a_wider_integer_without_axes_wraps_as_in_the_loop(func, dtype):
    operands = torch.tensor([1, 100, 127], dtype=dtype), torch.tensor(2**33 + 200)
    for order in (operands, operands[::-1]):
        assert Trial(samples.Call(func, order, {}), ["data", "data"]).run().ran_under_vmap


@pytest.mark.parametrize("func", [torch.Tensor.__iand__, torch.Tensor.__ior__])
def test_a_bitwise_write_of_a_wider_integer_arrives(func):
    call = samples.Call(func, (torch.tensor(5, dtype=torch.int32), torch.tensor(6)), {})
    assert Trial(call, ["data", "data"]).run().slow_calls


def test_a_norm_of_sixteen_bits_keeps_float32_statistics_beside_a_float32_bias():
    x = torch.tensor([[5.3, 5.9]], dtype=torch.bfloat16)
    call = samples.Call(F.layer_norm, (x, (2,), torch.tensor([9.0, -8.0]), torch.ones(2)), {})
    assert Trial(call, ["parameter", "constant", "activation"]).run().ran_under_vmap


@pytest.mark.parametrize("func", [torch.max, torch.Tensor.max, torch.min, torch.Tensor.min])
@pytest.mark.parametrize("tie", [2.0, torch.nan])
def test_ties_share_the_gradient_of_an_extremum(func, tie):
    call = samples.Call(func, (torch.tensor([[tie, -1.0], [-1.0, tie]]),), {})
    for role in ("activation", "parameter"):
        assert Trial(call, [role], shuffles_integers=False).run().ran_under_vmap


SCALINGS = {
    "product": lambda x: x / 100 * 1e5,
    "quotient": lambda x: x * 1e4 / 100_000,
    "reciprocal": lambda x: 1e5 / (x * 10),
    "in place": lambda x: x.mul(1e4).div_(1e5).mul_(1e5),
    "keyword": lambda x: torch.div(x * 1e4, other=1e5),
    "keyword on a vector": lambda x: torch.div(x.expand(2) * 1e4, other=x.isfinite() * 1e5),
    "shared count": lambda x: x * 1e4 / torch.tensor(100_000),
    "own count": lambda x: x * 1e4 / (x.isfinite() * 100_000),
    "own count in place": lambda x: x.mul(1e4).div_(x.isfinite() * 100_000),
    "own count in place on a vector": lambda x: (x.expand(2) * 1e4).div_(x.isfinite() * 100_000),
}


@pytest.mark.parametrize("name", SCALINGS)
def test_a_number_beyond_float16s_range_scales_a_float16_scalar(name):
    call = samples.Call(SCALINGS[name], (torch.tensor(2.0).half(),), {})
    assert Trial(call, ["activation"]).run().ran_under_vmap


@pytest.mark.parametrize("func", [F.conv2d, F.conv_transpose2d])
@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(4, 1, 1), (2, 2, 3), (1, 2, 3)])
def test_a_strided_convolution_keeps_a_nan_to_its_example(func, groups, inputs, outputs):
    """`inputs` and `outputs` are the channels of one group."""
    channels = (groups * outputs, inputs) if func is F.conv2d else (groups * inputs, outputs)
    operands = torch.randn(2, groups * inputs, 6, 6), torch.randn(*channels, 3, 3)
    call = samples.Call(func, operands, {"groups": groups, "stride": 2})
    for role in ("parameter", "activation"):
        assert Trial(call, ["activation", role], autocast=torch.bfloat16).run().ran_under_vmap


def test_a_search_for_a_python_number_takes_the_slow_path():
    call = samples.Call(torch.searchsorted, (torch.linspace(-1, 1, 9), 0.3), {})
    assert Trial(call, ["data"], shuffles_integers=False).run().slow_calls


@pytest.mark.parametrize(
    ("func", "result"),
    [
        (F.cross_entropy, Result.NEW),  # Under autocast it stays in 16 bits.
        (torch.Tensor.squeeze_, Result.WRITTEN),  # It removes the axis of a lone example.
        (torch.Tensor.as_strided, Result.VIEW),  # Every example gets the mean gradient.
        (torch.Tensor.__getitem__, Result.NEW),  # A view becomes a copy.
    ],
    ids=lambda x: name_of(x) if callable(x) else "",
)
def test_the_trials_find_an_entry_that_does_not_hold(func, result, monkeypatch):
    monkeypatch.setitem(TABLE, func, Entry(result))
    torch.manual_seed(0)
    next(trials := trials_of(func, random.Random(0)))
    with pytest.raises(AssertionError):  # noqa: PT012
        for trial in itertools.islice(trials, 1000):
            with contextlib.suppress(InvalidTrialError):
                trial.run()
