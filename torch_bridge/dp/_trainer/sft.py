"""Lets TRL's `SFTTrainer.compute_loss` run under vmap, on one example.

It has two obstacles: a fused language-model head that vmap cannot run, and metrics that it gathers
from all processes and stores on the trainer.
"""

import collections
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers.trainer_utils import unwrap_peft_model

from torch_bridge.dp._trainer.attributes import Replacement
from torch_bridge.dp._trainer.batches import IGNORED_LABEL

Forward = Callable[..., Any]


def sft_class() -> Any:
    """`SFTTrainer`, or None if the program has not imported it."""
    return getattr(sys.modules.get("trl.trainer.sft_trainer"), "SFTTrainer", None)


def is_sft(trainer: Any) -> bool:
    return isinstance(trainer, sft_class() or ())


def replacements(trainer: Any) -> list[Replacement]:
    """The attributes to replace while the examples' losses are computed."""
    if not is_sft(trainer):
        return []
    model = unwrap_peft_model(trainer.model)
    own_loss = type(trainer).compute_loss is not sft_class().compute_loss
    forward = _with_plain_head(model.forward, trainer.router_aux_loss_coef, own_loss)
    return [
        (model, "forward", forward),
        (trainer.accelerator, "gather_for_metrics", lambda *_, **__: torch.tensor([math.nan])),
        (trainer, "_metrics", collections.defaultdict(lambda: collections.defaultdict(list))),
        (trainer, "_total_train_tokens", 0),
    ]


def _with_plain_head(forward: Forward, aux_weight: float, with_statistics: bool) -> Forward:
    """Answers `fused_lm_head=True` from the model's own logits.

    TRL needs the entropy and the top token only for metrics. They cost passes over the logits, so
    they are computed only `with_statistics`, for a user's loss that might read them.
    """
    from trl.trainer.utils import FusedCausalLMOutput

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
        return FusedCausalLMOutput(
            loss=loss,
            log_probs=log_probs,
            entropy=entropy,
            is_top1=is_top1,
            label_mask=mask,
            aux_loss=aux_loss,
        )

    return plain_forward
