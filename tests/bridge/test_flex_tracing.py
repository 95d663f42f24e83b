"""What a score or mask function may do. The oracle calls it once for each score."""

import itertools
import math
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.bridge import flex
from tests.bridge.flex import HEADS, causal, inputs
from torch_bridge._attention.flex import dense, lowering, pointwise

QUERIES, KEYS = 3, 5


def small_tensors():
    shapes = {"w": (), "v": (9,), "m": (HEADS, 9), "e": (9, HEADS), "big": (2, HEADS, 3, 5)}
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    return inputs(2, QUERIES, KEYS) | tensors | {"ids": torch.randint(-3, 4, (2, 9))}


def in_a_loop(function):
    def looped(*arrays):
        arrays = torch.broadcast_tensors(*arrays)
        places = itertools.product(*map(range, arrays[0].shape))
        values = [function(*(x[place].clone() for x in arrays)) for place in places]
        return torch.stack(list(map(torch.as_tensor, values))).view(arrays[0].shape)

    return looped


def assert_right(score_mod, tensors=None, attend=flex.ours, **options):
    """`score_mod` takes the captured tensors first."""

    def bound(tensors):
        return lambda *args: score_mod(tensors, *args)

    tensors = tensors or small_tensors()
    actual = flex.results(attend, lambda x: [bound(x)], tensors, **options)
    expected = flex.results(flex.plain, lambda x: [in_a_loop(bound(x))], tensors)
    assert_close(actual, expected, rtol=1e-4, atol=2e-5)


# Functions of the score and of a captured float, which all run within the kernels.
ON_FLOATS = {
    "add": lambda a, b: torch.add(a, b, alpha=2) + (1 + a) + b.add(a),
    "sub": lambda a, b: a.sub(b, alpha=3) - (1 - a) - (b - a) + torch.rsub(a, b, alpha=2),
    "mul div": lambda a, b: a * b / (2 + b * b) + 1 / (3 + a.square()) + (5 + a).reciprocal(),
    "pow": lambda a, b: a**2 + a.pow(3) / 9 + (a + 9) ** -0.5 + (a + 9) ** -2 + 2**a + a**1,
    "exp": lambda a, b: (-a).exp() + a.exp2() + a.tanh() + torch.special.expit(a),
    "log": lambda a, b: (
        (x := a + 9).log() + x.log1p() + x.log2() + x.log10() + x.sqrt() * x.rsqrt()
    ),
    "abs sign": lambda a, b: abs(a) + (a - b).abs() * a.sign(),
    "extremes": lambda a, b: torch.maximum(a, b) + 2 * torch.min(a, b) + 4 * a.max(-a),
    "clamp": lambda a, b: a.clamp(-1, 0) + 2 * torch.clip(a, max=1) + 4 * a.clamp_min(0),
    "clamp to tensors": lambda a, b: a.clamp(min=b) + 2 * a.clamp_max(b) + 4 * a.clamp(-b - 3, b),
    "relu": lambda a, b: F.relu(a) + 2 * F.leaky_relu(a, 0.3) + F.silu(a),
    "soft": lambda a, b: F.softplus(a, 2, 1) + F.logsigmoid(a) + F.gelu(a, approximate="tanh"),
    "where": lambda a, b: torch.where(a > b, a, 0.5) + a.where(a <= 0, b) + (a != b) * a,
    "masked_fill": lambda a, b: a.masked_fill((a >= 1) | a.isnan(), -2.0) + (a == b).float() * b,
    "detach": lambda a, b: a * a.detach() + (+a).clone().type_as(b),
    "fills": lambda a, b: a + torch.full_like(a, 2) * b.new_ones(()) + torch.zeros_like(a),
}
# Functions of two integers that depend on the query and on the key.
ON_INTEGERS = {
    "floor": lambda a, b: a // b + 2 * (a % b) + torch.div(b, a * a + 1, rounding_mode="floor"),
    "trunc": lambda a, b: a.div(b, rounding_mode="trunc") + 2 * a.fmod(b) + a / b,
    "bits": lambda a, b: (a & b) + 2 * (a | b) - (a ^ b) + ~(a * b),
    "extremes": lambda a, b: a.clamp(min=b) + (a * b).abs().clamp(1, 4) + (a + b).sign(),
    "logic": lambda a, b: (
        torch.logical_and(a, b + 1).int()
        + 2.0 * ((a > 0) ^ (b > 0))
        + 4.0 * (a * b).logical_not()
        + ((a > 0) + (b > 0)) * ((a < b) * (a != 0.5))
    ),
}


@pytest.mark.parametrize("name", ON_FLOATS)
def test_a_rule_has_torchs_values_and_derivatives_also_at_its_kinks(name, calls, operand_names):
    tensors = small_tensors()
    # The scores are exactly -1, 0 and 1, as the captured values are.
    tensors["query"] = 4 * F.one_hot(torch.randint(16, (2, HEADS, QUERIES)), 16).float()
    tensors["key"], tensors["v"] = (torch.randint_like(tensors[x], -1, 2) for x in ("key", "v"))
    for given in (tensors, small_tensors()):
        assert_right(lambda x, s, b, h, q, k: ON_FLOATS[name](s, x["v"][k]), given)
    assert calls == ["cpu"] * 4
    assert "bias" not in operand_names


@pytest.mark.parametrize("name", ON_INTEGERS)
def test_a_rule_on_integers_has_torchs_values(name, operand_names):
    assert_right(lambda x, s, b, h, q, k: s + ON_INTEGERS[name](3 * q - h - 2, 2 * k - 3) / 4)
    assert not any(x.startswith("dense") for x in operand_names)


def test_each_rule_is_for_some_function_of_torchs():
    assert {*pointwise.RULES, *pointwise.COPIES} <= set(pointwise.NAMES.values())


def in_place(x, s, b, h, q, k):
    alias = distance = q - k
    distance *= 2
    distance.clamp_(min=-3)
    s += alias
    same = s
    s -= x["w"]
    return same


def without_gradient(x, s, b, h, q, k):
    with torch.no_grad():
        factor = s * x["v"][k]
    return s * factor


def unpacking(x, s, b, h, q, k):
    first, second, *_ = x["e"][q]
    return s * first + second * x["e"][k].shape[0]


VECTORS = {
    "chained indices": lambda x, s, b, h, q, k: s + x["m"][h][q - k],
    "ints as indices": lambda x, s, b, h, q, k: s + x["m"][1, k] + x["big"][b, -1][q][0],
    "slices": lambda x, s, b, h, q, k: s + x["e"][:, h].cumsum(0)[k] + x["big"][b, ..., q, :].sum(),
    "embedding": lambda x, s, b, h, q, k: s + F.embedding(k - q + 2, x["e"], padding_idx=3)[h],
    "nested lookups": lambda x, s, b, h, q, k: s + x["v"][x["ids"][b, q]] * x["ids"][b, k],
    "computed table": lambda x, s, b, h, q, k: s * x["m"].softmax(0).T[k, h] + x["w"].exp(),
    "no rule": lambda x, s, b, h, q, k: s + torch.sin(x["w"] * (q - k)) + (1 << h) * k.erf() / 9,
    "reductions": lambda x, s, b, h, q, k: s + (x["m"][h] @ x["v"]) * x["e"][q].max(),
    "stack": lambda x, s, b, h, q, k: s + torch.stack([x["w"], x["v"][k]]).prod(),
    "tensor first": lambda x, s, b, h, q, k: x["w"] - s + x["w"] / (k + 1) + x["w"].abs() ** h,
    "tensor second": lambda x, s, b, h, q, k: (
        (s - x["w"]) / x["w"].exp()
        + (k + 1) ** x["w"].tanh()
        + (q - 1) % x["ids"].max()
        + (k - 3) // x["ids"].max()
        + (q < x["w"]) * s
    ),
    "numpy": lambda x, s, b, h, q, k: np.float32(0.5) * s + k * np.sqrt(2.0) - np.int64(2) * q,
    "new tensors": lambda x, s, b, h, q, k: torch.where(
        q >= k, s, torch.tensor(-math.inf, dtype=s.dtype, device=s.device)
    ),
    "types": lambda x, s, b, h, q, k: (
        s + (q / 2).to(device=s.device, dtype=(s * 2).dtype) * s.dim()
    ),
    "float64 table": lambda x, s, b, h, q, k: s + x["v"].double()[k].float(),
    "no score": lambda x, s, b, h, q, k: x["v"][k] + 0 * s,
    "in place": in_place,
    "no_grad": without_gradient,
    "unpacking": unpacking,
}
DENSE = {
    "bias": lambda x, s, b, h, q, k: s + x["big"][b][h][q][k],
    "two indices": lambda x, s, b, h, q, k: s * x["m"][q, k],
    "inner product": lambda x, s, b, h, q, k: s + (x["e"][q] * x["e"][k]).sum(),
}


@pytest.mark.parametrize("name", [*VECTORS, *DENSE])
def test_what_does_not_touch_the_score_may_be_any_torch_code(name, calls, operand_names):
    assert_right((VECTORS | DENSE)[name])
    assert calls == ["cpu"] * 2
    assert any(x.startswith("dense") for x in operand_names) == (name in DENSE)


ALL = {**VECTORS, **DENSE} | {
    f"floats: {name}": lambda x, s, b, h, q, k, f=f: f(s, x["v"][k])
    for name, f in ON_FLOATS.items()
}


@pytest.mark.slow
@flex.ignores_torchs_own_warnings
@pytest.mark.parametrize("name", sorted(ALL.keys() - {"numpy"}))
def test_it_also_compiles_whole(name):
    torch.compiler.reset()
    assert_right(ALL[name], attend=torch.compile(flex.ours, fullgraph=True, backend="eager"))


@flex.ignores_torchs_own_warnings
def test_compiling_keeps_the_operand_order_of_a_matmul():
    torch.compiler.reset()
    score_mod = lambda x, s, b, h, q, k: s + (x["e"][q] @ x["e"][:HEADS])[h]  # noqa: E731
    assert_right(score_mod, attend=torch.compile(flex.ours, backend="eager"))


class ReversedGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return -grad


def accumulating(x, s, b, h, q, k):
    total = torch.zeros_like(s.detach()[None])
    total[0] = x["v"][k]
    return s + total[0]


UNFUSABLE = {
    "cannot apply sin to the score": lambda x, s, b, h, q, k: s.sin() + x["v"][q - k],
    "cannot apply indexing to the": lambda x, s, b, h, q, k: s + x["v"][(s > 0).long()],
    "calls an autograd.Function": lambda x, s, b, h, q, k: ReversedGradient.apply(s) + x["v"][k],
    "max returns a max": lambda x, s, b, h, q, k: s + x["e"][k].max(0)[0],
    "item assignment": accumulating,
}


@pytest.mark.parametrize("reason", UNFUSABLE)
def test_what_cannot_be_fused_is_refused_or_runs_in_torch_with_the_reason(reason):
    dense._warn_once.cache_clear()
    with pytest.raises(ValueError, match=f"'cpu' cannot serve this call: .*{reason}"):
        assert_right(UNFUSABLE[reason], implementation="cpu")
    with pytest.warns(UserWarning, match=f"falls back to computing all scores .*{reason}"):
        assert_right(UNFUSABLE[reason])


def test_a_function_is_never_stale():
    class Settings:
        window = 2

    def score_mod(s, b, h, q, k):
        return s * factor + table[q - k] if is_on else s

    def mask_mod(b, h, q, k):
        return (q - k).abs() <= Settings.window

    def assert_current():
        assert_close(*(f(*tensors.values(), score_mod, mask_mod) for f in (flex.ours, flex.plain)))

    tensors, factor, table, is_on = inputs(2, 6, 7), 2, torch.randn(13), True
    assert_current()
    factor = 0.5
    assert_current()
    table.numpy()[:] = np.arange(13)  # No version counter sees this.
    assert_current()
    table = torch.randn(20).bfloat16()
    assert_current()
    Settings.window, tensors = 1, inputs(2, 7, 6)
    assert_current()
    is_on = False
    assert_current()


def test_new_functions_values_and_lengths_need_no_new_plan():
    lowering.lowered.cache_clear()
    for length in (5, 6, 140):
        table = torch.randn(HEADS, 2 * length)
        score_mod = lambda s, b, h, q, k, table=table: s + table[h, q - k]  # noqa: E731
        flex.ours(*inputs(length % 4 + 1, length, length).values(), score_mod, causal)
    assert lowering.lowered.cache_info().misses == 1


def test_what_depends_on_positions_alone_is_computed_once():
    tensors, (score_mod, _) = inputs().values(), flex.VARIANTS["t5"](flex.captured())
    with torch.inference_mode():  # What it keeps must also serve training.
        flex.ours(*tensors, score_mod, flex.neighbours)
    with torch.profiler.profile(acc_events=True) as profile:
        out, _ = flex.ours(*(x.requires_grad_() for x in tensors), score_mod, flex.neighbours)
    out.sum().backward()
    names = {event.name for event in profile.events()}
    assert "aten::index" in names
    assert not names & {"aten::abs", "aten::amin", "aten::floor_divide"}


# torch's eager code and create_block_mask have int64 indices.
BEYOND_INT32 = {
    "no limit": lambda q, k: (q - k <= sys.maxsize) & (k <= q),
    "clamped to no limit": lambda q, k: (q - k).clamp(max=2**40) >= 0,
    "the largest int32": lambda q, k: k <= q + (2**31 - 1),
    "a hash": lambda q, k: (q * 1103515245 + k * 12345) % 7 > 2,
    "a power": lambda q, k: (q * k) ** 3 > 10**9,
    "a shift": lambda q, k: (q << 28) > k,
    "wrapped on purpose": lambda q, k: q.int() * 1103515245 > k.int() * 1103515245,
}


@pytest.mark.parametrize("name", BEYOND_INT32)
def test_arithmetic_on_indices_does_not_overflow(name):
    def mask_mod(b, h, q, k):
        return BEYOND_INT32[name](q, k)

    flex.assert_right(lambda _: (None, mask_mod), inputs(1, 37, 150))


def test_the_dense_fallback_has_int64_indices():
    def score_mod(x, s, b, h, q, k):
        return (s + (q * 1103515245 + k) % 7).sin()

    assert_right(score_mod, implementation="xla")


def test_a_function_that_cannot_be_traced_has_int64_indices():
    def score_mod(s, b, h, q, k):
        return s + torch.stack([(q * 1103515245 + k) % 7, k]).max(0).values

    assert_right(lambda x, *args: score_mod(*args), implementation="xla")
