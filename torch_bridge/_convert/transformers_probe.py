"""Checks, on a tiny model, that transformers still calls our attention and our masks."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_bridge._attention.entry import attention
from torch_bridge._compat import attention_configs
from torch_bridge._compat.probes import expect, probe

_TOKENS, _WINDOW = 4, 2


@probe("how a model selects its attention and its masks", library="transformers")
def HOOKS() -> None:
    """A broken hook may raise nothing: if ours is not called, transformers just drops the mask."""
    import transformers  # It is optional.

    from torch_bridge._convert import transformers_attention

    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), 2)
    counts = dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id"))
    options: dict[str, Any] = sizes | counts | tokens | {"sliding_window": _WINDOW}
    # Kernel libraries patch the better known models, so that they no longer run on the CPU.
    with torch.device("meta"):  # The weights do not matter, and must not use up random numbers.
        model = transformers.Starcoder2Model(transformers.Starcoder2Config(**options))
    abilities = (
        attention_configs.supports_sdpa,
        attention_configs.supports_other_attention,
        attention_configs.can_switch,
    )
    expect(all(ability(model) for ability in abilities), "a model says that it cannot switch")
    attention_configs.select(model.config, name := transformers_attention.register(None))
    expect(attention_configs.selected(model.config) == name, "a config ignores the choice")

    with torch.device("cpu"), torch.no_grad():
        is_token = torch.arange(_TOKENS) != 1
        inputs = {"input_ids": is_token[None].long(), "attention_mask": is_token[None]}
        with _Recorder() as recorder:
            model.to_empty(device="cpu").eval()(**inputs, use_cache=False)
        expect(len(recorder.calls) == 1, "a model does not call the attention that it is given")
        expected = _visible(attn_mask=is_token, is_causal=True, local_window_size=_WINDOW - 1)
        expect(_visible(**recorder.calls[0]).equal(expected), "its mask does not reach us")


class _Recorder(TorchFunctionMode):
    """Records the options of each call to our attention, without running it."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[dict[str, Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not attention:
            return func(*args, **(kwargs or {}))
        self.calls.append(kwargs)
        return args[0]


def _visible(
    attn_mask: Any, is_causal: bool = False, local_window_size: Any = None, **_: Any
) -> Any:
    """Returns which keys each query sees under these options."""
    visible = torch.ones(_TOKENS, _TOKENS, dtype=torch.bool)
    if is_causal:
        visible = visible.tril()
    if (size := local_window_size) is not None:
        left, right = size if isinstance(size, tuple) else (size, size)
        visible = visible.triu(-left).tril(right)
    if attn_mask is not None:
        visible = visible & (attn_mask == 0 if attn_mask.is_floating_point() else attn_mask)
    return visible.view(_TOKENS, _TOKENS)
