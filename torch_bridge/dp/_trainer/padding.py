"""Pads an example to a length that depends only on its own, so that many have the same shape.

This is only for speed. The module proposes a padding, and `plan` uses it only after checking that
it does not change the gradient.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
import transformers

IGNORED_LABEL = -100

_SHORTEST = 16
_PROBE_LENGTHS = (2, 5)  # Short, so that even a small convolution reaches the padding.
# The fill value of each per-token field. None stands for the pad token.
_INPUT_FIELDS = {
    "input_ids": None,
    "attention_mask": 0,
    "token_type_ids": 0,
    "special_tokens_mask": 1,
    "completion_mask": 0,
}
_TARGET_FIELDS = {
    "labels": IGNORED_LABEL,
    "shift_labels": IGNORED_LABEL,
    "decoder_input_ids": None,
    "decoder_attention_mask": 0,
}
# Matches config entries that may be a maximum length, or a length at which the model's behaviour
# changes. No example is padded past one. A false match only adds a shape.
_LIMIT = re.compile("position|seq|ctx|context|length|window|chunk|block_size")


def padded_length(length: int, limits: list[int]) -> int:
    """Rounds `length` up to 16, 24, 32, 48, 64, ..., or to one of `limits` if that comes first."""
    power = max(1 << (length - 1).bit_length(), _SHORTEST)
    fits_below = power > _SHORTEST and length <= power * 3 // 4
    return min([power * 3 // 4 if fits_below else power, *(x for x in limits if x >= length)])


class Padding:
    """Pads a row on the right if it has exactly the expected fields, and else returns it as is."""

    def __init__(
        self, sequences: list[dict[str, int]], others: dict[str, Any], limits: list[int]
    ) -> None:
        """Each of `sequences` maps fields that share a length to their fill values.

        `others` has the shape and dtype of each field that is not padded.
        """
        self._sequences, self._others, self._limits = sequences, others, limits

    def __call__(self, row: Any) -> Any:
        if not self._fits(row):
            return row
        changed = {}
        for fills in self._sequences:
            for name, fill in fills.items():
                length = row[name].shape[1]
                extra = padded_length(length, self._limits) - length
                changed[name] = F.pad(row[name], (0, extra), value=fill)
        return {**row, **changed}

    def _fits(self, row: Any) -> bool:
        if not isinstance(row, Mapping) or row.keys() != set(self._others).union(*self._sequences):
            return False
        if any(_shape_and_dtype(row[name]) != x for name, x in self._others.items()):
            return False
        return all(
            all(_is_tokens(row[name]) for name in fills)
            and len({row[name].shape for name in fills}) == 1
            for fills in self._sequences
        )


def propose_padding(trainer: Any, first_row: Any) -> tuple[Padding, list[Any]] | None:
    """Returns a padding for rows like `first_row`, and synthetic rows on which to check it.

    Only the fields' names and types come from the data, so no example decides how the others are
    padded. It returns None if the model or a field is not recognised.
    """
    config: Any = getattr(trainer.model, "config", None)
    is_known = isinstance(config, transformers.PreTrainedConfig) and isinstance(first_row, Mapping)
    if not (is_known and _is_tokens(first_row.get("input_ids"))):
        return None
    text = config.get_text_config()
    if not isinstance(vocabulary := getattr(text, "vocab_size", None), int):
        return None
    configured: Any = getattr(text, "pad_token_id", None)
    pad_token: int = configured if configured in range(vocabulary) else 0

    def fills_of(fields: Mapping[str, int | None], shape: torch.Size | None) -> dict[str, int]:
        return {
            name: pad_token if fill is None else fill
            for name, fill in fields.items()
            if _is_tokens(first_row.get(name)) and shape in (None, first_row[name].shape)
        }

    shape = first_row["input_ids"].shape
    if getattr(config, "is_encoder_decoder", False):
        sequences = [fills_of(_INPUT_FIELDS, shape), fills_of(_TARGET_FIELDS, None)]
    else:
        sequences = [fills_of(_INPUT_FIELDS | _TARGET_FIELDS, shape)]
    sequences = [x for x in sequences if x]
    others = {n: x for n, x in first_row.items() if not any(n in fills for fills in sequences)}
    if not all(_has_no_token_axis(name, x) for name, x in others.items()):
        return None
    names = [name for fills in sequences for name in fills]
    probes = [
        {name: _synthetic_value(x) for name, x in others.items()}
        | {name: _synthetic_tokens(name, first_row[name], length, vocabulary) for name in names}
        for length in _PROBE_LENGTHS
    ]
    shapes = {name: _shape_and_dtype(x) for name, x in others.items()}
    return Padding(sequences, shapes, _limits_of(trainer)), probes


def _is_tokens(x: Any) -> bool:
    is_matrix = isinstance(x, torch.Tensor) and x.layout == torch.strided and x.ndim == 2
    return is_matrix and not x.is_floating_point()


def _has_no_token_axis(name: str, x: Any) -> bool:
    """Whether a field has no token axis. An unknown field with a second axis might have one."""
    return x is None or (isinstance(x, torch.Tensor) and (x.ndim == 1 or name == "labels"))


def _shape_and_dtype(x: Any) -> Any:
    return (x.shape, x.dtype) if isinstance(x, torch.Tensor) else type(x)


def _synthetic_value(x: torch.Tensor | None) -> torch.Tensor | None:
    """Returns 0 for integers, which is a valid class, and 1 for floats, which may be weights."""
    return None if x is None else torch.full_like(x, x.is_floating_point())


def _synthetic_tokens(name: str, like: torch.Tensor, length: int, vocabulary: int) -> torch.Tensor:
    """Returns a synthetic field. A pair's two texts differ, or their gradients would cancel."""
    positions = torch.arange(len(like) * length, device="cpu").view(-1, length)
    if name.endswith("input_ids"):
        return ((vocabulary // 2 + positions) % vocabulary).to(like)
    if name.endswith("labels"):
        return (positions % 2).to(like)
    is_on = name.endswith(("attention_mask", "completion_mask"))
    return torch.full_like(positions, is_on).to(like)


def _limits_of(trainer: Any) -> list[int]:
    """Returns the lengths at which position tables end, longrope switches or data is truncated."""
    tokenizers = trainer.processing_class, getattr(trainer.data_collator, "tokenizer", None)
    lengths = [getattr(x, "model_max_length", None) for x in tokenizers]
    lengths += [getattr(x, "max_length", None) for x in (trainer.args, trainer.data_collator)]
    lengths += _limits_in(trainer.model.config.to_dict())
    # Prompt tuning puts its own tokens in front of the example's.
    adapters = getattr(trainer.model, "peft_config", {}).values()
    prefixes = {0, *(getattr(x, "num_virtual_tokens", None) or 0 for x in adapters)}
    limits = {x - n for x in lengths if type(x) is int for n in prefixes}
    return sorted(x for x in limits if x > max(_PROBE_LENGTHS))


def _limits_in(settings: Mapping[Any, Any]) -> Iterator[Any]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _limits_in(value)
        elif _LIMIT.search(str(name)):
            yield value
