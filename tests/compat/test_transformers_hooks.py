"""If transformers no longer calls our attention or our masks, no model is converted."""

import pytest
import transformers
from transformers import masking_utils
from transformers.models.starcoder2 import modeling_starcoder2

from tests.bridge.models import MODELS
from torch_bridge import convert, register_with_transformers
from torch_bridge._compat import attention_configs
from torch_bridge._compat.probes import UnsupportedVersionError, probe
from torch_bridge._convert import transformers_probe
from torch_bridge._convert.api import convert_if_possible

VERSION = f"transformers {transformers.__version__} has changed how a model selects its attention"
EAGER = type("Interface", (), {"get_interface": lambda self, name, default: default})()
CAUSAL = masking_utils.causal_mask_function
CHANGES = {
    "attention_is_looked_up_elsewhere": (modeling_starcoder2, "ALL_ATTENTION_FUNCTIONS", EAGER),
    "masks_are_dropped": (
        masking_utils,
        "_preprocess_mask_arguments",
        lambda *_, **__: (1, *[None] * 6),
    ),
    "the_window_is_dropped": (
        masking_utils,
        "sliding_window_causal_mask_function",
        lambda _: CAUSAL,
    ),
    "the_selector_is_renamed": (attention_configs, "SELECTOR", "_former_name"),
    "a_flag_is_gone": (modeling_starcoder2.Starcoder2Model, "_can_set_attn_implementation", None),
}


@pytest.fixture(params=CHANGES)
def changed(request, monkeypatch):
    model, hooks = MODELS["llama"]().eval(), transformers_probe.HOOKS
    untried = probe(hooks._subject, "transformers")(hooks._check)
    monkeypatch.setattr(transformers_probe, "HOOKS", untried)
    monkeypatch.setattr(*CHANGES[request.param])
    return model


def test_convert_and_registering_raise(changed):
    with pytest.raises(ValueError, match=VERSION):
        convert(changed)
    with pytest.raises(UnsupportedVersionError, match=VERSION):
        register_with_transformers()


def test_the_engine_keeps_the_models_own_attention_with_a_warning(changed):
    with pytest.warns(UserWarning, match=f"keeps its own attention.*{VERSION}"):
        convert_if_possible(changed)
    assert changed.config._attn_implementation == "eager"
    assert not any("_jaxattn_registration" in vars(x) for x in changed.modules())
