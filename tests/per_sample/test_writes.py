"""No write from within a loss outlasts the call, and one that changes nothing is allowed."""

import collections
import copy

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.bridge.support import loop_grads, needs_torchscript
from tests.per_sample.support import assert_like_the_loop, loss, plain, two_layers
from torch_bridge import convert, per_sample_grads

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
REFUSAL = r"the loss changes the parameter second\.weight in place"


def scripted_copy(p: torch.Tensor, x: torch.Tensor):
    p.data[0].copy_(x)


def through_numpy(p, x):
    np.asarray(p.detach())[0] = x.numpy()


# `p` is [3, 6], and `x` is six numbers that depend on the example.
WRITES = {
    "method": lambda p, x: p.add_(x.sum()),
    "decay": lambda p, x: p.data.mul_(0.9),
    "operator": lambda p, x: p.detach().__iadd__(1),
    "other_operator": lambda p, x: p.data.__imod__(0.01),
    "item": lambda p, x: p.data.__setitem__(0, x.sum()),
    "row": lambda p, x: p[0].copy_(x),
    "row_of_data": lambda p, x: p.data[0].copy_(x),
    "view_of_views": lambda p, x: p.data.T.unbind(1)[1].view(2, 3).copy_(x.view(2, 3)),
    "other_dtype": lambda p, x: p.data.view(torch.int32).add_(1),
    "out": lambda p, x: torch.mul(x, 2, out=p.data[0]),
    "constant_out": lambda p, x: torch.cat([torch.ones(3)] * 2, out=p.data[0]),
    "second_out": lambda p, x: torch.aminmax(x[None], dim=0, out=(torch.empty(6), p.data[0])),
    "foreach": lambda p, x: torch._foreach_add_([torch.ones(6), p.data[0]], [x, x]),
    "flag": lambda p, x: F.relu(p.data, inplace=True),
    "init": lambda p, x: nn.init.normal_(tensor=p),
    "aten": lambda p, x: torch.ops.aten.index_add_(p, 0, torch.tensor([1]), x[None]),
    "max_norm": lambda p, x: F.embedding(torch.tensor([0]), p, max_norm=1e-3),
    "assignment": lambda p, x: setattr(p, "data", p.data * x.sum()),
    "constant_assignment": lambda p, x: setattr(p, "data", p.data * 2),
    "set": lambda p, x: p.set_(torch.ones(3, 6)),
    "strides": lambda p, x: p.as_strided_((3, 6), (1, 3)),
    "storage": lambda p, x: p.untyped_storage().fill_(0),
    "apply": lambda p, x: p.data.apply_(abs),
    "numpy": through_numpy,
    "statistics": lambda p, x: F.batch_norm(
        torch.stack([x, x * x]), p.data[0], p.data[1], training=True
    ),
    "torchscript": lambda p, x: torch.jit.script(scripted_copy)(p, x),
}


def writing(write, in_a_loop=False):
    def forward(m, x):
        if in_a_loop:
            m.first(x).register_hook(lambda grad: grad)
        with torch.no_grad():
            write(m.second.weight, m.first(x)[0])
        return plain(m, x)

    return two_layers(forward)


def assert_refused(model, examples):
    before, address = copy.deepcopy(model.state_dict()), model.second.weight.data_ptr()
    with pytest.raises(ValueError, match=REFUSAL):
        per_sample_grads(loss, model, {"x": torch.randn(examples, 4)})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, check_stride=True)
    assert model.second.weight.data_ptr() == address


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[needs_torchscript] * (x == "torchscript")) for x in WRITES]
)
@pytest.mark.parametrize(
    ("examples", "trained", "in_a_loop"), [(1, True, False), (3, False, False), (3, True, True)]
)
def test_a_write_is_refused_and_leaves_no_trace(name, examples, trained, in_a_loop):
    model = writing(WRITES[name], in_a_loop)
    model.second.weight.requires_grad = trained
    assert_refused(model, examples)


def test_a_view_that_was_made_before_the_call():
    model = writing(lambda p, x: row.zero_())
    row = model.second.weight.data[0]
    assert_refused(model, 3)


def test_a_parameter_that_is_swapped():
    def swap(p, x):
        torch.utils.swap_tensors(p, nn.Parameter(torch.ones(3, 6), False))

    model = writing(swap)
    model.second.weight.requires_grad = False
    assert_refused(model, 3)


@pytest.mark.filterwarnings("ignore:.*one example at a time")
def test_buffers_and_containers_keep_no_data_whatever_the_way_to_them():
    def forward(m, x):
        m.aliases[0].copy_(x[0])
        m.learned.data.copy_(x[0])
        m.table["mean"].numpy()[:] = x[0].numpy()
        m.recent.append(x)
        m.counts["calls"] += 1
        return plain(m, x)

    model = two_layers(forward)
    model.register_buffer("code", torch.zeros(4))
    model.register_buffer("learned", torch.zeros(4, requires_grad=True))
    model.aliases, model.table = [model.code], {"mean": torch.zeros(4)}
    model.recent, model.counts = collections.deque(), collections.Counter(calls=3)
    per_sample_grads(loss, model, {"x": torch.randn(3, 4)})
    assert not torch.cat([model.code, model.learned, model.table["mean"]]).any()
    assert (list(model.recent), model.counts) == ([], {"calls": 3})


@pytest.mark.parametrize("write", [scripted_copy, lambda p, x: setattr(p, "data", p.data * x)])
def test_a_write_in_the_backward_pass(write):
    def forward(m, x):
        hidden = m.first(x)
        hidden.register_hook(lambda grad: write(m.second.weight, grad[0]))
        return m.second(hidden)

    assert_refused(two_layers(forward), 3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_write_that_only_a_recomputation_makes(reentrant):
    def forward(m, x):
        runs = []

        def block(hidden):
            if runs:
                m.second.weight.data.zero_()
            runs.append(1)
            return m.second(hidden.tanh())

        return checkpoint(block, m.first(x), use_reentrant=reentrant)

    assert_refused(two_layers(forward), 3)


def test_the_write_is_refused_before_it_lands():
    def write(p, x):
        try:
            p.data[0].copy_(x)
        finally:
            seen.append(p.detach().clone())

    model, seen = writing(write), []
    assert_refused(model, 3)
    assert torch.equal(seen[-1], model.second.weight)


HARMLESS = {
    "clamp": lambda m: m.second.weight.data.clamp_(-9, 9),
    "to": lambda m: m.to(m.second.weight.dtype),
    "same_data": lambda m: setattr(m.second.weight, "data", m.second.weight.data.clone()),
    "view_of_a_view": lambda m: m.second.weight.detach().t_().unsqueeze_(0),
    "copy": lambda m: m.second.weight.detach().clone().zero_(),
    "numpy": lambda m: m.second.weight.detach().numpy().sum(),
}


@pytest.mark.filterwarnings("ignore:.*it sets a gradient hook")
@pytest.mark.parametrize(("name", "in_a_loop"), [(n, x) for n in HARMLESS for x in (False, True)])
def test_a_write_that_changes_nothing(name, in_a_loop):
    def forward(m, x):
        if in_a_loop or name == "numpy":
            m.first(x).register_hook(lambda grad: grad)
        HARMLESS[name](m)
        return plain(m, x)

    model = two_layers(forward)
    before = copy.deepcopy(model.state_dict())
    assert_like_the_loop(loss, model, {"x": torch.randn(3, 4)})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*one example at a time", "ignore:There is a performance drop")
def test_lora_on_all_linear_layers_of_mixtral():
    def model_loss(model, batch):
        return model(**batch).loss

    sizes = {"hidden_size": 16, "intermediate_size": 8, "vocab_size": 20, "num_local_experts": 3}
    config = transformers.MixtralConfig(
        num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2, **sizes
    )
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(transformers.MixtralForCausalLM(config), lora)
    tokens, before = torch.randint(20, (3, 6)), copy.deepcopy(model.state_dict())
    batch = {"input_ids": tokens, "labels": tokens}
    expected = {
        n: x.double() for n, x in loop_grads(model_loss, model, batch, torch.float32).items()
    }
    assert_like_the_loop(model_loss, convert(model), batch, expected)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
