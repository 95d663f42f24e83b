"""A converted model's own calls of torch's flex_attention."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.attention.flex_attention import flex_attention as renamed
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.bridge import flex
from tests.bridge.models import outputs_and_grads
from tests.bridge.support import assert_same_grads, loop_grads
from tests.support import run_python
from torch_bridge import convert, per_sample_grads
from torch_bridge._compat import flex_hook
from torch_bridge._compat.probes import probe

pytestmark = flex.ignores_torchs_own_warnings
LENGTH = 7
BLOCK_MASK = create_block_mask(flex.causal, None, None, LENGTH, LENGTH, "cpu")
COMPILED = torch.compile(renamed, backend="eager", fullgraph=True)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.table = nn.Linear(6, 48), nn.Parameter(torch.randn(2, 2 * LENGTH))

    def score_mod(self, s, b, h, q, k):
        return s + self.table[h, q - k]

    def attend(self, *qkv):
        return flex.plain(*qkv, self.score_mod, flex.causal)[0]

    def forward(self, x):
        return self.attend(*self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4))


class Eager(Plain):
    def attend(self, *qkv):
        return renamed(*qkv, self.score_mod, block_mask=BLOCK_MASK)


class Compiled(Plain):
    def attend(self, *qkv):
        return COMPILED(*qkv, self.score_mod, BLOCK_MASK)


class CompiledWithin(Plain):
    @torch.compile(backend="eager", fullgraph=True)
    def attend(self, *qkv):
        return renamed(*qkv, self.score_mod, BLOCK_MASK)


class Checkpointed(Compiled):
    def attend(self, *qkv):
        return checkpoint(super().attend, *qkv, use_reentrant=False)


def with_its_twin(kind):
    model, twin = kind(), Plain()
    twin.load_state_dict(model.state_dict())
    return model, twin, torch.randn(3, LENGTH, 6)


def loss(model, batch):
    return model(batch["x"]).sin().sum()


@pytest.mark.parametrize("kind", [Eager, Compiled, CompiledWithin, Checkpointed])
def test_it_trains_on_our_kernels_and_has_per_example_gradients(kind, calls):
    model, twin, x = with_its_twin(kind)
    model = copy.deepcopy(convert(model))
    assert_close(outputs_and_grads(model, x), outputs_and_grads(twin, x))
    assert_same_grads(per_sample_grads(loss, model, {"x": x}), loop_grads(loss, twin, {"x": x}))
    assert calls == ["cpu"] * (6 if kind is Checkpointed else 4)


@pytest.mark.parametrize("kind", [Eager, pytest.param(Compiled, marks=pytest.mark.slow)])
def test_a_converted_model_compiles_whole(kind, calls):
    model, twin, x = with_its_twin(kind)
    torch.compiler.reset()
    compiled = torch.compile(convert(model), fullgraph=True, backend="aot_eager")
    assert_close(outputs_and_grads(compiled, x), outputs_and_grads(twin, x))
    assert calls == ["cpu"] * 2


def test_other_callers_still_get_torchs_function(calls):
    signature = inspect.signature(renamed)
    convert(Eager())
    model, twin, x = with_its_twin(Compiled)
    with torch.no_grad():
        assert_close(model(x), twin(x))
    with pytest.raises(NotImplementedError, match="does not support backward on CPU"):
        Eager()(x)
    assert (calls, inspect.signature(renamed)) == ([], signature)


def test_a_release_with_other_arguments_keeps_its_own_attention(monkeypatch):
    monkeypatch.setattr(flex_hook, "flex_attention", lambda query, key, value, sinks: None)
    check = flex_hook.PATCHABLE._check
    monkeypatch.setattr("torch_bridge._convert.api.PATCHABLE", probe("flex_attention")(check))
    with pytest.raises(ValueError, match=r"has changed flex_attention \(it takes .*'sinks'"):
        convert(Eager())


ELSEWHERE = """
import pickle, sys, torch, torch_bridge
from torch.nn.attention.flex_attention import flex_attention
code = flex_attention.__code__
torch_bridge.convert(torch.nn.MultiheadAttention(4, 2))
print(flex_attention.__code__ is code)
pickle.loads(bytes.fromhex(sys.argv[1]))(torch.ones(1, 7, 6)).sum().backward()
"""


@pytest.mark.slow
def test_only_a_model_that_calls_it_hooks_torchs_function_also_when_unpickled():
    assert run_python("-c", ELSEWHERE, pickle.dumps(convert(Eager())).hex()).stdout == "True\n"
