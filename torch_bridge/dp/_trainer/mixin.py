"""Replaces Trainer's batches and backward pass with the engine's, and keeps the rest."""

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch.utils.data import DataLoader
from transformers.trainer_utils import TrainOutput

from torch_bridge._compat import accelerate, trainers
from torch_bridge._compat.hooks import replacing
from torch_bridge._compat.probes import unsupported
from torch_bridge.dp._accounting import files
from torch_bridge.dp._engine import PrivacyEngine
from torch_bridge.dp._trainer import reference, refusals, trl_losses
from torch_bridge.dp._trainer.arguments import PrivacyArguments
from torch_bridge.dp._trainer.batches import for_each_stack
from torch_bridge.dp._trainer.generators import SecretGenerators
from torch_bridge.dp._trainer.hook_calls import HookCalls
from torch_bridge.dp._trainer.losses import compiled_if_asked, example_loss
from torch_bridge.dp._trainer.noisy_loss import NoisyLoss
from torch_bridge.dp._trainer.plan import Plan
from torch_bridge.dp._trainer.records import BUDGET_FILE, Records

if TYPE_CHECKING:  # At run time, the class that is mixed in supplies Trainer's members.
    _Trainer = Any
else:
    _Trainer = object

_UNNOISED_METRICS = ("loss", "train_loss", "total_flos")


class PrivateTrainerMixin(_Trainer):  # type: ignore[misc]
    """Makes a subclass of `Trainer` train with DP-SGD. List it before that class.

    It takes `privacy=PrivacyArguments(...)` beside the trainer's own arguments. Each optimizer step
    is one noisy step on one Poisson batch, whose expected size is `per_device_train_batch_size` x
    `gradient_accumulation_steps` x processes. `compute_loss` is given one example at a time.
    It also works with TRL's `SFTTrainer`, `DPOTrainer` and `RewardTrainer`. For the last two, a
    preference pair is one example.

    For callbacks, `.grad` is empty until `on_optimizer_step`, when it holds the noisy gradient.
    With `fp16`, an example that overflows is repeated at a lower loss scale, so no step is skipped.

    Attributes:
        privacy_engine: The `PrivacyEngine` that counts all of this trainer's steps.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        refusals.check_bases(cls, PrivateTrainerMixin)

    def __init__(self, *args: Any, privacy: PrivacyArguments, **kwargs: Any) -> None:
        if not isinstance(privacy, PrivacyArguments):
            raise TypeError(f"privacy must be a PrivacyArguments, got {type(privacy).__name__}")
        trainers.require_trainer_methods(transformers.Trainer)
        self.privacy, self._hook_calls = privacy, HookCalls(PrivateTrainerMixin)
        self.privacy_engine = PrivacyEngine(
            accountant=privacy.accountant, seed=privacy.seed, secure_mode=privacy.secure_mode
        )
        self._generators = SecretGenerators(privacy.seed)
        self._records = Records(self.privacy_engine, privacy.target_delta)
        self._noisy_loss: NoisyLoss | None = None
        self._computing_losses = False
        for given in (*args, *kwargs.values()):  # Before the data set is tokenized or packed.
            if isinstance(given, transformers.TrainingArguments):
                refusals.check_arguments(given, privacy.log_training_loss)
        super().__init__(*args, **kwargs)
        refusals.check_trainer(self)
        if trl_losses.is_dpo(self) and self.args.precompute_ref_log_probs:
            self._hook_calls.require("_precompute_ref_logps", caller=("trl", "DPOTrainer"))

    def create_accelerator_and_postprocess(self) -> None:
        """With `torch_compile` we compile the loss, so Accelerate must not compile the models."""
        hidden = ((self.args, f"torch_compile_{x}", None) for x in ("backend", "mode"))
        with replacing("transformers", *hidden):
            super().create_accelerator_and_postprocess()

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """Runs training pairs one at a time, so that no pair's length affects another's values."""
        with reference.keeping_frozen(self):
            if dataset is not self.train_dataset:
                return super()._precompute_ref_logps(dataset, name, batch_size)
            self._hook_calls.note("_precompute_ref_logps")
            secret_dropout = self._generators.as_global(self.args.process_index)
            with secret_dropout, reference.precomputing_alone(self):
                return super()._precompute_ref_logps(dataset, name, 1)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """Trainer's `prediction_step`, with frozen weights kept frozen if it switches adapters."""
        with reference.keeping_frozen(self):
            return super().prediction_step(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """Trainer's `train`. The result's `training_loss` is NaN unless the loss is logged."""
        refusals.check_arguments(self.args, self.privacy.log_training_loss)
        refusals.check_trainer(self)
        self._hook_calls.start(self)
        has_noisy_loss = self.privacy.noisy_loss_bounds is not None
        self._noisy_loss = NoisyLoss(self.privacy) if has_noisy_loss else None
        with contextlib.ExitStack() as self._until_train_ends:
            for callback in filter(None, (self._hook_calls, self._noisy_loss)):
                self.add_callback(callback)
                self._until_train_ends.callback(self.pop_callback, callback)
            step = for_each_stack(self.training_step)
            with replacing("transformers", (self, "training_step", step)):
                result = super().train(*args, **kwargs)
        self._hook_calls.require("_prepare_for_training")  # In case Trainer ran no callbacks.
        if self.privacy.log_training_loss:
            return result
        loss = self._noisy_loss.mean() if self._noisy_loss else math.nan
        return result._replace(training_loss=loss)

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            "a private trainer cannot run hyperparameter_search, because every trial spends budget "
            "that its epsilon would leave out; tune on public data"
        )

    def set_initial_training_values(self, args: Any, dataloader: DataLoader[Any]) -> Any:
        self._hook_calls.note("set_initial_training_values")
        self._plan = Plan(self, dataloader)
        return super().set_initial_training_values(args, self._plan.step_counter())

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> tuple[torch.nn.Module, DataLoader[Any]]:
        self._hook_calls.note("_prepare_for_training")
        self._hook_calls.require("set_initial_training_values")
        if resume_from_checkpoint:
            self._hook_calls.require("_load_from_checkpoint")
        self._records.warn_of_uncounted_budgets(self.model, self.args.output_dir)
        self.model_wrapped = self.accelerator.prepare_model(self.model, evaluation_mode=True)
        self.create_optimizer()
        self._example_loss = compiled_if_asked(example_loss(self), self.args)
        key = (self.args.process_index, self.state.global_step)
        with self._generators.as_global(*key), warnings.catch_warnings():
            if resume_from_checkpoint:  # The target already includes the restored steps.
                warnings.filterwarnings("ignore", "target_epsilon counts from zero")
            self.optimizer, loader = self._plan.make_private(max_steps)
        if self._noisy_loss and self.privacy.target_epsilon is not None:
            self._noisy_loss.reserve_budget(self.optimizer)
        self._batches = itertools.chain.from_iterable(itertools.repeat(loader))
        self._until_train_ends.callback(delattr, self, "_batches")  # Stops the loader's workers.
        if self.args.max_grad_norm not in (0, transformers.TrainingArguments.max_grad_norm):
            clip = functools.partial(_clip_noisy_gradient, self.args.max_grad_norm)
            hook = self.optimizer.original_optimizer.register_step_pre_hook(clip)
            self._until_train_ends.callback(hook.remove)
        # Marking the model as prepared keeps DDP off it, since the engine sums the gradients.
        private = self.optimizer
        with replacing("accelerate", (self.model, accelerate.PREPARED, True)):
            super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        if self.optimizer is not private:
            detail = "it replaced the private optimizer"
            raise unsupported("transformers", "Trainer._prepare_for_training", detail)
        return self.model, self._plan.step_counter()

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], None]:
        """Returns the next Poisson batch, as one part for each accumulation step."""
        self._hook_calls.note("get_batch_samples")
        self._hook_calls.require("_prepare_for_training")
        if self.state.global_step >= self.state.max_steps:
            # Trainer would take one more step after resuming a finished run.
            self.control.should_training_stop = True
            return [], None
        self.optimizer.zero_grad()
        self._seedings_in_step = itertools.count()
        with self._secret_generators():
            parts = self._plan.parts_of(next(self._batches))
        if self.privacy.log_training_loss:
            # Trainer adds up the parts' losses, and averages the sums over the processes.
            rows = torch.tensor(float(sum(part.examples for part in parts)), device=device)
            self._mean_rows = self.accelerator.reduce(rows, "mean").clamp(min=1e-9)
        return parts, None

    def training_step(
        self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        """Adds one stack's clipped gradients. Returns zero unless `log_training_loss`."""
        self._hook_calls.note("training_step")
        self._hook_calls.require("get_batch_samples")
        model.train()
        self.optimizer.train()
        zero = torch.zeros((), device=self.args.device)
        if not trainers.find_batch_size(inputs):
            return zero
        with self._secret_generators():
            losses = self.optimizer.backward(self._example_loss, trainers.on_device(self, inputs))
        if (every := self.args.torch_empty_cache_steps) and self.state.global_step % every == 0:
            trainers.clear_device_cache()
        if self._noisy_loss:
            self._noisy_loss.add(losses)
        if not self.privacy.log_training_loss:
            return zero
        return losses.sum().to(zero) / self._mean_rows

    def _secret_generators(self) -> contextlib.AbstractContextManager[None]:
        """Seeds the global generators anew at each use, in a way that a resumed run repeats."""
        key = (self.args.process_index, self.state.global_step, next(self._seedings_in_step))
        return self._generators.as_global(*key)

    # Trainer calls these two before the step, when .grad is still empty.
    def _clip_grad_norm(self, model: torch.nn.Module) -> None:
        self._hook_calls.note("_clip_grad_norm")

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> None:
        self._hook_calls.note("_get_grad_norm")

    def floating_point_ops(self, inputs: Any) -> int:
        """Returns zero unless `log_training_loss`, because the count reveals the batch's tokens."""
        self._hook_calls.note("floating_point_ops")
        return super().floating_point_ops(inputs) if self.privacy.log_training_loss else 0

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Adds `epsilon`, and leaves out the training metrics that have no noise."""
        self._hook_calls.note("log")
        if self._computing_losses:
            warnings.warn(
                "compute_loss called log() on a training example, which has no noise, so "
                f"{sorted(logs)} are not logged; log them only when model.training is False",
                stacklevel=2,
            )
            return
        if not self.privacy.log_training_loss:
            removed = [name for name in _UNNOISED_METRICS if logs.pop(name, None) is not None]
            if self._noisy_loss and "loss" in removed:
                logs["loss"] = self._noisy_loss.mean_since_the_last_log()
            if self._noisy_loss and "train_loss" in removed:
                logs["train_loss"] = self._noisy_loss.mean()
        logs["epsilon"] = self._records.epsilon()
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Writes the privacy budget and report first, so that no weights are saved without them."""
        self._hook_calls.note("save_model")
        if self.args.should_save:
            folders = {Path(self.args.output_dir if output_dir is None else output_dir)}
            if self.args.push_to_hub:  # Trainer copies a checkpoint's weights there, to push them.
                folders.add(Path(self.args.output_dir))
            self._records.warn_of_uncounted_budgets(
                self.model, *(() if _internal_call else folders)
            )
            for folder in folders:
                self._records.write(folder)
        super().save_model(output_dir, _internal_call)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Adds the privacy report to the trainer's own model card."""
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            self._records.warn_of_uncounted_budgets(self.model)
            self._records.add_to_model_card(Path(self.args.output_dir))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._hook_calls.note("_load_from_checkpoint")
        if not (path := Path(resume_from_checkpoint, BUDGET_FILE)).is_file():
            raise ValueError(
                f"cannot resume from {resume_from_checkpoint}: it has no {BUDGET_FILE}, so its "
                "budget is unknown. To start from weights that saw only public data, load them "
                "with from_pretrained"
            )
        self.privacy_engine.load_state_dict(files.read(path, {}))
        super()._load_from_checkpoint(resume_from_checkpoint, model)


class PrivateTrainer(PrivateTrainerMixin, transformers.Trainer):
    """transformers' `Trainer` with DP-SGD. It also takes `privacy=PrivacyArguments(...)`."""


def _clip_noisy_gradient(bound: float, optimizer: torch.optim.Optimizer, *_: Any) -> None:
    torch.nn.utils.clip_grad_norm_([p for x in optimizer.param_groups for p in x["params"]], bound)
