"""The tolerance rule, and the loop over single examples that per-sample gradients must equal."""

import copy

import pytest
import torch

HAS_TORCHSCRIPT = all(hasattr(torch.jit, name) for name in ("trace", "script", "load"))
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")


def assert_as_accurate(ours, plain, exact, dtype=None):
    """Within twice the error of plain torch in the same dtype, plus a rounding floor."""
    assert (ours.shape, ours.dtype) == (plain.shape, plain.dtype)
    rounding = (
        torch.finfo(dtype or ours.dtype).eps
        + 4 * torch.finfo(torch.promote_types(ours.dtype, torch.float32)).eps
    )
    error, plain_error = ((x.double() - exact).abs().max() for x in (ours, plain))
    assert error <= 2 * plain_error + rounding * exact.abs().max()


def loop_grads(loss_fn, model, batch, dtype=torch.float64):
    """Each example's gradients by ordinary autograd."""
    model = copy.deepcopy(model).to(dtype)
    batch = {name: x.to(dtype) if x.is_floating_point() else x for name, x in batch.items()}
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    rows = []
    for i in range(len(next(iter(batch.values())))):
        loss = loss_fn(model, {name: x[i : i + 1] for name, x in batch.items()})
        grads = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
        rows.append([x.to_dense() for x in grads])
    return {
        name: torch.stack(grads)
        for name, grads in zip(parameters, zip(*rows, strict=True), strict=True)
    }


def assert_same_grads(actual, expected):
    """Every parameter's error is a float32 rounding of that example's gradient norm."""
    assert {name: x.shape for name, x in actual.items()} == {
        name: x.shape for name, x in expected.items()
    }
    norms = torch.cat([x.reshape(len(x), -1) for x in expected.values()], dim=1).norm(dim=1)
    assert (norms > 0).all()
    for name, x in expected.items():
        assert ((actual[name] - x).reshape(len(x), -1).norm(dim=1) <= 1e-5 * norms).all(), name
