"""scaled_dot_product_attention against torch's own: results, gradients and refusals."""

import itertools
import re

import pytest
import torch
from torch.func import grad, vmap

from jaxattn._testing import cases
from jaxattn._testing.cases import Case
from tests.bridge.attention import VIEWS, assert_matches_torch, plain, results, widen
from tests.bridge.support import assert_as_accurate
from tests.support import assert_within_tolerance
from torch_bridge import scaled_dot_product_attention as ours

pytestmark = pytest.mark.usefixtures("route")

SHAPES = [(2, 6, 37, 32), (2, 6, 45, 32), (2, 6, 45, 32)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_causal", [False, True])
def test_dtypes(device, calls, dtype, is_causal):
    assert_matches_torch(
        [torch.randn(s, dtype=dtype, device=device) for s in SHAPES], is_causal=is_causal
    )
    assert calls == [device, device]


@pytest.mark.parametrize("implementation", ["cuda_emulator", "xla"])
def test_named_back_ends(calls, implementation):
    fused = torch.randn(2, 37, 3, 6, 32).permute(2, 0, 3, 1, 4)
    assert_matches_torch([*fused, torch.randn(6, 37, 37)], implementation)
    assert calls == [implementation] * 2 * (implementation != "xla")


EMULATED = {
    "grouped_heads": ([(1, 4, 70, 32), (1, 1, 150, 32), (1, 1, 150, 32)], {"enable_gqa": True}),
    "unaligned_head_dim": ([(2, 3, 5, 7)] * 3, {"is_causal": True}),
}


@pytest.mark.parametrize(("shapes", "options"), EMULATED.values(), ids=EMULATED)
def test_the_cuda_kernels_on_unaligned_views(calls, shapes, options):
    tensors = [VIEWS["unaligned"](torch.randn(s, dtype=torch.bfloat16)) for s in shapes]
    assert_matches_torch(tensors, "cuda_emulator", **options)
    assert calls == ["cuda_emulator"] * 2


def test_float64_is_not_narrowed(device, fresh):
    tensors = [torch.randn(s, dtype=torch.float64, device=device) for s in SHAPES]
    with pytest.warns(UserWarning, match="got float64"):
        actual = results(ours, tensors)
    torch.testing.assert_close(actual, results(plain, tensors), rtol=0, atol=1e-13)


CALLS = {
    "2d": ([(5, 8), (7, 8), (7, 4)], {}),
    "3d": ([(3, 5, 8), (3, 7, 8), (3, 7, 8)], {"scale": 0.9}),
    "5d": ([(2, 3, 4, 5, 8), (2, 3, 4, 7, 8), (2, 3, 4, 7, 8)], {}),
    "broadcast": ([(2, 1, 5, 8), (1, 3, 7, 8), (7, 8)], {}),
    "grouped": ([(2, 6, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)], {"enable_gqa": True}),
    "unlike_groups": ([(2, 12, 5, 8), (2, 2, 7, 8), (2, 3, 7, 8)], {"enable_gqa": True}),
    "learned_mask": ([*SHAPES, (6, 37, 45)], {}),
    "learned_key_mask": ([*SHAPES, (2, 1, 1, 45)], {}),
}


@pytest.mark.parametrize(("shapes", "options"), CALLS.values(), ids=CALLS)
def test_shapes(device, shapes, options):
    assert_matches_torch([torch.randn(s, device=device) for s in shapes], **options)


def test_boolean_mask_with_an_empty_row(device):
    mask = torch.rand(2, 1, 37, 45, device=device) < 0.7
    mask[0, 0, 3] = False
    assert_matches_torch([*(torch.randn(s, device=device) for s in SHAPES), mask])


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_nan_under_an_expanded_padding_mask_affects_nothing(device, implementation):
    query, *others = (torch.randn(s, device=device) for s in SHAPES)
    mask = torch.rand(2, 1, 1, 45, device=device) < 0.7
    dirty = [x.where(mask.mT, torch.nan) for x in others]
    torch.testing.assert_close(
        results(ours, [query, *dirty, mask.expand(2, 6, 37, 45)], implementation=implementation),
        results(plain, [query, *others, mask]),
    )


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides_give_the_contiguous_result(device, view):
    tensors = [
        view(torch.randn(s, device=device))
        for s in [*SHAPES, (2, 6, 37, 45)][: 3 + (view is not VIEWS["slice_of_fused"])]
    ]
    torch.testing.assert_close(
        results(ours, tensors), results(ours, [x.contiguous() for x in tensors]), rtol=0, atol=0
    )


def test_the_stride_0_gradient_of_a_sum(device):
    tensors = [torch.randn(s, device=device, requires_grad=True) for s in SHAPES]
    out = ours(*tensors)
    summed = torch.autograd.grad(out.sum(), tensors, retain_graph=True)
    torch.testing.assert_close(
        summed, torch.autograd.grad(out, tensors, torch.ones_like(out)), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "in_dims", [d for d in itertools.product((0, None), repeat=4) if 0 in d], ids=str
)
def test_vmap_of_grad_is_the_loop_in_two_calls(device, calls, in_dims):
    shapes = [(2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8), (4, 5, 7)]
    tensors = [
        torch.randn(s if dim is None else (3, *s), device=device)
        for s, dim in zip(shapes, in_dims, strict=True)
    ]
    grads = vmap(grad(lambda *x: ours(*x).sin().sum(), (0, 1, 2, 3)), in_dims)(*tensors)
    assert calls == [device, device]
    for i in range(3):
        example = [x if dim is None else x[i] for x, dim in zip(tensors, in_dims, strict=True)]
        for actual, *references in zip(
            grads, results(plain, example)[1:], results(plain, map(widen, example))[1:], strict=True
        ):
            assert_as_accurate(actual[i], *references)


def test_nested_vmap_and_backward_through_vmap(device, calls):
    tensors = [
        torch.randn(s, device=device) for s in [(4, 3, 5, 8), (2, 4, 7, 8), (4, 7, 8), (5, 7)]
    ]

    def nested(function):
        return vmap(vmap(function, (1, None, None, None)), (None, 0, None, None))

    expected = results(nested(plain), tensors)
    torch.testing.assert_close(results(nested(ours), tensors), expected)
    assert calls == [device, device]


@pytest.mark.parametrize(
    "in_dims", [(0, 0, 0, None), (None, 1, 0, None), (None, None, None, 0)], ids=str
)
def test_backward_through_one_vmap(device, calls, in_dims):
    shapes = [(2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 6), (4, 5, 7)]
    tensors = [
        torch.randn(s if dim is None else (*s[:dim], 3, *s[dim:]), device=device)
        for s, dim in zip(shapes, in_dims, strict=True)
    ]

    def loop(*tensors):
        pairs = list(zip(tensors, in_dims, strict=True))
        return torch.stack(
            [plain(*(x if d is None else x.select(d, i) for x, d in pairs)) for i in range(3)]
        )

    torch.testing.assert_close(results(vmap(ours, in_dims), tensors), results(loop, tensors))
    assert calls == [device, device]


def test_a_call_that_vmap_does_not_map(device):
    x, scales = torch.randn(2, 5, 8, device=device), torch.randn(3, device=device)

    def scaled(function):
        return lambda x: vmap(lambda scale: scale * function(x, x, x))(scales)

    torch.testing.assert_close(results(scaled(ours), [x]), results(scaled(plain), [x]))


@pytest.mark.parametrize("keys", [1, 7])
def test_a_bias_for_all_keys_beside_sinks(device, keys):
    shapes = [(2, 3, 5, 8), (2, 3, keys, 8), (2, 3, keys, 8), (3, 5, 1), (3,)]
    tensors = [torch.randn(s, device=device) for s in shapes]

    def attend(*x, **options):
        return ours(*x[:4], sinks=x[4], **options)

    torch.testing.assert_close(
        results(attend, tensors), results(attend, tensors, implementation="xla")
    )


def test_dropout_follows_vmaps_randomness(device):
    x = torch.randn(2, 9, 8, device=device).expand(4, 2, 9, 8)

    def grads(randomness):
        return vmap(
            grad(lambda x: ours(x, x, x, dropout_p=0.5).sin().sum()), randomness=randomness
        )(x)

    with pytest.raises(RuntimeError, match="randomness"):
        grads("error")
    assert len(grads("same").unique(dim=0)) == 1
    assert len(grads("different").unique(dim=0)) == 4


def test_dropout_follows_the_seed_also_when_recomputed(device):
    x = torch.randn(2, 9, 8, device=device)

    def attend(x):
        return ours(x, x, x, dropout_p=0.5)

    def seeded(seed, function):
        torch.manual_seed(seed)
        return results(function, [x])[1]

    assert torch.equal(
        seeded(1, attend),
        seeded(1, lambda x: torch.utils.checkpoint.checkpoint(attend, x, use_reentrant=False)),
    )
    assert not torch.equal(seeded(1, attend), seeded(2, attend))


def test_autocast(device):
    tensors = [torch.randn(s, device=device) for s in SHAPES]
    with torch.autocast(device, torch.bfloat16):
        out = ours(*tensors)
    assert torch.equal(out, ours(*(x.bfloat16() for x in tensors)))


@pytest.mark.parametrize(
    "shapes",
    [[(0, 2, 5, 8)] * 3, [(2, 0, 8), (2, 7, 8), (2, 7, 8)], [(2, 5, 8), (2, 0, 8), (2, 0, 8)]],
)
def test_zero_sized_inputs(device, shapes):
    actual = results(ours, [torch.randn(s, device=device) for s in shapes])
    assert [x.shape for x in actual] == [shapes[0], *shapes]
    assert not any(x.any() for x in actual)


def test_an_unaligned_slice_on_xla(device):
    x = torch.randn(3, 7, device=device)[1:]
    assert_matches_torch([x, x, x], "xla")


def test_lazily_negated_and_zero_tensors_keep_their_values():
    x = torch.randn(2, 10, 8, requires_grad=True)
    assert torch.equal(ours(x, x, torch._neg_view(x)), ours(x, x, -x))
    assert torch.equal(ours(torch._efficientzerotensor(x.shape), x, x), ours(0 * x, x, x))
    grads = [torch.autograd.grad(ours(x, x, x), x, g) for g in (torch._neg_view(x), -x)]
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_an_input_changed_in_place_gets_autograds_error():
    x = torch.randn(2, 5, 8, requires_grad=True) * 1
    out = ours(x, x, x)
    before = out.detach().clone()
    x.zero_()
    assert torch.equal(out, before)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


EXTRAS = {
    "lengths_and_sinks": Case(lengths=True, sinks=True),
    "segments_and_softcap": Case(segments=True, options={"softcap": 2.0}),
    "window_and_offset": Case(options={"local_window_size": (9, 2), "query_offset": 8}),
    "bias_beside_a_mask": Case(bias="hts", mask="bts"),
}


@pytest.mark.parametrize("case", EXTRAS.values(), ids=EXTRAS)
def test_the_options_of_the_jax_function(device, case):
    arguments = case.arguments()
    arrays, options = cases.split(arguments)
    tensors = {
        name: torch.tensor(x, device=device, requires_grad=x.dtype.kind == "f")
        for name, x in arrays.items()
    }
    leaves = {name: x for name, x in tensors.items() if x.requires_grad and name != "loss_weights"}
    *inputs, weights = (
        tensors.pop(name).transpose(1, 2) for name in ("query", "key", "value", "loss_weights")
    )
    # int64, with ids that differ only above the 32nd bit.
    tensors |= {
        name: x.long() << 32 * name.endswith("ids")
        for name, x in tensors.items()
        if x.dtype == torch.int32
    }
    del options["precision"]
    out, residual = ours(
        *inputs,
        tensors.pop("mask", None),
        **tensors,
        **options,
        enable_gqa=True,
        return_residual=True,
    )
    assert not residual.requires_grad
    found = dict(
        zip(
            leaves,
            torch.autograd.grad((weights * out.sin()).sum(), list(leaves.values())),
            strict=True,
        )
    )
    found |= {"out": out.transpose(1, 2), "log_sum_exp": residual.transpose(1, 2)}
    assert_within_tolerance(
        {name: x.numpy(force=True) for name, x in found.items()}, arguments, device
    )


GOOD = {
    "query": torch.zeros(2, 6, 5, 8),
    "key": torch.zeros(2, 6, 7, 8),
    "value": torch.zeros(2, 6, 7, 4),
}
GROUPED = {"key": torch.zeros(2, 4, 7, 8), "value": torch.zeros(2, 4, 7, 4)}
REFUSALS = [
    ({"query_seq_lengths": torch.ones(3).long()}, ValueError, "must broadcast to (2,), got (3,)"),
    ({"query_offset": torch.ones(())}, TypeError, "query_offset must have an integer dtype"),
    ({"scale": torch.ones((), requires_grad=True)}, TypeError, "scale must be a constant"),
    ({"query": [1.0]}, TypeError, "query must be a torch.Tensor, got list"),
    ({"query": torch.zeros(8)}, ValueError, "query must have shape [..., length, dim], got (8,)"),
    ({"query": GOOD["query"].long()}, TypeError, "got torch.int64"),
    (
        {"key": GOOD["key"].half()},
        TypeError,
        "key must have query's dtype, torch.float32, got torch.float16",
    ),
    ({"key": GOOD["key"].to("meta")}, ValueError, "key must be on query's device, cpu, got meta"),
    ({"key": GOOD["key"].to_sparse()}, TypeError, "key must be a dense tensor"),
    ({"key": torch.zeros(2, 6, 7, 9)}, ValueError, "key must have query's head dim, 8, got 9"),
    ({"value": torch.zeros(2, 6, 8, 4)}, ValueError, "value must have key's length, 7, got 8"),
    (
        {"key": torch.zeros(3, 6, 7, 8)},
        ValueError,
        "must broadcast, got {'query': (2, 6, 5, 8), 'key': (3, 6, 7, 8)",
    ),
    (GROUPED, ValueError, "key's number of heads must be 1 or 6 (without enable_gqa), got 4"),
    (
        GROUPED | {"enable_gqa": True},
        ValueError,
        "key's number of heads must be a divisor of 6, got 4",
    ),
    (
        {"attn_mask": torch.zeros(7, 5)},
        ValueError,
        "attn_mask must broadcast to (2, 6, 5, 7), got (7, 5)",
    ),
    (
        {"attn_mask": torch.zeros(5, 7).long()},
        TypeError,
        "attn_mask must have a boolean or floating dtype, got torch.int64",
    ),
    (
        dict.fromkeys(("query", "key", "value"), torch.zeros(()).expand(2**20, 2**10, 2**26, 64)),
        ValueError,
        f"may each have at most 2**48 elements, got {2**62}",
    ),
    ({"dropout_p": -0.1}, ValueError, "dropout_p must be from 0 to 1, got -0.1"),
    ({"implementation": "flash"}, ValueError, "implementation must be None or one of"),
]


@pytest.mark.parametrize(
    ("changes", "error", "words"), REFUSALS, ids=[row[2][:40] for row in REFUSALS]
)
def test_refusal(calls, changes, error, words):
    with pytest.raises(error, match=re.escape(words)):
        ours(**GOOD | changes)
    assert calls == []
