"""Small models that use a parameter in every way, each with a function that makes its input."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.per_sample.support import Function

B, D, E, V = 5, 24, 20, 30


def floats(*shape):
    return lambda: torch.randn(B, *shape)


def tokens():
    return torch.randint(6, (B, B))  # With repeats and pads, and as many as there are examples.


def tied():
    model = nn.Sequential(nn.Embedding(V, D, padding_idx=0), nn.Tanh(), nn.Linear(D, V))
    model[2].weight = model[0].weight
    return model


def twice():
    block = nn.Sequential(nn.Linear(D, D), nn.LayerNorm(D), nn.Tanh())
    return nn.Sequential(block, block)


def frozen(*names):
    model = nn.Sequential(nn.Linear(D, E), nn.LayerNorm(E), nn.Linear(E, D))
    for name in names:
        model.get_parameter(name).requires_grad_(False)
    return model


def recurrent(m, x):
    state = x[:, 0]
    for step in x.unbind(1):
        state = m.cell(state + step).tanh()
    return state


def held_in_a_list():
    layer = nn.Linear(D, E)
    model = Function(lambda m, x: x @ m.held[0].T, layer=layer)
    model.held = [layer.weight]
    return model


def positions(m, x):
    return x * m.project(m.table(torch.arange(x.shape[1], device=x.device)))


def without_grad(m, x):
    with torch.no_grad():
        target, transposed = m.layer(x * 2), m.layer.weight.T
    return m.layer(x) * target + x @ transposed + F.linear(x, m.layer.weight.detach())


def gains(m, x):
    """Only the first three products run along the last axis, each with a mapped activation."""
    hidden = m.a * m.layer(x) + x[0, 0] * m.a + torch.mul(x, m.b).relu_()
    return hidden + x[..., :1] * m.a + m.a * m.b + m.s * x + m.b * x.double()


def shared_input(m, x):
    """Each layer must see the input as it is then, with or without a gradient."""
    hidden = m.first(x).tanh() * 2
    with torch.no_grad():
        target = m.frozen(hidden)
    outputs = [m.frozen(hidden)]
    hidden += 1
    outputs += [m.frozen(hidden), m.a(hidden), m.b(hidden)]
    return torch.stack(outputs) * target


def layers_with_one_input():
    layers = {name: nn.Linear(D, D) for name in ("first", "frozen", "a", "b")}
    layers["frozen"].requires_grad_(False)
    return Function(shared_input, **layers)


def attention(batch_first):
    def forward(m, x):
        x = x if batch_first else x.transpose(0, 1)
        return m.attention(x, x.cos(), x.sin(), need_weights=False)[0]

    return Function(forward, attention=nn.MultiheadAttention(D, 4, batch_first=batch_first))


# Each case has a model, an input, and the parameters whose gradients must stay factored.
CASES = {
    "linear": (lambda: nn.Linear(D, E), floats(3, D), "weight"),
    "linear_on_vectors": (lambda: nn.Linear(D, E, bias=False), floats(D), "weight"),
    "linear_on_several_strips": (lambda: nn.Linear(460, 470), floats(140, 460), "weight"),
    "linear_on_long_rows": (lambda: nn.Linear(D, E), floats(4, 9, D), ""),
    "in_place_activation": (
        lambda: nn.Sequential(nn.Linear(D, E), nn.ReLU(inplace=True), nn.Linear(E, D)),
        floats(3, D),
        "0.weight 2.weight",
    ),
    "time_first": (
        lambda: Function(lambda m, x: m.layer(x.transpose(0, 1)), layer=nn.Linear(D, E)),
        floats(B, D),
        "layer.weight",
    ),
    "one_vector": (lambda: Function(lambda m, x: x[0] @ m.w, w=(D, E)), floats(D), "w"),
    "transposes": (
        lambda: Function(lambda m, x: (x @ m.w).sin() @ m.w.T @ m.w.t().transpose(0, -1), w=(D, E)),
        floats(2, D),
        "w",
    ),
    "addmm": (
        lambda: Function(lambda m, x: torch.addmm(m.b, x[0], m.w), w=(D, E), b=(E,)),
        floats(3, D),
        "w",
    ),
    "scaled_addmm": (
        lambda: Function(lambda m, x: torch.addmm(m.b, x[0], m.w, alpha=2), w=(D, E), b=(E,)),
        floats(3, D),
        "",
    ),
    "derived_bias": (
        lambda: Function(lambda m, x: F.linear(x, m.w, bias=m.b * x.sum()), w=(E, D), b=(E,)),
        floats(D),
        "w",
    ),
    "weight_on_the_left": (lambda: Function(lambda m, x: m.w @ x.mT, w=(E, D)), floats(3, D), ""),
    "product_of_weights": (
        lambda: Function(lambda m, x: x @ (m.a @ m.b), a=(D, 2), b=(2, E)),
        floats(3, D),
        "",
    ),
    "also_in_a_penalty": (
        lambda: Function(lambda m, x: x @ m.w + m.w.square().mean(), w=(D, E)),
        floats(3, D),
        "",
    ),
    "bare": (
        lambda: Function(lambda m, x: (x + m.a + m.b) * m.s, a=(D,), b=(D,), s=()),
        floats(D),
        "",
    ),
    "applied_twice": (twice, floats(3, D), "0.0.weight"),
    "applied_often": (lambda: Function(recurrent, cell=nn.Linear(D, D)), floats(15, D), ""),
    "tied_module": (tied, tokens, "0.weight"),
    "tied_function": (
        lambda: Function(lambda m, x: F.linear(m.e(x).tanh(), m.e.weight), e=nn.Embedding(V, D)),
        tokens,
        "e.weight",
    ),
    "tied_across_axes": (
        lambda: Function(lambda m, x: F.embedding(x, m.w.T).tanh() @ m.w, w=(D, V)),
        tokens,
        "w",
    ),
    "rows_and_columns": (
        lambda: Function(lambda m, x: F.embedding(x, m.w.T) * F.embedding(x, m.w), w=(D, D)),
        tokens,
        "",
    ),
    "padding": (lambda: nn.Embedding(V, D, padding_idx=0), tokens, "weight"),
    "padding_of_a_derived_table": (
        lambda: Function(lambda m, x: F.embedding(x, m.w * 2, padding_idx=3 - V), w=(V, D)),
        tokens,
        "",
    ),
    "sparse_embedding": (lambda: nn.Embedding(V, D, sparse=True), tokens, "weight"),
    "by_frequency": (lambda: nn.Embedding(V, D, 1, scale_grad_by_freq=True), tokens, ""),
    "broadcast_positions": (
        lambda: Function(positions, table=nn.Embedding(V, E), project=nn.Linear(E, D)),
        floats(B, D),
        "table.weight project.weight",
    ),
    "conv1d": (lambda: nn.Conv1d(6, 40, 3, 2, 1, 2), floats(6, 9), "weight"),
    "conv2d": (lambda: nn.Conv2d(3, 4, (2, 3), (1, 2), (2, 1), (2, 1)), floats(3, 6, 7), ""),
    "patches": (lambda: nn.Conv2d(3, 40, 4, 4, bias=False), floats(3, 8, 8), "weight"),
    "conv3d": (
        lambda: nn.Conv3d(2, 3, 2, padding=1, padding_mode="circular"),
        floats(2, 3, 4, 5),
        "",
    ),
    "conv_on_one_image": (
        lambda: Function(lambda m, x: m.conv(x[0]), conv=nn.Conv2d(3, 4, 2)),
        floats(3, 4, 5),
        "",
    ),
    "other_convolutions": (
        lambda: nn.Sequential(
            nn.Conv2d(4, 6, 3, groups=2),
            nn.GroupNorm(2, 6),
            nn.Conv2d(6, 3, 3, padding="same"),
            nn.BatchNorm2d(3).eval(),
            nn.ConvTranspose2d(3, 2, 2, 2),
        ),
        floats(4, 6, 5),
        "",
    ),
    "norms": (
        lambda: nn.Sequential(nn.LayerNorm((3, D)), nn.LayerNorm(D, bias=False), nn.RMSNorm(D)),
        floats(2, 3, D),
        "",
    ),
    "gains": (
        lambda: Function(gains, layer=nn.Linear(D, D), a=(D,), b=(D,), s=(1,)),
        floats(3, D),
        "layer.weight",
    ),
    "shared_input": (layers_with_one_input, floats(3, D), "a.weight b.weight"),
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(D, E)), floats(D), ""),
    "frozen_layers": (lambda: frozen("0.weight", "0.bias", "1.weight"), floats(3, D), "2.weight"),
    "biases_alone": (lambda: frozen("0.weight", "1.weight", "2.weight"), floats(3, D), ""),
    "held_in_a_list": (held_in_a_list, floats(3, D), "layer.weight"),
    "without_grad": (
        lambda: Function(without_grad, layer=nn.Linear(D, E)),
        floats(D),
        "layer.weight",
    ),
    "attention": (lambda: attention(True), floats(3, D), "attention.out_proj.weight"),
    "time_first_attention": (lambda: attention(False), floats(B, D), ""),
}
