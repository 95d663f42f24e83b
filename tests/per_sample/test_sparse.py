"""Sparse inputs give the dense result, and are never made dense."""

import sys

import pytest
import torch
from torch import nn

from tests.bridge.support import loop_grads
from tests.per_sample.support import Function, assert_like_the_loop, loss
from tests.support import run_python

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|CSC|invariant)")
LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]


def rows(*shape):
    x = torch.randn(shape) * (torch.rand(shape) < 0.2)
    x[1] = 0
    return x


def checks_its_input(m, x):
    assert x.shape == (1, 40)
    return m.layer(x.float().to(x.device)) if x.layout != torch.strided else m.layer(x)


MODELS = {
    "linear": lambda: nn.Sequential(nn.Linear(40, 6), nn.ReLU(inplace=True), nn.Linear(6, 3)),
    "matmul": lambda: Function(lambda m, x: x @ m.w + m.b, w=(40, 6), b=(6,)),
    "sparse_mm": lambda: Function(lambda m, x: torch.sparse.mm(x, m.w) + m.b, w=(40, 6), b=(6,)),
    "tied_decoder": lambda: Function(
        lambda m, x: m.layer(x).tanh() @ m.layer.weight, layer=nn.Linear(40, 6)
    ),
    "used_twice": lambda: Function(lambda m, x: m.layer(x) * m.layer(x), layer=nn.Linear(40, 6)),
    "checks": lambda: Function(checks_its_input, layer=nn.Linear(40, 6)),
}


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_equal_to_the_dense_result(device, layout, name):
    model, x = MODELS[name]().to(device), rows(5, 40).to(device)
    expected = loop_grads(loss, model, {"x": x})
    for size in (None, 1, 3):
        batch = {"x": x.to_sparse(layout=layout)}
        assert_like_the_loop(loss, model, batch, expected, microbatch_size=size)


def test_several_rows_an_example_and_repeated_entries():
    model, x = MODELS["linear"](), rows(4, 2, 3, 40)
    once = x.to_sparse()
    halves = torch.sparse_coo_tensor(
        once.indices().repeat(1, 2), once.values().repeat(2) / 2, x.shape
    )
    assert_like_the_loop(loss, model, {"x": halves}, loop_grads(loss, model, {"x": x}))


@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=str)
def test_other_uses_get_the_sparse_row_in_the_loop(layout):
    layouts = set()

    def forward(m, x):
        layouts.add(x.layout)
        return m.layer(x * 2)

    model, x = Function(forward, layer=nn.Linear(40, 6)), rows(4, 40)
    expected = loop_grads(loss, model, {"x": x})
    with pytest.warns(UserWarning, match="a sparse input reaches aten.mul"):
        assert_like_the_loop(loss, model, {"x": x.to_sparse(layout=layout)}, expected)
    assert layouts == {torch.strided, layout}


WIDE = """
import torch, torch_bridge
model = torch.nn.Linear(2_000_000, 16)
indices = [torch.arange(256).repeat_interleave(100), torch.randperm(2_000_000)[:25_600]]
x = torch.sparse_coo_tensor(torch.stack(indices), torch.ones(25_600), (256, 2_000_000))
for batch in (x, x.to_sparse_csr()):
    norms = torch_bridge.clipped_grad_sum(lambda m, x: m(x).sum(), model, batch, max_grad_norm=1)[1]
    assert torch.allclose(norms, torch.tensor(16 * 101.0).sqrt())
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(
    sys.platform != "linux" or bool(torch.version.cuda), reason="measures the CPU build"
)
@pytest.mark.slow
def test_a_batch_too_wide_to_be_dense():
    assert int(run_python("-c", WIDE).stdout) * 1024 < 1.5e9
