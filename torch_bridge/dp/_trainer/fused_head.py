"""Replaces TRL's fused language-model head, which vmap cannot run, by one that uses logits."""

from collections.abc import Callable, Collection
from typing import Any, NoReturn

import torch
import torch.nn.functional as F

from torch_bridge._compat import functorch, trainers
from torch_bridge._compat.probes import unsupported
from torch_bridge.dp._trainer.padding import IGNORED_LABEL

Forward = Callable[..., Any]

_MOST_LOGITS = 1 << 25  # Outside vmap, an example with more logits goes through TRL's head.
_ONLY_IN_TRLS_HEAD = ("support_ids", "score_ids")  # Options that the stand-in does not implement.


def _entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    log_probs = logits.log_softmax(-1)
    return -(log_probs.exp() * log_probs).sum(-1)


def _log_sum_sq_probs(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return (2 * logits.detach()).logsumexp(-1) - 2 * logits.detach().logsumexp(-1)


# The optional fields of the head's output. Each has one value for each token.
_STATISTICS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "entropy": _entropy,
    "is_top1": lambda logits, targets: logits.argmax(-1) == targets,
    "mean_logits": lambda logits, targets: logits.detach().mean(-1),
    "log_sum_sq_probs": _log_sum_sq_probs,
}


class _SkippedStatistic:
    """Replaces a statistic that TRL only logs. Unlike zeros, it raises if a loss uses it."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported("trl", "its loss", "it computes with a statistic that it only logged")

    def _return_self(self, *args: Any, **kwargs: Any) -> "_SkippedStatistic":
        return self

    __getitem__ = __mul__ = __and__ = detach = sum = mean = float = _return_self

    def chunk(self, chunks: int, dim: int = 0) -> list["_SkippedStatistic"]:
        return [self] * chunks


def with_plain_head(model: Any, statistics: Collection[str]) -> Forward:
    """Returns a `forward` that computes the outputs of `fused_lm_head=True` from ordinary logits.

    Each statistic costs extra passes over the logits, so only those in `statistics` are computed.
    """
    output_class, forward = trainers.FusedCausalLMOutput, model.forward
    config = model.config.get_text_config()

    def plain_forward(*inputs: Any, fused_lm_head: bool = False, **options: Any) -> Any:
        if not fused_lm_head:
            return forward(*inputs, **options)
        if _needs_trls_head(options, config.vocab_size):
            with trainers.with_narrow_head_tiles():
                return forward(*inputs, fused_lm_head=True, **options)
        labels, targets = options.pop("labels", None), options.pop("shift_labels", None)
        count = options.pop("num_items_in_batch", None)
        if (aux_weight := options.pop("router_aux_loss_coef", None)) is None:
            aux_weight = getattr(config, "router_aux_loss_coef", 0.0)
        if lacks_experts := getattr(config, "num_local_experts", None) == 0:
            options["output_router_logits"] = False  # Granite's own loss would raise without any.
        outputs = forward(*inputs, **options)
        if lacks_experts:
            outputs.router_logits = ()
        logits = outputs.logits.float()
        if targets is None:  # The last token has no target. Slicing it off would copy the logits.
            targets, kept = F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL), slice(-1)
        else:
            kept = slice(None)
        targets = targets.to(logits.device)
        mask = targets != IGNORED_LABEL
        losses = F.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED_LABEL, reduction="none"
        )
        loss = losses.sum() / (mask.sum().clamp(min=1) if count is None else count)
        if (aux_loss := _load_balancing_loss(outputs, config, options)) is not None:
            loss = loss + aux_weight * aux_loss
        fields = {name: _STATISTICS[name](logits, targets) for name in statistics}
        fields |= {"log_probs": -losses.view_as(targets), "label_mask": mask}
        fields = {name: x.masked_fill(~mask, 0)[:, kept] for name, x in fields.items()}
        skipped = dict.fromkeys(_STATISTICS.keys() - fields, _SkippedStatistic())
        return output_class(loss=loss, aux_loss=aux_loss, **fields, **skipped)

    return plain_forward


def _load_balancing_loss(outputs: Any, config: Any, options: dict[str, Any]) -> Any:
    """Returns the model's own loss. Where it has none, as in DeepSeek-V3, TRL uses Mixtral's."""
    own, routers = (getattr(outputs, name, None) for name in ("aux_loss", "router_logits"))
    if own is not None or routers is None:
        return own
    if not routers:  # No layer has experts.
        return outputs.logits.new_zeros(())
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    experts, mask = routers[0].shape[-1], options.get("attention_mask")
    return load_balancing_loss_func(routers, experts, config.num_experts_per_tok, mask)


def _needs_trls_head(options: dict[str, Any], vocabulary: int) -> bool:
    """Whether the call has an option that only TRL's head takes, or its logits are too large.

    Under vmap, the vectorised route computes a large head in tiles. Outside it, as in the first
    batch's check, only TRL's head does.
    """
    if any(options.get(name) is not None for name in _ONLY_IN_TRLS_HEAD):
        return True
    labels = options["labels"] if options.get("shift_labels") is None else options["shift_labels"]
    return not functorch.transform_depth() and labels.numel() * vocabulary > _MOST_LOGITS
