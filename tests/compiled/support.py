import torch
from torch import nn

import torch_bridge
from tests.bridge.support import assert_same_grads


def compiled(loss_fn):
    """A loss that is not compiled raises, so no test passes by falling back."""
    return torch_bridge.compile(loss_fn, backend="eager", fullgraph=True)


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 3))


def fresh_batch(count=4, length=5):
    return {"x": torch.randn(count, length, 4)}


def plain_loop(loss_fn, model, batch):
    """Each example's gradients by ordinary autograd, on this very model."""
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    rows = []
    for i in range(len(batch["x"])):
        example = {n: x[i : i + 1] if torch.is_tensor(x) else x for n, x in batch.items()}
        loss = loss_fn(model, example)
        rows.append(torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True))
    return dict(zip(parameters, map(torch.stack, zip(*rows, strict=True)), strict=True))


def assert_right(loss_fn, model, batch=None, **options):
    """Checks the loss's per-sample gradients against the loop's, and returns them."""
    batch = batch or fresh_batch()
    found = torch_bridge.per_sample_grads(loss_fn, model, batch, **options)
    assert_same_grads(found, plain_loop(loss_fn, model, batch))
    return found


def assert_follows(loss_fn, model, change, python_runs, traces=1):
    """Checks that `change()` alters the gradients, and causes exactly `traces` new traces."""
    loss_fn, batch = compiled(loss_fn), fresh_batch()
    assert_right(loss_fn, model)
    before = assert_right(loss_fn, model, batch)
    assert len(python_runs) == 1
    change()
    after = assert_right(loss_fn, model, batch)
    assert_right(loss_fn, model)
    assert len(python_runs) == 1 + traces
    assert before.keys() != after.keys() or any(not x.equal(after[n]) for n, x in before.items())
