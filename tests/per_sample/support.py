"""Tiny models, and assertions that compare our results with a loop over single examples."""

import torch

from tests.bridge.support import assert_same_grads, loop_grads
from torch_bridge import clipped_grad_sum, factored_grads, per_sample_grads
from torch_bridge._factors.gradients import Gradients


def norms_of(grads):
    return torch.cat([x.reshape(len(x), -1) for x in grads.values()], dim=1).norm(dim=1)


def length(grads):
    return torch.cat([x.flatten().to(torch.complex128) for x in grads.values()]).norm().item()


def clip_and_sum(grads, bound):
    weights = (bound / norms_of(grads)).clamp(max=1)
    return {name: torch.tensordot(weights.to(x.dtype), x, 1) for name, x in grads.items()}


def assert_clipped_like(found, grads, bound, share=1e-5):
    """Checks norms and sums. `share` is a tolerance, relative to the sum of the clipped norms."""
    norms, expected = norms_of(grads), clip_and_sum(grads, bound)
    torch.testing.assert_close(found.norms.double(), norms, rtol=share, atol=0)
    assert {n: x.shape for n, x in found.grads.items()} == {n: x.shape for n, x in expected.items()}
    error = length({name: found.grads[name] - x for name, x in expected.items()})
    assert error <= share * norms.clamp(max=bound).sum()


def assert_like_the_loop(loss_fn, model, batch, expected=None, **options):
    """Checks `per_sample_grads` and `clipped_grad_sum`, with a bound that clips some examples."""
    expected = expected or loop_grads(loss_fn, model, batch)
    assert_same_grads(per_sample_grads(loss_fn, model, batch, **options), expected)
    bound = norms_of(expected).median().item()
    found = clipped_grad_sum(loss_fn, model, batch, max_grad_norm=bound, **options)
    assert_clipped_like(found, expected, bound)
    return found


def flattened(grads):
    """`[examples, elements]`, with a complex number as two real ones."""
    parts = (torch.view_as_real(x) if x.is_complex() else x for x in grads.values())
    return torch.cat([x.reshape(len(x), -1) for x in parts], dim=1)


def projected(grads, dim, seed=0):
    """The projection of given gradients, from a model whose gradients are dense and equal them."""
    model = torch.nn.Module()
    for name, x in grads.items():
        *path, last = name.split(".")
        module = model
        for part in path:
            module = module._modules.setdefault(part, torch.nn.Module())
        module._parameters[last] = torch.nn.Parameter(torch.zeros_like(x[0]))

    def inner_product(model, batch):
        return sum((p * batch[name].conj()).real.sum() for name, p in model.named_parameters())

    return factored_grads(inner_product, model, grads).project(dim, seed)


def assert_factored_like(found, grads, share=1e-5):
    """Checks every method of `FactoredGrads`. `share` is a tolerance, relative to the norms."""

    def check(result, expected, scale):
        assert result.shape == expected.shape
        assert result.dtype.itemsize >= 4
        assert ((result - expected).abs() <= share * scale).all()

    rows = flattened(grads)
    norms = rows.norm(dim=1)
    check(found.gram(), rows @ rows.T, norms.outer(norms))
    weights = torch.randn_like(norms) * (torch.arange(len(rows), device=rows.device) != 1)
    sums, by_parameter = found.weighted_sum(weights), found.norms(per_parameter=True)
    assert list(sums) == list(by_parameter) == list(grads)
    for name, x in grads.items():
        check(sums[name], torch.tensordot(weights.to(x.dtype), x, 1), weights.abs() @ norms)
        check(by_parameter[name], norms_of({name: x}), norms)
    check(found.norms(), norms, norms)
    direction = {name: torch.randn_like(x[:1]) for name, x in grads.items()}
    dots = found.dot({name: x[0] for name, x in direction.items()})
    check(dots, rows @ flattened(direction)[0], 5 * norms)
    check(found.project(37, seed=3), projected(grads, 37, seed=3), norms[:, None])


class Function(torch.nn.Module):
    """A model from its forward pass and its parts. A tuple is a parameter's shape."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.compute = forward
        for name, x in parts.items():
            is_shape = isinstance(x, tuple)
            setattr(self, name, torch.nn.Parameter(torch.randn(x) * 0.3) if is_shape else x)

    def forward(self, x):
        return self.compute(self, x)


def loss(model, batch):
    return (model(batch["x"]) + 0.3).sin().sum()


def two_layers(forward):
    return Function(forward, first=torch.nn.Linear(4, 6), second=torch.nn.Linear(6, 3))


def plain(m, x):
    return m.second(m.first(x).tanh())


def weighted(model, batch):
    """The gradient of a linear layer is then exactly `g.mT @ x`."""
    return (model(batch["x"]) * batch["g"]).sum()


def text():
    """Padded on the right only: after left padding, eager attention averages an empty row."""
    padding = (torch.arange(7) < torch.tensor([[7], [7], [7], [4], [6], [5], [3]])).long()
    tokens = torch.randint(1, 50, padding.shape) * padding
    return {"input_ids": tokens, "attention_mask": padding, "labels": tokens.flip(0)}


def count_pieces(monkeypatch):
    """Returns a dict that will hold each parameter's number of dense pieces: 0 if factored."""
    pieces, settle = {}, Gradients.settle

    def counted(self):
        settle(self)
        pieces[self.parameter] = len(self.dense)

    monkeypatch.setattr(Gradients, "settle", counted)
    return pieces
