"""What CUDA's dispatcher and autocast do with the table's calls, seen on fake tensors.

No kernel runs, and no backward pass: torch cannot start one without a device.
"""

import contextlib
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree

from tests.proofs import samples
from tests.proofs.test_table import DETERMINISTIC
from tests.proofs.trials import assert_close, by_plain_loop
from tests.support import run_python
from torch_bridge import per_sample_grads
from torch_bridge._compat import functorch
from torch_bridge._per_sample.vmap.calls import name_of
from torch_bridge._per_sample.vmap.table import TABLE, Entry, Result

EXAMPLES = 3


def dtypes_of(result):
    return [x.dtype for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]


@contextlib.contextmanager
def fake_cuda_autocast():
    """`torch.autocast` would turn itself off without a GPU."""
    with torch.no_grad(), FakeTensorMode(), warnings.catch_warnings(action="ignore"):
        torch.set_autocast_enabled("cuda", True)
        try:
            yield
        finally:
            torch.set_autocast_enabled("cuda", False)


def by_its_entry(call):
    """Runs a call as the mode does, with all of its operands mapped."""
    depth = functorch.transform_depth()
    examples = [x.expand(EXAMPLES, *x.shape).clone() for x in call.tensors()]
    try:
        level = functorch.start_vmap(EXAMPLES)
        func, args, kwargs = call.on([functorch.wrap(x, level) for x in examples])
        rule = TABLE[func].rule
        return rule(func, *args, **kwargs) if rule else func(*args, **kwargs)
    finally:
        functorch.unwind_to(depth)


def compare_dtypes(func, rng, count):
    """Compares a function's result dtypes with and without vmap, and returns how many calls ran."""
    calls, compared = samples.calls_for(func, torch.float32), 0
    for call in rng.sample(calls, min(len(calls), count)):
        for first, others in itertools.product((torch.float16, torch.float32), repeat=2):
            dtypes = itertools.chain([first], itertools.repeat(others))
            pairs = zip(call.tensors(), dtypes, strict=False)
            forms = [(x.shape, y if x.is_floating_point() else x.dtype) for x, y in pairs]
            with fake_cuda_autocast():
                fake = call.on([torch.empty(x, dtype=y, device="cuda") for x, y in forms])
                try:
                    expected, found = fake(), by_its_entry(fake)
                except Exception:  # It needs values, is refused, or takes the slow path.
                    continue
            if found is not NotImplemented:
                assert dtypes_of(found) == dtypes_of(expected), fake
                compared += 1
    return compared


@pytest.mark.parametrize("part", range(8))
def test_an_entry_gives_the_loops_dtypes_under_cudas_autocast(part, rng, exhaustive):
    funcs = [func for func in DETERMINISTIC if not TABLE[func].takes_runner][part::8]
    counts = [compare_dtypes(func, rng, 12 if exhaustive else 2) for func in funcs]
    assert sum(map(bool, counts)) > 0.6 * len(funcs)


@pytest.mark.parametrize("func", [F.softmax, F.log_softmax, F.group_norm], ids=name_of)
def test_the_comparison_finds_what_plain_vmap_leaves_in_16_bits(func, rng, monkeypatch):
    assert compare_dtypes(func, rng, 20)
    monkeypatch.setitem(TABLE, func, Entry(Result.NEW))
    with pytest.raises(AssertionError, match="float16"):
        compare_dtypes(func, rng, 20)


@pytest.mark.skipif(not torch.version.cuda, reason="only a CUDA build can record such gradients")
def test_cudas_attention_kernels_are_told_to_save_for_the_backward_pass():
    """Otherwise cuDNN saves no log-sum-exp, and leaves the gradients uninitialised."""
    printed = run_python("-m", "tests.proofs.attention_flags").stdout.splitlines()
    assert printed == [
        f"{call}: _scaled_dot_product_{kernel}_attention, compute_log_sumexp=True"
        for kernel in ("efficient", "cudnn")
        for call in ("function", "grouped heads", "module")
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("func", [F.cross_entropy, F.softmax, F.group_norm], ids=name_of)
def test_gradients_under_autocast_on_a_gpu(func):
    def loss_fn(model, batch):
        with torch.autocast("cuda", torch.bfloat16):
            second = {F.cross_entropy: batch["y"], F.softmax: -1, F.group_norm: 2}[func]
            return func(model(batch["x"]), second).sin().sum(), None

    model = torch.nn.Linear(8, 8).cuda()
    batch = {"x": 4 * torch.randn(3, 8).cuda(), "y": torch.arange(3).cuda()}
    found = per_sample_grads(lambda *x: loss_fn(*x)[0], model, batch)
    for name, x in by_plain_loop(loss_fn, model, batch).grads.items():
        assert_close(found[name], x, 2**-5, name)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "EFFICIENT_ATTENTION", "FLASH_ATTENTION"])
def test_unconverted_attention_on_a_gpu(backend):
    def loss_fn(model, batch):
        x = batch["x"]
        return model(x, x, x, need_weights=False)[0].float().sin().sum(), None

    model = torch.nn.MultiheadAttention(128, 2, batch_first=True).cuda().half()
    batch = {"x": torch.randn(3, 64, 128).cuda().half()}
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
        try:
            expected = by_plain_loop(loss_fn, model, batch).grads
        except RuntimeError as error:
            pytest.skip(f"this GPU cannot run {backend}: {error}")
        found = per_sample_grads(lambda *x: loss_fn(*x)[0], model, batch)
    for name, x in expected.items():
        assert_close(found[name], x, 2**-6, name)
