"""Finite differences decide between the two routes, and a mismatch names its cause."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.bridge.models import MODELS, model_loss
from tests.per_sample.faults import scale_our_gradient, spoil_the_loop
from tests.per_sample.support import Function, loss, plain, text, two_layers
from tests.per_sample.test_quantised import METHODS, quantised
from torch_bridge import convert, verify
from torch_bridge._convert import band
from torch_bridge._factors import norms
from torch_bridge._factors.clipping import ClippingAccumulator
from torch_bridge._factors.gradients import Gradients
from torch_bridge._per_sample import loop
from torch_bridge._per_sample.verify import displacement, verification
from torch_bridge._per_sample.verify.trial import Trial

BATCH = {"x": torch.linspace(-2, 1, 24).sin().view(6, 4)}


def assert_the_loop_is_overruled(loss_fn, model, batch, words=""):
    before = [x.clone() for x in model.state_dict().values()]
    found = verify(loss_fn, model, batch)
    assert found.error <= found.tolerance
    assert "note: the plain loop is wrong for this model, and finite differences agree" in str(
        found
    )
    assert words in found.notes[0]
    torch.testing.assert_close(list(model.state_dict().values()), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bert", torch.float32), ("gpt2", torch.float16), ("llama", torch.bfloat16)],
)
def test_a_transformer_overrules_a_wrong_loop(monkeypatch, name, dtype):
    model = convert(MODELS[name]().to(dtype).train())
    embedding = next(name for name, _ in model.named_parameters())
    spoil_the_loop(monkeypatch, embedding)
    assert_the_loop_is_overruled(model_loss, model, text(), embedding)


def straight_through(m, x):
    hidden = m.first(x)
    return m.second(hidden + (hidden.round() - hidden).detach())


def with_a_teacher(m, x):
    with torch.no_grad():
        target = plain(m, x.flip(1))
    return plain(m, x) - target


def under_autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return plain(m, x).float()


def writing(m, x):
    hidden = torch.zeros(len(x), 6)
    hidden[:, 1:] += m.first(x.mul_(2))[:, 1:].relu_()
    return m.second(hidden)


FORWARDS = {
    "plain": plain,
    "straight-through": straight_through,
    "teacher": with_a_teacher,
    "autocast": under_autocast,
    "writes": writing,
    "checkpoint": lambda m, x: checkpoint(plain, m, x, use_reentrant=False),
    "dropout": lambda m, x: F.dropout(plain(m, x), 0.5),
    "complex": lambda m, x: m.second(torch.fft.fft(m.first(x)).abs()),
}


@pytest.mark.parametrize("kind", FORWARDS)
def test_a_wrong_loop_is_overruled(monkeypatch, kind):
    spoil_the_loop(monkeypatch)
    assert_the_loop_is_overruled(loss, two_layers(FORWARDS[kind]), BATCH, "4 of 4 parameters")


@pytest.mark.parametrize("kind", FORWARDS)
def test_a_right_loop_is_upheld(monkeypatch, kind):
    model = two_layers(FORWARDS[kind])
    scale_our_gradient(monkeypatch, model.first.weight, lambda: 1.5)
    with pytest.raises(RuntimeError, match="Finite differences agree with the loop") as caught:
        verify(loss, model, BATCH)
    caught.match(r"The gradient of first\.weight differs.*The cause is the vectorisation")
    assert "convert=False" not in str(caught.value)


def test_a_wrong_loop_does_not_hide_a_smaller_fault_of_ours(monkeypatch):
    model = two_layers(plain)
    spoil_the_loop(monkeypatch)
    scale_our_gradient(monkeypatch, model.second.weight, lambda: 1.02)
    with pytest.raises(RuntimeError, match="Finite differences confirm neither side"):
        verify(loss, model, BATCH)


@pytest.fixture
def lost_in_our_route(monkeypatch):
    """Makes a model with a step between its layers that only the loop runs."""

    def visit(*arguments, run=Trial._visit):
        is_ours.append(True)
        try:
            return run(*arguments)
        finally:
            is_ours.clear()

    def model_with(step):
        return two_layers(lambda m, x: m.second(m.first(x) if is_ours else step(m.first(x))))

    is_ours = []
    monkeypatch.setattr(Trial, "_visit", visit)
    return model_with


def test_a_route_that_ignores_detach_is_reported(lost_in_our_route):
    """Plain finite differences would agree with it."""
    model = lost_in_our_route(lambda x: (x + x.detach()) / 2)
    with pytest.raises(RuntimeError, match="Finite differences agree with the loop") as caught:
        verify(loss, model, BATCH)
    caught.match(r"2 of 4 parameters differ, .* first\.bias last, in a layer of type Linear")


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda x: x.clone())
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, grad: -grad)


class WrongForOne(Reverse):
    backward = staticmethod(lambda _, grad: -grad if len(grad) == 1 else grad)


def test_a_custom_backward_pass_is_not_overruled(lost_in_our_route):
    model = lost_in_our_route(Reverse.apply)
    with pytest.raises(RuntimeError, match="Reverse may change the gradient on purpose"):
        verify(loss, model, BATCH)


def test_a_backward_pass_that_is_wrong_only_for_one_example_is_overruled(lost_in_our_route):
    model = lost_in_our_route(WrongForOne.apply)
    assert_the_loop_is_overruled(loss, model, BATCH, "reaches first.bias last")


def test_a_class_token_behind_a_frozen_batch_norm():
    def forward(m, x):
        patches = m.norm(m.conv(x)).flatten(2).transpose(1, 2)
        return m.head(torch.cat([m.token.expand(len(x), 1, 5), patches], 1).tanh())

    layers = {"conv": nn.Conv2d(3, 5, 3), "norm": nn.BatchNorm2d(5).eval(), "head": nn.Linear(5, 2)}
    found = verify(loss, Function(forward, token=(5,), **layers), {"x": torch.randn(4, 3, 6, 6)})
    assert found.error < 1e-4


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_failure_within_the_differences_changes_nothing_and_passes_nothing(monkeypatch, error):
    def failing(self, *arguments, call=displacement.Displaced.__torch_function__):
        if self.moved:
            raise error
        return call(self, *arguments)

    model = convert(MODELS["bert"]().train())
    before = copy.deepcopy(model.state_dict())
    spoil_the_loop(monkeypatch)
    monkeypatch.setattr(displacement.Displaced, "__torch_function__", failing)
    with pytest.raises(error if error is KeyboardInterrupt else RuntimeError) as caught:
        verify(model_loss, model, text())
    assert error is KeyboardInterrupt or "differ from those of a plain loop" in str(caught.value)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.config._attn_implementation == "jaxattn"
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_a_fault_in_a_converted_models_layer_does_not_blame_attention(monkeypatch):
    model = convert(MODELS["llama"]())
    scale_our_gradient(monkeypatch, model.model.layers[0].mlp.up_proj.weight, lambda: 1.1)
    with pytest.raises(RuntimeError, match=r"layers\.0\.mlp\.up_proj\.weight differs") as caught:
        verify(model_loss, model, text())
    caught.match("The cause is the vectorisation")
    assert "convert=False" not in str(caught.value)


def test_attention_that_leaves_its_gradient_uninitialised_is_named(monkeypatch):
    def spoilt(query, *arguments, attend=band.attention, **options):
        nothing = (query - query.detach()).abs().sqrt()  # Zero, with a gradient of NaN.
        return attend(query + nothing, *arguments, **options)

    model = convert(MODELS["llama"]())
    monkeypatch.setattr(band, "attention", spoilt)
    with pytest.raises(RuntimeError, match=r"not finite.*q_proj.*fused attention.*convert=False"):
        verify(model_loss, model, text())


def test_a_fault_between_examples_advises_microbatches_of_one(monkeypatch):
    def mixed(self, left, right, add=Gradients.add_product):
        add(self, left.roll(1, 0), right)

    monkeypatch.setattr(Gradients, "add_product", mixed)
    with pytest.raises(RuntimeError, match=r"vectorisation.*They agree with microbatch_size=1"):
        verify(loss, two_layers(plain), BATCH)


def test_a_wrong_sum_blames_the_clipping(monkeypatch):
    def wrong(self, result=ClippingAccumulator.result):
        return {n: x * (1.1 if n == "second.bias" else 1) for n, x in result(self).items()}

    monkeypatch.setattr(ClippingAccumulator, "result", wrong)
    with pytest.raises(RuntimeError, match=r"The cause is the clipping.* for second\.bias\."):
        verify(loss, two_layers(plain), BATCH)


def test_a_wrong_norm_blames_the_clipping(monkeypatch):
    def wrong(blocks, device, by_name, compute=norms.squared_norms):
        names, squares = compute(blocks, device, True)
        squares[:, names.index("first.weight")] *= 2
        return names, squares

    monkeypatch.setattr(norms, "squared_norms", wrong)
    with pytest.raises(RuntimeError, match=r"The cause is the clipping.* for first\.weight\."):
        verify(loss, two_layers(plain), BATCH)


def wide():
    """Each matrix has a side that a sketch shortens, and one parameter is unused."""
    layers = {"first": nn.Linear(4, 70), "second": nn.Linear(70, 3), "unused": (40, 2)}
    return Function(plain, **layers)


@pytest.fixture
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(verification, "MOST_ELEMENTS", 10)


@pytest.mark.usefixtures("every_model_is_large")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_the_cheaper_check_passes_a_right_model(name, dtype):
    found = verify(model_loss, convert(MODELS[name]().to(dtype).train()), text())
    assert 0 < found.error <= found.tolerance
    assert "note: to save memory, the check took two examples" in str(found)


@pytest.mark.usefixtures("every_model_is_large")
@pytest.mark.parametrize("layer", ["first", "second"])
@pytest.mark.parametrize("factor", [1.02, -1, torch.nan])
def test_the_cheaper_check_finds_a_fault(monkeypatch, layer, factor):
    model = wide()
    scale_our_gradient(monkeypatch, getattr(model, layer).weight, lambda: factor)
    with pytest.raises(RuntimeError, match=rf"The gradient of {layer}\.weight differs"):
        verify(loss, model, BATCH)


@pytest.mark.usefixtures("every_model_is_large")
def test_the_cheaper_check_overrules_a_wrong_loop(monkeypatch):
    spoil_the_loop(monkeypatch, "weight")
    assert_the_loop_is_overruled(loss, wide(), BATCH, "reaches second.weight last")


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context, layer, x):
        context.layer, context.x = layer, x
        return layer(x)

    @staticmethod
    def backward(context, grad):
        x = context.x.detach().requires_grad_()
        with torch.enable_grad():
            context.layer(x).backward(grad)
        return None, x.grad


@pytest.mark.usefixtures("every_model_is_large")
def test_the_cheaper_check_leaves_no_gradient_behind_in_a_hidden_graph():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    found = verify(lambda m, b: m[2](Recomputed.apply(m[1], m[0](b["x"]))).sum(), model, BATCH)
    assert found.comparable
    assert all(p.grad is None for p in model.parameters())


def test_the_cheaper_check_never_holds_a_whole_gradient(monkeypatch):
    def noting(self, result=ClippingAccumulator.result):
        sizes.append(sum(x.numel() for x in result(self).values()))
        return result(self)

    def running(*arguments, run=loop.run):
        result = run(*arguments)
        sizes.append(sum(x.numel() for grads in result[1].values() for x in grads.dense))
        return result

    model, sizes = nn.Sequential(*(nn.Linear(4, 4) for _ in range(16))), []
    monkeypatch.setattr(verification, "MOST_ELEMENTS", 10)
    monkeypatch.setattr(ClippingAccumulator, "result", noting)
    monkeypatch.setattr(loop, "run", running)
    assert verify(loss, model, BATCH).comparable
    assert 0 < max(sizes) <= 16 * 20 / 5


def test_original_attention_that_does_not_fit_leaves_the_rest_checked(monkeypatch):
    def hungry(model, batch):
        if model.config._attn_implementation != "jaxattn":
            raise torch.OutOfMemoryError
        return model_loss(model, batch)

    model = convert(MODELS["llama"]())
    found = verify(hungry, model, text())
    assert found.error < 1e-4
    assert "the fused attention was not checked" in found.notes[0]
    scale_our_gradient(monkeypatch, model.lm_head.weight, lambda: 1.1)
    with pytest.raises(RuntimeError, match="The cause is the vectorisation"):
        verify(hungry, model, text())


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("method", ["torchao int8", "bitsandbytes nf4"])
def test_adapters_on_quantised_weights_overrule_a_wrong_loop(monkeypatch, tmp_path, method):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = quantised(tmp_path, METHODS[method]())
    spoil_the_loop(monkeypatch, "0.self_attn.v_proj.lora_B.default.weight")
    found = verify(model_loss, model, text())
    assert "the plain loop is wrong" in str(found)
