"""Refuses the trainers, and the transformers and TRL settings, that cannot be made private."""

from typing import Any

import torch
import transformers

from torch_bridge._compat.hooks import member
from torch_bridge.dp._integrations.accelerate import refuse_other_parallelism
from torch_bridge.dp._trainer import trl_losses

_USE_PROCESSES = "launch one process for each device, with torchrun or accelerate launch"
_REFUSED_IF_SET = {
    "packing": "it joins several examples into one row, which is clipped as one; set it to False",
    "padding_free": "it joins a batch into one row, which is clipped as one; set it to False",
    "auto_find_batch_size": (
        "it would change the sample rate and repeat steps; lower per_device_train_batch_size and "
        "raise gradient_accumulation_steps"
    ),
    "deepspeed": f"it sums gradients before they can be clipped; {_USE_PROCESSES}",
    "fsdp": f"it sums gradients before they can be clipped; {_USE_PROCESSES}",
    "activation_offloading": "it cannot move vmap's tensors; use activation checkpointing",
}
_UNSET_OR_OPT_IN = "leave it at its default, or set PrivacyArguments.log_training_loss"
# DPO's losses in which a pair's term depends on that pair alone, and those in which it does not.
_PAIRWISE_LOSSES = (
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair"),
    *("sppo_hard", "apo_zero", "apo_down", "discopop", "sft", "udpo"),
)
_SORTING_LOSSES = ("aot", "aot_unpaired")
_KTO = (
    "its loss mixes examples: each one's reward is compared with a KL term that is estimated from "
    "the other examples' completions, so clipping cannot bound one example's influence. For "
    'apo_zero_unpaired, which has no such term, DPOTrainer has loss_type="apo_zero" on pairs'
)
_UNSUPPORTED_TRAINER = (
    "its loss may mix examples, or log statistics of them without noise. Of TRL's trainers, "
    f"use {', '.join(trl_losses.SUPPORTED_TRAINERS)}"
)


def check_arguments(args: transformers.TrainingArguments, log_training_loss: bool) -> None:
    faults = {name: why for name, why in _REFUSED_IF_SET.items() if getattr(args, name, None)}
    if args.train_sampling_strategy not in ("random", "sequential"):
        faults["train_sampling_strategy"] = (
            'the accountant assumes Poisson sampling; use "random". Each batch is sorted by length '
            "anyway"
        )
    if any(word in args.optim for word in ("layerwise", "lomo")):
        faults["optim"] = (
            "it updates the weights during the backward pass, before clipping and noise; choose an "
            "optimizer that updates in step(), such as adamw_torch"
        )
    if "underflow_overflow" in args.debug:
        faults["debug"] = "it prints the training examples' activations; leave it empty"
    if not log_training_loss and args.include_num_input_tokens_seen != "no":
        faults["include_num_input_tokens_seen"] = (
            f"it counts the training tokens; {_UNSET_OR_OPT_IN}"
        )
    if not log_training_loss and not args.skip_memory_metrics:
        faults["skip_memory_metrics"] = (
            f"peak memory gives away the batches' sizes; {_UNSET_OR_OPT_IN}"
        )
    for name, why in faults.items():
        raise ValueError(f"a private trainer cannot honour {name}={getattr(args, name)!r}: {why}")


def _check_dpo_losses(trainer: Any) -> None:
    names = member("trl", trainer, "loss_types")
    for name in names:
        if name in _SORTING_LOSSES:
            why = (
                f"{name} mixes examples: it sorts a batch's pairs and compares those of equal "
                "rank, but a private step sees one pair at a time. Use a loss on single pairs, "
                'such as "sigmoid" or "robust"'
            )
        elif name not in _PAIRWISE_LOSSES and trl_losses.has_trls_loss(trainer):
            why = f"{name} is not known to keep pairs apart; use {', '.join(_PAIRWISE_LOSSES)}"
        else:
            continue
        raise ValueError(f"a private trainer cannot honour loss_type={names!r}: {why}")


def check_trainer(trainer: Any) -> None:
    """Checks what only a constructed trainer knows: its devices, its data and its collator."""
    refuse_other_parallelism(trainer.accelerator.state)
    if trl_losses.is_dpo(trainer):
        _check_dpo_losses(trainer)
    if trainer.args.n_gpu > 1:
        fault = f"nn.DataParallel, which Trainer uses for several visible GPUs; {_USE_PROCESSES}"
    elif trainer.accelerator.split_batches:
        fault = "split_batches=True; give the size for one process as per_device_train_batch_size"
    elif isinstance(trainer.train_dataset, torch.utils.data.IterableDataset):
        fault = "an IterableDataset, because Poisson sampling needs a data set that can be indexed"
    elif "seq_lengths" in (getattr(trainer.train_dataset, "column_names", None) or ()):
        fault = "a packed train_dataset, whose rows hold several examples; pass it before packing"
    elif getattr(trainer.data_collator, "padding_free", False):
        fault = "a padding-free data_collator, whose fields have no example axis; use one that pads"
    else:
        return
    raise ValueError(f"a private trainer cannot use {fault}")


def check_bases(trainer_class: type, mixin: type) -> None:
    """Raises if a base class would bypass the mixin, or has its own `training_step` or TRL loss."""
    bases = trainer_class.__mro__
    position = bases.index(mixin)
    if transformers.Trainer in bases[:position]:
        raise TypeError(
            f"{trainer_class.__name__} would not be private; list {mixin.__name__} first among its "
            "base classes"
        )
    known = transformers.Trainer, trl_losses.trl_class(trainer_class)
    for base in (x for x in bases[position + 1 :] if x not in known):
        if trl_losses.is_of_trl(base) and vars(base).keys() & {"compute_loss", "training_step"}:
            why = _KTO if base.__name__ == "KTOTrainer" else _UNSUPPORTED_TRAINER
            raise TypeError(f"{mixin.__name__} cannot make {base.__name__} private, because {why}")
        if "training_step" in vars(base):
            raise TypeError(
                f"{mixin.__name__} cannot honour {base.__name__}.training_step, because it runs "
                "the backward pass itself; put the change in compute_loss"
            )
