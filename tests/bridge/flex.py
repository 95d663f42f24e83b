"""Well-known score and mask functions, and plain attention with them, as an oracle."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.nn.attention.flex_attention as torchs
import torch.nn.functional as F

from tests.bridge.support import assert_as_accurate
from torch_bridge import flex_attention

BATCH, HEADS, KEY_HEADS, QUERIES, KEYS = 3, 4, 2, 135, 150
WIDTH = 15  # Of the image that neighbourhood attention sees.
# torch's forward mode and its compiler warn of their own code.
ignores_torchs_own_warnings = pytest.mark.filterwarnings(
    "ignore:.*(torch.jit.script|should not be instantiated|Tensor that is not a leaf)"
)


def captured(batch=BATCH, device="cpu"):
    tensors = {
        "slopes": torch.rand(HEADS) / 8,
        "table": torch.randn(32, HEADS),
        "relative": torch.randn(HEADS, 2 * KEYS),
        "cap": torch.tensor(1.5),
        "gate": torch.rand(batch, HEADS, KEYS),
        "prefix": torch.randint(KEYS, (batch,)),
        "documents": (torch.rand(batch, KEYS) < 0.03).cumsum(-1),
    }
    return {name: x.to(device) for name, x in tensors.items()}


def inputs(batch=BATCH, queries=QUERIES, keys=KEYS, **options):
    shapes = [(HEADS, queries, 16), (KEY_HEADS, keys, 16), (KEY_HEADS, keys, 8)]
    tensors = [torch.randn(batch, *shape).to(**options) for shape in shapes]
    return dict(zip(("query", "key", "value"), tensors, strict=True))


def t5_bucket(distance, buckets=16, furthest=64):
    bucket, size = (distance > 0).long() * buckets, distance.abs()
    exact = buckets // 2
    far = torch.log(size.float() / exact) / math.log(furthest / exact) * (buckets - exact)
    far = torch.min(exact + far.long(), torch.full_like(bucket, buckets - 1))
    bucket += torch.where(size < exact, size, far)
    return bucket


def causal(b, h, q, k):
    return q >= k


def neighbours(b, h, q, k):
    """A window of 5 x 5 pixels, which stays within the image."""
    row, column = (q // WIDTH).clamp(2, KEYS // WIDTH - 3), (q % WIDTH).clamp(2, WIDTH - 3)
    return ((row - k // WIDTH).abs() <= 2) & ((column - k % WIDTH).abs() <= 2)


# Each takes the captured tensors, and returns a score function and a mask function.
VARIANTS = {
    "alibi": lambda x: (lambda s, b, h, q, k: s + x["slopes"][h] * (k - q), causal),
    "t5": lambda x: (lambda s, b, h, q, k: s + x["table"][t5_bucket(k - q), h], None),
    "relative": lambda x: (lambda s, b, h, q, k: s + x["relative"][h, q - k + KEYS], None),
    "softcap": lambda x: (lambda s, b, h, q, k: x["cap"] * torch.tanh(s / x["cap"]), None),
    "gates": lambda x: (
        lambda s, b, h, q, k: s * x["gate"][b, h, q] + F.logsigmoid(x["gate"][b, h, k]),
        None,
    ),
    "prefix": lambda x: (None, torchs.or_masks(causal, lambda b, h, q, k: k < x["prefix"][b])),
    "documents": lambda x: (
        None,
        torchs.and_masks(causal, lambda b, h, q, k: x["documents"][b, q] == x["documents"][b, k]),
    ),
    "dilated": lambda x: (None, lambda b, h, q, k: (abs(q - k) <= 24) & ((q - k) % (h + 1) == 0)),
    "neighbourhood": lambda x: (None, neighbours),
}


def logits_of(query, key, score_mod=None, mask_mod=None, scale=None):
    """Calls the functions on whole arrays of positions, which broadcast."""
    wide = torch.promote_types(query.dtype, torch.float32)
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    logits = (query @ key.mT).to(wide) * (scale or query.shape[-1] ** -0.5)
    positions = [
        torch.arange(count, device=query.device).view(-1, *[1] * (3 - axis))
        for axis, count in enumerate(logits.shape)
    ]
    if score_mod:
        logits = score_mod(logits, *positions).to(wide).expand(logits.shape)
    return logits.where(mask_mod(*positions), -torch.inf) if mask_mod else logits


def plain(query, key, value, score_mod=None, mask_mod=None, scale=None):
    """Returns the output and the log-sum-exp. A query that sees no key gives 0 and -inf."""
    logits = logits_of(query, key, score_mod, mask_mod, scale)
    is_fully_masked = (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(is_fully_masked, 0)
    weights = logits.softmax(-1).masked_fill(is_fully_masked, 0).to(value.dtype)
    out = weights @ value.repeat_interleave(query.shape[1] // key.shape[1], 1)
    return out, logits.logsumexp(-1).masked_fill(is_fully_masked[..., 0], -torch.inf)


def ours(query, key, value, score_mod=None, mask_mod=None, **options):
    options |= {"enable_gqa": True, "return_lse": True}
    return flex_attention(query, key, value, score_mod, mask_mod=mask_mod, **options)


@contextlib.contextmanager
def torchs_eager_code():
    """Otherwise torch's function compiles at each call, and warns that it is not compiled."""
    with mock.patch.object(torchs, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True), torch.no_grad():
        yield


def attend_with(attend, variant, tensors, **options):
    return attend(tensors["query"], tensors["key"], tensors["value"], *variant(tensors), **options)


def loss_of(out, lse):
    return out.float().sin().sum() + lse.nan_to_num(neginf=0).cos().sum()


def results(attend, variant, tensors, **options):
    """Returns the output, the log-sum-exp, and the gradient of each float tensor in use."""
    leaves = {n: x.detach().requires_grad_() for n, x in tensors.items() if x.is_floating_point()}
    out, lse = attend_with(attend, variant, tensors | leaves, **options)
    grads = torch.autograd.grad(loss_of(out, lse), list(leaves.values()), allow_unused=True)
    used = {name: x for name, x in zip(leaves, grads, strict=True) if x is not None}
    return {"out": out, "lse": lse.nan_to_num(neginf=-1), **used}


def widened(tensors):
    return {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}


def assert_all_as_accurate(actual, usual, exact, dtype=None):
    assert actual.keys() == exact.keys()
    for name in exact:
        try:
            assert_as_accurate(actual[name], usual[name], exact[name], dtype)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


def assert_right(variant, tensors, attend=ours, oracle=None, **options):
    """`oracle` is the same variant, written so that it broadcasts."""
    actual = results(attend, variant, tensors, **options)
    usual, exact = (results(plain, oracle or variant, x) for x in (tensors, widened(tensors)))
    assert_all_as_accurate(actual, usual, exact, tensors["query"].dtype)
