"""Gradient checkpointing stays vectorised. A fallback to the loop would warn, and so fail."""

import functools
import itertools
import threading
import warnings
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils import checkpoint as checkpointing

from tests.bridge.models import MODELS, model_loss
from tests.bridge.support import loop_grads
from tests.per_sample.support import (
    Function,
    assert_like_the_loop,
    loss,
    norms_of,
    plain,
    text,
    two_layers,
)
from torch_bridge import clipped_grad_sum, convert, per_sample_grads, verify

checkpoint = functools.partial(checkpointing.checkpoint, use_reentrant=False)
reentrant = functools.partial(checkpointing.checkpoint, use_reentrant=True)
keep_views = functools.partial(
    checkpointing.create_selective_checkpoint_contexts, [torch.ops.aten.expand.default]
)
keep_products = functools.partial(
    checkpointing.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
)


def on_the_host(block, x):
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        return block(x)


WRAPPERS = {
    "plain": checkpoint,
    "closure": lambda block, x: checkpoint(lambda: block(x)),
    "keyword": lambda block, x: checkpoint(lambda y: block(y), y=x),
    "to_the_end": functools.partial(checkpoint, early_stop=False),
    "selective": functools.partial(checkpoint, context_fn=keep_products),
    "offloaded": on_the_host,
    "offloaded_inputs": lambda block, x: on_the_host(functools.partial(checkpoint, block), x),
    "selective_views": functools.partial(checkpoint, context_fn=keep_views),
    "nested": lambda block, x: checkpoint(lambda y: checkpoint(block, y * 1) * 1, x),
    "reentrant": reentrant,
    "nested_reentrant": lambda block, x: reentrant(lambda y: reentrant(block, y * 1) * 1, x),
    "sequential": lambda block, x: checkpointing.checkpoint_sequential(
        [block, torch.clone], 2, x, use_reentrant=False
    ),
}


def attending(m, x):
    x = m.norm(m.layer(x)) * m.gain
    return F.dropout(F.scaled_dot_product_attention(x, x, x, dropout_p=0.3), 0.3) @ m.layer.weight


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(16, 16), nn.LayerNorm(16)
        self.gain = nn.Parameter(torch.rand(16))
        self.wrap = lambda block, x: block(x)

    def forward(self, x):
        block = functools.partial(attending, self)
        return self.wrap(block, self.layer(self.wrap(block, x)))


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("autocast", [False, True])
def test_it_equals_the_run_without_it_with_dropout_on(device, name, autocast):
    def seeded():
        torch.manual_seed(1)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return per_sample_grads(loss, model, batch)

    model, batch = convert(Blocks()).to(device), {"x": torch.randn(3, 2, 16, device=device)}
    expected, model.wrap = seeded(), WRAPPERS[name]
    torch.testing.assert_close(seeded(), expected)


@pytest.fixture
def gpu_generator(monkeypatch):
    """A CPU generator that stands in for CUDA's. The test above uses a real one on a GPU."""
    generator = torch.Generator()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda _: generator.get_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, _: generator.set_state(state))
    return generator


@pytest.mark.parametrize("name", ["plain", "closure", "keyword", "nested", "reentrant"])
@pytest.mark.parametrize("route", ["vectorised", "loop"])
def test_a_recomputation_repeats_the_draws_of_a_gpu_that_holds_no_argument(
    gpu_generator, name, route
):
    def block(x):
        return model.second(x * torch.randn(x.shape, generator=gpu_generator)).sin()

    def seeded(wrap):
        gpu_generator.manual_seed(1)
        model.compute = lambda m, x: wrap(block, m.first(x))
        with warnings.catch_warnings(action="ignore" if route == "loop" else "error"):
            return per_sample_grads(loss, model, batch), gpu_generator.get_state()

    model, batch = two_layers(plain), {"x": torch.randn(3, 4)}
    if route == "loop":
        model.first.bias.register_hook(lambda grad: grad)
    torch.testing.assert_close(seeded(WRAPPERS[name]), seeded(lambda block, x: block(x)))


def test_the_composable_checkpoint():
    model, batch = two_layers(plain), {"x": torch.randn(3, 4)}
    expected = loop_grads(loss, model, batch)
    pytest.importorskip("torch.distributed._composable").checkpoint(model.second)
    assert_like_the_loop(loss, model, batch, expected)


def test_nested_checkpoints_and_a_parameter_as_an_input():
    def inner(m, y):
        return checkpoint(lambda z, w: F.linear(z.sin(), w, m.second.bias), y, m.second.weight)

    model = two_layers(lambda m, x: checkpoint(lambda y: inner(m, y.cos()).sin(), m.first(x)))
    assert_like_the_loop(loss, model, {"x": torch.randn(3, 4)})


@pytest.mark.parametrize("wrap", [checkpoint, reentrant])
def test_converted_multihead_attention(wrap):
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=True)
    model, batch = Function(lambda m, x: m.layer(x), layer=layer), {"x": torch.randn(3, 5, 8)}
    expected = loop_grads(loss, model, batch)
    for forward in (lambda m, x: wrap(m.layer, x), lambda m, x: wrap(lambda: m.layer(x))):
        model.compute = forward
        assert_like_the_loop(loss, convert(model), batch, expected)
    assert verify(loss, model, batch).error < 1e-4


def test_a_reentrant_checkpoint_whose_second_run_differs_takes_the_loop():
    def forward(m, x):
        runs = []

        def block(y):
            runs.append(None)
            return m.second(y.tanh() if len(runs) == 1 else y.flatten().tanh().view_as(y))

        return reentrant(block, m.first(x))

    model, batch = two_layers(plain), {"x": torch.randn(3, 4)}
    expected, model.compute = loop_grads(loss, model, batch), forward
    with pytest.warns(UserWarning, match="runs other operations when it is recomputed"):
        assert_like_the_loop(loss, model, batch, expected)


def test_a_checkpoint_written_with_saved_tensor_hooks_takes_the_loop():
    def forward(m, x):
        def unpack(position):
            saved = []
            with torch.enable_grad(), saved_tensors_hooks(saved.append, lambda _: None):
                plain(m, x)
            return saved[position].detach()

        positions = itertools.count()
        with saved_tensors_hooks(lambda _: next(positions), unpack):
            return plain(m, x)

    with pytest.warns(UserWarning, match="one example at a time"):
        assert_like_the_loop(loss, two_layers(forward), {"x": torch.randn(3, 4)})


def test_other_threads_and_later_calls_get_torchs_own_checkpoint():
    def note():
        kinds.append(type(reentrant(torch.sin, torch.ones(2, requires_grad=True)).grad_fn).__name__)

    def forward(m, x):
        (thread := threading.Thread(target=note)).start()
        thread.join()
        return reentrant(m.second, m.first(x))

    kinds, before = [], (dict(vars(checkpointing)), dict(vars(checkpointing.CheckpointFunction)))
    per_sample_grads(loss, two_layers(forward), {"x": torch.randn(3, 4)})
    note()
    assert kinds == ["CheckpointFunctionBackward"] * 2
    assert before == (dict(vars(checkpointing)), dict(vars(checkpointing.CheckpointFunction)))


def test_a_branch_that_gets_no_gradient_is_freed():
    def forward(m, x):
        hidden = x.requires_grad_().tanh()
        storages.append(weakref.ref(torch.func.debug_unwrap(hidden).untyped_storage()))
        return m.second(m.first(checkpoint(torch.sin, hidden)))

    storages = []
    per_sample_grads(loss, two_layers(forward), {"x": torch.randn(3, 4)})
    assert storages[0]() is None


@pytest.mark.parametrize("where", ["after", "within"])
def test_an_input_that_changes_in_place_raises_as_in_torch(where):
    def forward(m, x):
        hidden = m.first(x)
        if where == "within":
            return checkpoint(lambda y: m.second(y.mul_(2).sin()), hidden)
        hidden += checkpoint(lambda y: (2 * y).sin(), hidden)
        return m.second(hidden)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        per_sample_grads(loss, two_layers(forward), {"x": torch.randn(3, 4)})


def test_what_a_checkpoint_makes_may_change_in_place():
    def forward(m, x):
        return m.second(checkpoint(lambda y: m.first(y).relu_().mul(2).add_(1), x).add_(1))

    assert_like_the_loop(loss, two_layers(forward), {"x": torch.randn(3, 4)})


def test_it_frees_the_activations_within():
    def block(x):
        hidden = model.first(x).tanh()
        storages.append(weakref.ref(torch.func.debug_unwrap(hidden).untyped_storage()))
        return model.second(hidden)

    def forward(m, x):
        out = checkpoint(block, x)
        alive.extend(storage() is not None for storage in storages)
        return out

    model = Function(forward, first=nn.Linear(40, 60), second=nn.Linear(60, 30))
    storages, alive = [], []
    clipped_grad_sum(loss, model, {"x": torch.randn(3, 2, 40)}, max_grad_norm=1)
    assert (alive, len(storages)) == ([False], 2)


SWITCHES = {
    "default": lambda model: model.gradient_checkpointing_enable(),
    "reentrant": lambda model: model.gradient_checkpointing_enable({"use_reentrant": True}),
}


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("name", ["bert", "t5", "llama"])
def test_transformers_switches(name, switch):
    def seeded():
        torch.manual_seed(1)
        return per_sample_grads(model_loss, model, batch)

    model, batch = convert(MODELS[name]()).train(), text()
    expected = seeded()
    SWITCHES[switch](model)
    torch.testing.assert_close(seeded(), expected)


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_lora_with_pefts_switches(use_reentrant):
    base = MODELS["llama"]()
    base.is_loaded_in_4bit = True  # Or peft would leave checkpointing off.
    base = peft.prepare_model_for_kbit_training(base, True, {"use_reentrant": use_reentrant})
    del base.is_loaded_in_4bit
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model, batch = peft.get_peft_model(base, lora), text()
    assert model.is_gradient_checkpointing
    expected = loop_grads(model_loss, model.eval(), batch)  # Checkpointing is then off.
    assert_like_the_loop(model_loss, convert(model).train(), batch, expected)
    assert verify(model_loss, model, batch).error < 1e-4


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("switch", SWITCHES)
def test_a_bfloat16_lora_step_stays_vectorised(switch):
    def step():
        return clipped_grad_sum(model_loss, model, batch, max_grad_norm=1e-3)

    base, batch = MODELS["llama"]().bfloat16(), text()
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(base, lora).train()
    looped = norms_of(loop_grads(model_loss, model, batch))
    convert(model)
    expected, runs = step(), []
    SWITCHES[switch](model)
    base.model.layers[0].mlp.register_forward_pre_hook(lambda *_: runs.append(None))
    found = step()
    assert len(runs) == 2  # For all examples together, and again in the backward pass.
    torch.testing.assert_close((found.grads, found.norms), (expected.grads, expected.norms))
    rounding = torch.finfo(torch.bfloat16).eps
    torch.testing.assert_close(found.norms.double(), looped, rtol=4 * rounding, atol=0)


def peak_bytes(step):
    """The most memory that torch's allocator holds for `step` at any time."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as run:
        step()
    events = [x for x in run.profiler.kineto_results.events() if x.name() == "[memory]"]
    events.sort(key=lambda x: x.start_ns())
    return max(itertools.accumulate(x.nbytes() for x in events))


def decoder(layers, width):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MistralConfig(
        **sizes, **heads, vocab_size=16, sliding_window=16, use_cache=False
    )
    model = transformers.MistralForCausalLM(config).train()
    model.gradient_checkpointing_enable()
    return model


def peaks(model, examples, tokens, microbatch_size):
    """Returns the peak memory of an ordinary step, and that of the clipped sum."""
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(16, (examples, tokens)))
    options = {"max_grad_norm": 1, "microbatch_size": microbatch_size}
    ours = peak_bytes(lambda: clipped_grad_sum(model_loss, convert(model), batch, **options))
    return peak_bytes(lambda: model_loss(model, batch).backward()), ours


@pytest.mark.filterwarnings("ignore:.*is deprecated", "ignore:.*Profiler clears events")
@pytest.mark.parametrize(
    ("layers", "tokens", "width"),
    [(6, 4096, 16), (6, 64, 96), (24, 80, 128)],
    ids=["long", "wide", "deep"],
)
def test_two_examples_at_a_time_cost_at_most_two_more_gradients(layers, tokens, width):
    model = decoder(layers, width)
    ordinary, ours = peaks(model, 4, tokens, microbatch_size=2)
    assert ours <= ordinary + 2 * sum(p.nbytes for p in model.parameters())


@pytest.mark.filterwarnings("ignore:.*is deprecated", "ignore:.*Profiler clears events")
def test_lora_costs_little_more_memory_than_the_ordinary_step():
    model = peft.get_peft_model(decoder(4, 128), peft.LoraConfig(r=4, target_modules="all-linear"))
    ordinary, ours = peaks(model, 8, 64, microbatch_size=None)
    assert ours <= 1.3 * ordinary


def test_a_selective_checkpoint_whose_input_another_layer_has_just_read():
    def forward(m, x):
        hidden = m.first(x).tanh()
        outside = m.a(hidden)
        inside = checkpoint(lambda y: m.b(y).sin(), hidden, context_fn=keep_products)
        return outside * m.last(inside)

    model = Function(forward, **{name: nn.Linear(4, 4) for name in ("first", "a", "b", "last")})
    assert_like_the_loop(loss, model, {"x": torch.randn(3, 5, 4)})
