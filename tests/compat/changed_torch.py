"""Deletes or corrupts a private name of torch's, imports the bridge, and runs typical uses.

Its argument is a JSON list of changes. Each runs in a forked process, so torch is imported only
once.
"""

import copy
import json
import multiprocessing
import pkgutil
import sys
import warnings

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import jaxattn  # noqa: F401

X = torch.linspace(-1, 2, 3 * 2 * 4).view(3, 2, 4).sin()
OF_COMPILE = ("_AutoDispatch", "_disable_current_modes", "_hooks_with_kwargs", "frame_callback")


def attention_grads(attend):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(attend(x, 2 * x, x).sin().sum(), x)


def mapped_attention_grads(attend):
    return torch.vmap(torch.func.grad(lambda x: attend(x, 2 * x, x).sin().sum()))(X[:, None])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        x = self.first(x)[:, None]
        return self.second(F.scaled_dot_product_attention(x, x, x)).sin()


MODEL = Model()


def loss(model, x):
    return model(x).sum()


def checkpointed_loss(model, x, use_reentrant=False):
    return checkpoint(model, x + 0 * model.first.bias, use_reentrant=use_reentrant).sum()


def loop():
    rows = [torch.autograd.grad(loss(MODEL, x[None]), list(MODEL.parameters())) for x in X]
    return [torch.stack(x) for x in zip(*rows, strict=True)]


EXPECTED = (
    attention_grads(F.scaled_dot_product_attention),
    mapped_attention_grads(lambda q, k, v: (q @ k.mT / 2).softmax(-1) @ v),
    loop(),
)


def attention(bridge):
    torch.testing.assert_close(attention_grads(bridge.scaled_dot_product_attention), EXPECTED[0])
    found = mapped_attention_grads(bridge.scaled_dot_product_attention)
    torch.testing.assert_close(found, EXPECTED[1])


def convert(bridge):
    model = bridge.convert(copy.deepcopy(MODEL))
    grads = torch.autograd.grad(checkpointed_loss(model, X), list(model.parameters()))
    torch.testing.assert_close(list(grads), [x.sum(0) for x in EXPECTED[2]])


def gradients(bridge, loss_fn=loss):
    model = copy.deepcopy(MODEL)  # Each model triggers a warning only once.
    found = bridge.per_sample_grads(loss_fn, model, X)
    torch.testing.assert_close(list(found.values()), EXPECTED[2])
    sums = bridge.clipped_grad_sum(loss_fn, model, X, max_grad_norm=1e3, microbatch_size=2).grads
    torch.testing.assert_close(list(sums.values()), [x.sum(0) for x in EXPECTED[2]])


def checkpoints(bridge):
    gradients(bridge, checkpointed_loss)


def reentrant(bridge):
    gradients(bridge, lambda model, x: checkpointed_loss(model, x, use_reentrant=True))


def compiled(bridge):
    gradients(bridge, bridge.compile(loss, backend="eager"))


def guard(bridge):
    """A parameter write that happens only during recomputation must be refused, and not persist."""

    def writing(model, x):
        def block(y):
            if runs.pop():
                model.first.bias.data.add_(1)
            return model(y)

        runs = [True, False]
        return checkpoint(block, x, use_reentrant=False).sum()

    model = copy.deepcopy(MODEL)
    try:
        bridge.per_sample_grads(writing, model, X)
    except ValueError as error:
        if "changes the parameter first.bias" not in str(error):
            raise
    else:
        raise AssertionError("the write was not refused")
    finally:
        torch.testing.assert_close(model.state_dict(), MODEL.state_dict(), rtol=0, atol=0)


def outcome_of(use, bridge):
    version = f"torch {torch.__version__} has changed"
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            use(bridge)
        except Exception as error:
            return "error" if version in str(error) else repr(error)
    messages = [str(x.message) for x in caught]
    if messages and all("one example at a time" in x and version in x for x in messages):
        return "loop"
    if messages and all("not compiled" in x and version in x for x in messages):
        return "not compiled"
    return "; ".join(messages) or "right"


def outcomes(change):
    path, replacement = change
    if path:
        owner, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(owner)
        if replacement is None:
            delattr(owner, name)
        else:
            setattr(owner, name, eval(replacement, {"torch": torch, "old": getattr(owner, name)}))
    import torch_bridge

    uses = (attention, convert, gradients, checkpoints, reentrant, guard)
    uses += (compiled,) if not path or any(x in path for x in OF_COMPILE) else ()
    return {use.__name__: outcome_of(use, torch_bridge) for use in uses}


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(pool.map(outcomes, json.loads(sys.argv[1]), chunksize=1)))
