"""Lets TRL's `SFTTrainer.compute_loss` run under vmap, on one example.

It has two obstacles: a fused language-model head that vmap cannot run, and metrics that it gathers
from all processes and stores on the trainer.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_bridge._compat import trainers
from torch_bridge._compat.hooks import member, replacing
from torch_bridge._compat.probes import unsupported
from torch_bridge.dp._trainer.padding import IGNORED_LABEL

Forward = Callable[..., Any]


def sft_class(trainer_class: type) -> Any:
    """`SFTTrainer` if it is among the base classes, and otherwise None."""
    of_trl = [x for x in reversed(trainer_class.__mro__) if x.__module__.startswith("trl.")]
    return next((x for x in of_trl if x.__name__ == "SFTTrainer"), None)


def is_sft(trainer: Any) -> bool:
    return sft_class(type(trainer)) is not None


@contextlib.contextmanager
def one_example_at_a_time(trainer: Any) -> Iterator[None]:
    """Removes both obstacles, and then checks that TRL's loss has used what took their place."""
    if not (kind := sft_class(type(trainer))):
        yield
        return
    model, used = trainers.unwrap_peft_model(trainer.model), set[str]()
    is_users_loss = getattr(trainer.compute_loss, "__func__", None) is not kind.compute_loss
    aux_weight = member("trl", trainer, "router_aux_loss_coef")
    plain_forward = _with_plain_head(model.forward, aux_weight, is_users_loss)

    def forward(*inputs: Any, **options: Any) -> Any:
        used.update(options)
        return plain_forward(*inputs, **options)

    def gather_nothing(*_: Any, **__: Any) -> torch.Tensor:
        used.add("gather_for_metrics")
        return torch.tensor([math.nan], device="cpu")

    with (
        replacing("transformers", (model, "forward", forward)),
        replacing("accelerate", (trainer.accelerator, "gather_for_metrics", gather_nothing)),
        trainers.discarding_metrics(trainer) as metrics,
    ):
        yield
    unused = sorted({"fused_lm_head", "gather_for_metrics"} - used)
    if not is_users_loss and (unused or not metrics):
        detail = f"it does not use {unused[0]}" if unused else "it keeps its metrics elsewhere"
        raise unsupported("trl", "SFTTrainer.compute_loss", detail)


def _with_plain_head(forward: Forward, aux_weight: float, with_statistics: bool) -> Forward:
    """Answers `fused_lm_head=True` from the model's own logits.

    TRL needs the entropy and the top token only for metrics. They cost passes over the logits, so
    they are computed only `with_statistics`, for a user's loss that might read them.
    """
    output_class = trainers.FusedCausalLMOutput

    def plain_forward(*inputs: Any, fused_lm_head: bool = False, **options: Any) -> Any:
        if not fused_lm_head:
            return forward(*inputs, **options)
        labels, targets = options.pop("labels", None), options.pop("shift_labels", None)
        count = options.pop("num_items_in_batch", None)
        outputs = forward(*inputs, **options)
        logits = outputs.logits.float()
        if targets is None:
            logits, targets = logits[:, :-1], labels[:, 1:]
        mask = targets.to(logits.device) != IGNORED_LABEL
        targets = targets.to(logits.device).clamp(min=0)
        every_token = logits.log_softmax(-1)
        log_probs = every_token.gather(-1, targets[..., None])[..., 0].where(mask, 0)
        entropy, is_top1 = torch.zeros_like(log_probs), torch.zeros_like(mask)
        if with_statistics:
            entropy = -(every_token.exp() * every_token).sum(-1).where(mask, 0)
            is_top1 = (logits.argmax(-1) == targets) & mask
        loss = -log_probs.sum() / (mask.sum().clamp(min=1) if count is None else count)
        if (aux_loss := getattr(outputs, "aux_loss", None)) is not None:
            loss = loss + aux_weight * aux_loss
        return output_class(
            loss=loss,
            log_probs=log_probs,
            entropy=entropy,
            is_top1=is_top1,
            label_mask=mask,
            aux_loss=aux_loss,
        )

    return plain_forward
