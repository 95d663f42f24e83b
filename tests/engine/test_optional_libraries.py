"""A missing library is a ModuleNotFoundError that names it, and gives the extra to install."""

import importlib
import sys

import pytest

import torch_bridge

pytest.importorskip("opacus")  # Not on every GPU machine.

USES = {
    "opacus": (importlib.reload, "torch_bridge.dp needs Opacus", "opacus"),
    "cryptography": (
        lambda dp: dp.PrivacyEngine(secure_mode=True),
        "secure_mode needs cryptography",
        "secure",
    ),
    "jax_privacy": (lambda dp: dp.BandMF(7, 11).strategy(), "BandMF needs jax-privacy", "bandmf"),
    "transformers": (
        lambda dp: dp.PrivateTrainer,
        "PrivateTrainer needs transformers and Accelerate",
        "trainer",
    ),
}


@pytest.mark.parametrize("missing", USES)
def test_a_missing_library(missing, monkeypatch):
    (use, cause, extra), dp = USES[missing], torch_bridge.dp
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ModuleNotFoundError) as caught:
        use(dp)
    assert caught.value.name == missing
    assert str(caught.value) == f'{cause}: pip install ".[{extra}]" in the jaxattn clone'
