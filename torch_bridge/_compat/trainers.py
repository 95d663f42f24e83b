"""What the private trainer overrides, calls and replaces in transformers' Trainer and in TRL."""

import collections
import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from torch_bridge._compat.hooks import member, replacing, require_signatures
from torch_bridge._compat.probes import unsupported

# The methods that the private trainer overrides or calls, and their parameters.
_TRAINER_METHODS = {
    "create_accelerator_and_postprocess": "",
    "set_initial_training_values": "args dataloader",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "get_batch_samples": "epoch_iterator num_batches device",
    "training_step": "model inputs num_items_in_batch",
    "_prepare_inputs": "inputs",
    "floating_point_ops": "inputs",
    "_clip_grad_norm": "model",
    "_get_grad_norm": "model grad_norm",
    "log": "logs start_time",
    "save_model": "output_dir _internal_call",
}
TRL_LOSS_METHODS = ("compute_loss", "_compute_loss")  # Overriding either changes the loss.
# Helpers that the libraries do not export, by their modules.
_HELPERS = {
    "find_batch_size": "transformers.trainer_pt_utils",
    "unwrap_peft_model": "transformers.trainer_utils",
    "clear_device_cache": "accelerate.utils.memory",
    "FusedCausalLMOutput": "trl.trainer.utils",
}


def __getattr__(name: str) -> Any:
    """Resolves a helper when it is used, so that a missing one names its library's version."""
    if name not in _HELPERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    library = _HELPERS[name].partition(".")[0]
    try:
        module = importlib.import_module(_HELPERS[name])
    except ImportError as error:
        raise unsupported(library, _HELPERS[name], "it cannot be imported") from error
    return member(library, module, name)


def require_trainer_methods(trainer_class: type) -> None:
    require_signatures("transformers", trainer_class, _TRAINER_METHODS)


def on_device(trainer: Any, inputs: Any) -> Any:
    """Moves a batch to the trainer's device, as Trainer does before each step."""
    return trainer._prepare_inputs(inputs)


def no_loss_rescaling(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """Stops `compute_loss` from scaling for other processes and for gradient accumulation."""
    return replacing(
        "transformers",
        (trainer.args, "average_tokens_across_devices", False),
        (trainer, "current_gradient_accumulation_steps", 1),
    )


@contextlib.contextmanager
def with_accumulation_steps_set(trainer: Any) -> Iterator[None]:
    """Temporarily sets an attribute that `no_loss_rescaling` needs, if Trainer has not yet."""
    name = "current_gradient_accumulation_steps"
    with contextlib.ExitStack() as undo:
        if not hasattr(trainer, name):
            setattr(trainer, name, 1)
            undo.callback(delattr, trainer, name)
        yield


@contextlib.contextmanager
def discarding_metrics(trl_trainer: Any) -> Iterator[dict[str, Any]]:
    """Redirects a TRL trainer's metrics to a temporary dictionary, which it yields."""
    metrics: Any = collections.defaultdict(lambda: collections.defaultdict(list))
    with replacing(
        "trl", (trl_trainer, "_metrics", metrics), (trl_trainer, "_total_train_tokens", 0)
    ):
        yield metrics


def with_narrow_head_tiles() -> contextlib.AbstractContextManager[None]:
    """Shrinks the chunks of TRL's fused head, if this TRL has the setting. It only saves memory."""
    utils, name = importlib.import_module("trl.trainer.utils"), "_CHUNKED_LOGPROB_CHUNK_SIZE"
    return replacing("trl", *([(utils, name, 4096)] if hasattr(utils, name) else []))


def with_cache_key(dpo_trainer: Any, tag: str) -> contextlib.AbstractContextManager[None]:
    """Changes the key under which DPOTrainer caches the reference log-probabilities."""
    name = "_precompute_model_hash"
    return replacing("trl", (dpo_trainer, name, (member("trl", dpo_trainer, name), tag)))
