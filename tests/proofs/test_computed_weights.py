"""Random computations of a weight from parameters, and then a layer, against a plain loop."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.proofs.trials import InvalidTrialError, check_model, weighted_sum

P, Q = 12, 16
# `w` is the weight so far, `axes` some of its axes, and `small` a parameter that broadcasts along
# those. `m.other` has the shape of `w`, and `x` is the example.
STEPS = [
    "w * small",
    "small.exp() * w",
    "w / (2 + small.square())",
    "w + small",
    "w - small * 2",
    "small - w",
    "w * small.detach()",
    "w * 0.7 + 0.1",
    "w * m.mask",
    "w * m.other",
    "w + m.other",
    "w + 0.5 * (m.up @ m.down).view(w.shape)",
    "w - w.mean(axes, keepdim=True)",
    "w - w.sum(dim=axes, keepdim=True) / 20",
    "w / (w.std(axes, keepdim=True) + 0.1)",
    "w * torch.rsqrt(torch.var(w, axes, False, True) + 0.1)",
    "(w - (s := torch.var_mean(w, axes, keepdim=True, correction=0))[1]) / (s[0] + 0.1).sqrt()",
    "(w - (s := torch.std_mean(w, dim=axes, keepdim=True))[1]) / s[0]",
    "w / w.norm(2, axes, True)",
    "w / w.norm(1, axes, True)",
    "w / torch.norm(w)",
    "w / torch.linalg.norm(w, dim=axes[0], keepdim=True)",
    "w / torch.linalg.vector_norm(w, ord=2, dim=axes, keepdim=True)",
    "w * (w.pow(2).sum(axes, keepdim=True) + 0.1).rsqrt()",
    "w / (w * w).mean(axes, keepdim=True).sqrt()",
    "w + w.square() / 4",
    "F.normalize(w, dim=axes)",
    "F.normalize(w, eps=30.0)",
    "F.normalize(w.flatten(1).T, dim=len(axes) % 2).T.reshape(w.shape)",
    "torch._weight_norm(w, m.rows.view(-1, *[1] * (w.ndim - 1)), 0)",
    "torch._weight_norm(w, m.rows[0], -1)",
    "torch._weight_norm(w, w[:1].detach().norm(2, (0, *range(2, w.ndim)), True), 1)",
    "F.batch_norm(w.reshape(1, P, -1), None, None, training=True, momentum=0.0).reshape_as(w)",
    "F.batch_norm(w.reshape(1, P, -1), None, None, m.rows * 2, m.rows, True).view_as(w)",
    "F.batch_norm(w.flatten(1), None, None, training=True).view(w.shape)",
    "F.layer_norm(w, w.shape[1:])",
    "F.layer_norm(w, w.shape[-1:])",
    "w / (2 + torch.dot(m.rows.detach(), torch.mv(w.flatten(1), m.vector).to(m.rows)).abs())",
    "w * (w.flatten(1).t() @ m.mask.flatten(1)[:, 0]).sum().cos()",
    "(w.reshape(Q, P) * m.rows).view(w.shape)",
    "w.double().mul(2).to(w.dtype)",
    "w.type_as(x).clone().contiguous()",
    "w.flatten(1).t().contiguous().t().reshape(w.shape)",
    "w.tanh()",
    "F.softplus(w, 2) - w.abs() ** 1.5",
    "w.clamp(-0.3, max=0.6).exp() + torch.sigmoid(w.relu())",
    "w.clamp(min=small - 1)",
    "w.sin()",
    "w.flip(0) + w",
    "w + (w.round() - w).detach() * 0",
    "torch.cat([w[:5], w[5:] * 2])",
    # The rest make the weight differ by example.
    "w * x.mean()",
    "(w * 2).mul_(x.mean())",
    "w * (small + 1).mul_(x.mean())",
    "[s := small + 1, s.view(-1).data.add_(x.mean()), w * s][-1]",
    "[s := w.sum(axes, keepdim=True), s.add_(x.mean()), w * s][-1]",
    "[v := w * 2, v[0].add_(x.mean()), v][-1]",
    "[v := w * 2, u := v.flatten(), v.add_(x.mean()), u.view(w.shape)][-1]",
    "[v := w * 2, F.dropout(v, 0.5, False).add_(x.mean()), v][-1]",
]
LAYERS = {
    2: [
        "F.linear(x, w)",
        "F.linear(x, w, m.rows * 2)",
        "x @ w.T",
        "x[..., :P] @ w",
        "F.linear(x, w, m.rows).sin() @ w",
        "x * w[0]",
        "torch.einsum('...q,pq->...p', x, w)",
    ],
    3: [
        "F.conv1d(x.view(1, 4, -1), w, m.rows, 4)",
        "F.conv1d(x.view(1, 4, -1), w, -m.rows, 4)",
        "F.conv1d(x.view(1, 8, -1).repeat(1, 1, 2), w, groups=2)",
    ],
    4: ["F.conv2d(x.view(1, 4, 2, -1), w, stride=2)", "F.linear(x, w.flatten(1))"],
}
SHAPES = {2: (P, Q), 3: (P, 4, 4), 4: (P, 4, 2, 2)}


class Program(nn.Module):
    def __init__(self, rng, first):
        super().__init__()
        shape = SHAPES[rank := rng.choice([2, 2, 3, 4])]
        choices = [tuple(range(1, rank))] * 4 + [
            (0,),
            (0, *range(2, rank)),
            tuple(range(rank)),
            (1,),
        ]
        self.steps = [
            (x, rng.choice(choices)) for x in (first, *rng.choices(STEPS, k=rng.randrange(3)))
        ]
        rng.shuffle(self.steps)
        self.layer, self.rows_of_x = rng.choice(LAYERS[rank]), rng.choice([1, 2, 9])
        self.checkpointed = rng.choice([None, None, None, "all", "layer", "weight"])
        self.repeats, self.has_penalty = rng.choice([1, 1, 1, 2]), rng.random() < 0.15
        self.smalls = nn.ParameterList(
            torch.rand([1 if axis in axes else n for axis, n in enumerate(shape)]) + 0.5
            for _, axes in self.steps
        )
        shapes = {
            "w": shape,
            "other": shape,
            "rows": (P,),
            "up": (P, 2),
            "down": (2, Q),
            "gain": (Q,),
        }
        for name, size in shapes.items():
            setattr(self, name, nn.Parameter(torch.randn(size) / 2 + 0.1))
        if rank == 4 and rng.random() < 0.3:
            self.w.data = self.w.data.contiguous(memory_format=torch.channels_last)
        self.register_buffer("mask", (torch.rand(shape) < 0.7).float())
        self.register_buffer("vector", torch.randn(Q))
        for p in self.parameters():
            p.requires_grad = p is self.gain or rng.random() < 0.85

    def extra_repr(self):
        frozen = [name for name, p in self.named_parameters() if not p.requires_grad]
        return repr(
            {k: x for k, x in vars(self).items() if k[0] != "_"}
            | {"frozen": frozen, "strides": self.w.stride()}
        )

    def _part(self, name, function, *args):
        if self.checkpointed == name:
            return checkpoint(function, *args, use_reentrant=False)
        return function(*args)

    def _evaluate(self, source, **names):
        return eval(source, names | {"m": self, "torch": torch, "F": nn.functional, "P": P, "Q": Q})

    def _weight(self, x):
        w = self.w
        for (source, axes), small in zip(self.steps, self.smalls, strict=True):
            w = self._evaluate(source, w=w, x=x, axes=axes, small=small)
        return w

    def _once(self, x):
        w = self._part("weight", self._weight, x)
        out = self._part("layer", lambda x: self._evaluate(self.layer, w=w, x=x), x)
        return weighted_sum(out.div(4).sin()) + (weighted_sum(w) if self.has_penalty else 0)

    def forward(self, batch):
        inputs = [batch["x"] * self.gain + i for i in range(self.repeats)]
        return sum(self._part("all", self._once, x) for x in inputs), None


@pytest.mark.parametrize("part", range(4))
def test_a_computed_weight_equals_the_loop_and_keeps_the_examples_apart(part, rng, exhaustive):
    firsts, under_vmap = STEPS[part::4] * (40 if exhaustive else 1), 0
    for first in firsts:
        model = Program(rng, first)
        batch = {"x": torch.randn(rng.choice([2, 3, 4, P]), model.rows_of_x, Q)}
        try:
            under_vmap += not check_model(model, batch, rng).why_loop
        except InvalidTrialError:
            continue
    assert under_vmap > 0.7 * len(firsts)
