"""Lets the `compute_loss` of TRL's trainers run under vmap, on one example.

Two parts of it cannot run there: the fused language-model head, and the metrics, which it gathers
from all processes and stores on the trainer. Both are replaced while the loss runs.
"""

import contextlib
import inspect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torch_bridge._compat import trainers
from torch_bridge._compat.hooks import member, replacing
from torch_bridge._compat.probes import unsupported
from torch_bridge.dp._trainer.fused_head import Forward, with_plain_head


class TrlLoss(NamedTuple):
    """What we need to know about the loss of one of TRL's trainers."""

    takes_pairs: bool
    gathers: tuple[str, ...]  # The methods of the accelerator that its metrics call.
    head_metrics: tuple[str, ...] | None  # The fused head's statistics. None if it has no head.


SUPPORTED_TRAINERS = {
    "SFTTrainer": TrlLoss(False, ("gather_for_metrics",), ("entropy", "is_top1")),
    "DPOTrainer": TrlLoss(
        True, ("gather_for_metrics", "gather"), ("entropy", "is_top1", "mean_logits")
    ),
    "RewardTrainer": TrlLoss(True, ("gather_for_metrics", "gather"), None),
}


def is_of_trl(kind: type) -> bool:
    return kind.__module__.startswith("trl.")


def trl_class(trainer_class: type) -> Any:
    """Returns the supported TRL trainer among the base classes, or None."""
    bases = filter(is_of_trl, reversed(trainer_class.__mro__))
    return next((x for x in bases if x.__name__ in SUPPORTED_TRAINERS), None)


def is_dpo(trainer: Any) -> bool:
    return bool(kind := trl_class(type(trainer))) and kind.__name__ == "DPOTrainer"


def takes_pairs(trainer: Any) -> bool:
    return bool(kind := trl_class(type(trainer))) and SUPPORTED_TRAINERS[kind.__name__].takes_pairs


def has_trls_loss(trainer: Any) -> bool:
    """Whether the trainer is one of TRL's, and the user has not overridden its loss."""
    kind = trl_class(type(trainer))
    return bool(kind) and all(
        getattr(getattr(trainer, name), "__func__", None) is getattr(kind, name)
        for name in trainers.TRL_LOSS_METHODS
        if hasattr(kind, name)
    )


def reference_model(trainer: Any) -> torch.nn.Module | None:
    """Returns DPO's reference model, or None if that is the model itself with another adapter."""
    return member("trl", trainer, "ref_model") if is_dpo(trainer) else None


@contextlib.contextmanager
def on_one_example(trainer: Any) -> Iterator[None]:
    """Replaces the fused head and the metrics, and checks on exit that TRL used our versions."""
    if not (kind := trl_class(type(trainer))):
        yield
        return
    trl_loss, unused = SUPPORTED_TRAINERS[kind.__name__], set[str]()

    def noting_use(forward: Forward) -> Forward:
        def noted(*inputs: Any, **options: Any) -> Any:
            unused.difference_update(options)
            return forward(*inputs, **options)

        unused.add("fused_lm_head")
        return noted

    def gathering_nothing(name: str) -> Forward:
        def gather(tensor: Any = None, *_: Any, **__: Any) -> Any:
            unused.discard(name)
            # A user's loss may use the result. Its batch is this one example, so nothing is added.
            if name == "gather" and not has_trls_loss(trainer) and not _is_called_by_trl():
                return tensor
            return torch.tensor([math.nan], device="cpu")

        unused.add(name)
        return gather

    heads = [(x, "forward", noting_use(f)) for x, f in _plain_forwards(trainer, trl_loss)]
    gathers = [(trainer.accelerator, name, gathering_nothing(name)) for name in trl_loss.gathers]
    with (
        replacing("transformers", *heads),
        replacing("accelerate", *gathers),
        trainers.discarding_metrics(trainer) as metrics,
    ):
        yield
    if has_trls_loss(trainer) and (unused or not metrics):
        detail = f"it does not use {min(unused)}" if unused else "it keeps its metrics elsewhere"
        raise unsupported("trl", f"{kind.__name__}.compute_loss", detail)


def _is_called_by_trl() -> bool:
    """Whether this function's caller was itself called from TRL's code."""
    frame: Any = inspect.currentframe()
    return str(frame.f_back.f_back.f_globals.get("__name__")).startswith("trl.")


def _plain_forwards(trainer: Any, trl_loss: TrlLoss) -> Iterator[tuple[torch.nn.Module, Forward]]:
    """Yields each model that has a fused head, with the `forward` that replaces its own."""
    if trl_loss.head_metrics is None:
        return
    statistics = [] if has_trls_loss(trainer) else list(trl_loss.head_metrics)
    if is_dpo(trainer) and member("trl", trainer, "use_weighting"):
        statistics.append("log_sum_sq_probs")
    model = trainers.unwrap_peft_model(trainer.model)
    yield model, with_plain_head(model, statistics)
    if (reference := reference_model(trainer)) is not None:
        yield reference, with_plain_head(reference, ())
