"""Compares a tiny private model of each transformers type with a loop on the unconverted one.

By default this runs a sample of the types. `make test-transformers` runs them all.
"""

import os
import re
import warnings

import huggingface_hub
import pytest
import torch
from torch.utils.data import DataLoader

from tests.bridge import tiny_models
from tests.bridge.support import loop_grads
from tests.bridge.tiny_models import EXAMPLES, TOKENS, loss, output
from tests.support import ROOT
from torch_bridge import clipped_grad_sum
from torch_bridge._convert.transformers_models import config_groups
from torch_bridge._per_sample.vmap.slow_path import SlowPath

dp = pytest.importorskip("torch_bridge.dp")  # It needs Opacus.

# Between them, these reach every kind of mask, argument and refusal.
SAMPLE = """bart bloom clip deepseek_v32 deepseek_v4 doge falcon gemma2 gemma3 gpt_oss llama4_text
    minimax_m3_vl_text mixtral modernbert moonshine paligemma qwen3_next siglip t5gemma
    wav2vec2""".split()  # noqa: SIM905
EVERY_TYPE = os.environ.get("JAXATTN_TEST_EVERY_MODEL") == "1"
MIN_COMPARED, MIN_FUSED = 330, 260
TOLERANCE = 1e-4
SLOW_ROUTES = "one example at a time|There is a performance drop"  # Our loop, and that of vmap.

was_fused, was_vectorised = {}, {}

# transformers warns of its own defaults, and we warn of a slower route.
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def slow_calls(monkeypatch):
    """The names of the calls that have run once for each example."""
    names, create = {}, SlowPath.__init__
    monkeypatch.setattr(SlowPath, "__init__", lambda *args: create(*args[:-1], names))
    return names


def build(kind, attention):
    try:
        model, batch = tiny_models.build(kind, attention)
    except tiny_models.CannotBuildError as error:
        if kind in SAMPLE:
            raise
        pytest.skip(f"{kind} cannot be built: {error}")
    if attention is None and {group.original for group in config_groups(model)} == {"eager"}:
        pytest.skip(f"only eager attention computes {kind}, and the other case covers that")
    if not torch.equal(output(model, batch), output(model, batch)):
        pytest.skip(f"{kind} is random even in evaluation mode")
    return model, batch


def future_leak(model, batch):
    """How much the last tokens change the first ones' outputs, or None without such outputs."""
    name = "decoder_input_ids" if "decoder_input_ids" in batch else "input_ids"
    first = {key: x[:1] for key, x in batch.items()}
    before = output(model, first)
    if name not in batch or before.shape[:2] != (1, TOKENS):
        return None
    changed = first[name].clone()
    changed[:, TOKENS // 2 :] = 4 + (changed[:, TOKENS // 2 :] + 1) % 50
    after = output(model, first | {name: changed})
    return ((after - before)[:, : TOKENS // 2].norm() / before.norm()).item()


def make_private(model, batch, bound):
    examples = [{name: x[i] for name, x in batch.items()} for i in range(EXAMPLES)]
    return dp.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0),
        data_loader=DataLoader(examples, batch_size=EXAMPLES),
        noise_multiplier=0,
        max_grad_norm=bound,
        loss_reduction="sum",
    )


def assert_same(actual, expected, size):
    for name, x in expected.items():
        assert (actual[name] - x).norm() <= TOLERANCE * size, name


@pytest.mark.parametrize("attention", [None, "eager"], ids=["default", "eager"])
@pytest.mark.parametrize("kind", sorted(tiny_models.CLASSES) if EVERY_TYPE else SAMPLE)
def test_a_private_model_computes_what_the_original_did(
    kind, attention, calls, slow_calls, record_property
):
    model, batch = build(kind, attention)
    with torch.no_grad():
        expected_output, leak = output(model, batch), future_leak(model, batch)
        examples = [{name: x[i : i + 1] for name, x in batch.items()} for i in range(EXAMPLES)]
        losses = torch.stack([loss(model, example) for example in examples])
    grads = {name: x.double() for name, x in loop_grads(loss, model, batch, torch.float32).items()}
    norms = torch.cat([x.reshape(EXAMPLES, -1) for x in grads.values()], dim=1).norm(dim=1)
    if not (norms.isfinite() & (norms > 0)).all():
        pytest.skip(f"{kind}'s own gradients are zero or not finite")
    bound = norms.median().item()
    weights = (bound / norms).clamp(max=1)
    expected_sum = {name: torch.tensordot(weights, x, 1) for name, x in grads.items()}

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _, optimizer, loader = make_private(model, batch, bound)
    with torch.no_grad():
        assert_same({"out": output(model, batch)}, {"out": expected_output}, expected_output.norm())
        if leak is not None and leak < TOLERANCE / 100:
            assert future_leak(model, batch) < TOLERANCE / 100
    was_fused[kind] = bool(calls)
    left = [str(warning.message) for warning in caught if "attention" in str(warning.message)]
    record_property("attention", f"fused: {bool(calls)}; {left}")
    has_attention = any(type(module).__name__.endswith("Attention") for module in model.modules())
    # WavLM asks torch for the attention weights, which only torch's own code forms.
    assert calls or left or not has_attention or kind == "wavlm"

    slow_calls.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = clipped_grad_sum(loss, model, batch, max_grad_norm=bound)
    slow = [str(x.message) for x in caught if re.search(SLOW_ROUTES, str(x.message))]
    was_vectorised[kind] = was_vectorised.get(kind, True) and not slow and not slow_calls
    record_property("slow calls", sorted(slow_calls))
    assert not slow_calls or kind not in SAMPLE
    assert not slow or f"`{kind}`" in (ROOT / "docs/per-sample.md").read_text(), slow
    torch.testing.assert_close(found.losses, losses, rtol=TOLERANCE, atol=TOLERANCE / 10)
    torch.testing.assert_close(found.norms.double(), norms, rtol=TOLERANCE, atol=0)
    assert_same(found.grads, expected_sum, bound)

    optimizer.backward(loss, next(iter(loader)))  # The sample rate is 1.
    optimizer.step()
    assert_same({name: p.grad for name, p in model.named_parameters()}, expected_sum, bound)


@pytest.mark.skipif(not EVERY_TYPE, reason="only `make test-transformers` builds every type")
def test_enough_types_were_compared():
    assert len(was_fused) >= MIN_COMPARED
    assert sum(was_fused.values()) >= MIN_FUSED
    assert sum(was_vectorised.values()) >= 0.9 * len(was_vectorised)
