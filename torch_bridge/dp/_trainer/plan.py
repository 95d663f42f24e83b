"""Turns a trainer's batch sizes and data loader into the engine's sample rate and loader."""

import math
import random
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader

from torch_bridge._compat import trainers
from torch_bridge._convert.api import convert_if_possible
from torch_bridge._per_sample.for_engine import SameGradient, attempt
from torch_bridge.dp._integrations.loader import original_of
from torch_bridge.dp._sampling.loader_settings import AnyDefaultDeviceLoader, settings_of
from torch_bridge.dp._sampling.plan import plan_sampling
from torch_bridge.dp._trainer import trl_losses
from torch_bridge.dp._trainer.batches import CollateInStacks, FetchedAlone, Part, cut_into_parts
from torch_bridge.dp._trainer.losses import example_loss
from torch_bridge.dp._trainer.padding import Padding, propose_padding


class Plan:
    """Sets up the sampling for one call of `train`. A unit is an example, or a whole group."""

    def __init__(self, trainer: Any, loader: DataLoader[Any]) -> None:
        """`loader` is the trainer's ordinary loader, which supplies the data set and collator."""
        self._trainer, args = trainer, trainer.args
        self._loader, self._groups = original_of(loader), _group_ids(trainer)
        self._units = plan_sampling(self._loader, None, self._groups, 1).units
        batches: Any = loader.batch_sampler
        if (size := batches.batch_size) != args.train_batch_size:
            raise ValueError(
                f"get_train_dataloader gives batches of {size}, but a private trainer samples by "
                f"per_device_train_batch_size, which is {args.train_batch_size}; make them equal"
            )
        self._batch_size: int = trainer.get_total_train_batch_size(args)
        given = trainer.privacy.microbatch_size
        self._microbatch: int = args.train_batch_size if given is None else given
        if self._batch_size > self._units:
            raise ValueError(
                "per_device_train_batch_size x gradient_accumulation_steps x processes is "
                f"{self._batch_size}, but must be at most the {self._units} "
                f"{'examples' if self._groups is None else 'groups'} to sample from"
            )

    def step_counter(self) -> DataLoader[Any]:
        """Returns a loader without data, whose length tells Trainer how many steps an epoch has.

        Trainer skips part of this loader when it resumes. The engine's loader, which has the real
        batches, keeps its own position.
        """
        args = self._trainer.args
        rounded = math.floor if args.dataloader_drop_last else math.ceil
        parts = rounded(self._units / self._batch_size) * args.gradient_accumulation_steps
        units: Any = range(self._units)
        return AnyDefaultDeviceLoader(units, batch_sampler=[[]] * parts, collate_fn=list)

    def make_private(self, steps: int) -> tuple[Any, DataLoader[Any]]:
        """Returns the private optimizer, and a loader that gives each batch as a list of stacks."""
        trainer = self._trainer
        privacy = trainer.privacy
        # A group's rows stay together.
        keeps_order = self._groups is not None
        collate = CollateInStacks(self._loader, keeps_order, trl_losses.takes_pairs(trainer))
        # Each epoch draws a seed for the workers. With the global generator, that draw would shift
        # a resumed run's other random numbers.
        generator = torch.Generator("cpu").manual_seed(random.getrandbits(64))
        settings = settings_of(self._loader, collate_fn=collate, generator=generator)
        loader = DataLoader(FetchedAlone(self._loader.dataset), self._batch_size, **settings)
        engine, budget = trainer.privacy_engine, {"noise_multiplier": privacy.noise_multiplier}
        make_private = engine.make_private
        if privacy.target_epsilon is not None:
            make_private = engine.make_private_with_epsilon
            budget = {
                "target_epsilon": privacy.target_epsilon,
                "target_delta": privacy.target_delta,
                "steps": steps,
            }
        _, optimizer, loader = make_private(
            module=trainer.model,
            optimizer=trainer.optimizer,
            data_loader=loader,
            sample_rate=self._batch_size / self._units,
            max_grad_norm=privacy.max_grad_norm,
            clipping=privacy.clipping,
            noise=privacy.noise,
            group_by=self._groups,
            microbatch_size=self._microbatch,
            convert=privacy.convert,
            verify=privacy.verify,
            **budget,
            **privacy.clipping_options,
        )
        if privacy.convert and (reference := trl_losses.reference_model(trainer)) is not None:
            convert_if_possible(reference)
        collate.padding = _checked_padding(trainer, optimizer, collate)
        return optimizer, loader

    def parts_of(self, stacks: list[Any]) -> list[Part]:
        count = self._trainer.args.gradient_accumulation_steps
        return cut_into_parts(stacks, count, self._microbatch)


def _checked_padding(trainer: Any, optimizer: Any, collate: CollateInStacks) -> Padding | None:
    """Returns a padding that leaves the gradients of synthetic examples unchanged, or None."""
    collator, first_row = trainer.data_collator, collate.first_row()
    if collator is transformers.default_data_collator or isinstance(
        collator, transformers.DefaultDataCollator
    ):
        return None  # They cannot pad, so the examples have one length already.
    if not (proposal := propose_padding(trainer, first_row)):
        return None
    padding, rows = proposal

    def keeps_gradients() -> bool:
        with attempt(), trainers.with_accumulation_steps_set(trainer):
            loss_fn = example_loss(trainer)
            is_same = SameGradient(loss_fn, trainer.model, False, optimizer.max_grad_norm)
            return all(is_same(as_batch(row), as_batch(padding(row))) for row in rows)
        return False

    def as_batch(row: Any) -> Any:
        return trainers.on_device(trainer, collate.as_batch_of_one(row))

    trainer.model.train()
    shards = optimizer._accumulator.shards
    is_safe = shards.compute(keeps_gradients)[0] if shards else keeps_gradients()
    return padding if is_safe else None


def _group_ids(trainer: Any) -> Any:
    group_by, dataset = trainer.privacy.group_by, trainer.train_dataset
    if not isinstance(group_by, str):
        if group_by is not None and (kind := trl_losses.trl_class(type(trainer))):
            raise ValueError(
                f"{kind.__name__} may drop or reorder examples, so group_by must be the name of a "
                "column"
            )
        return group_by
    if group_by not in dataset[0]:
        raise ValueError(f"group_by names {group_by!r}, but train_dataset has {list(dataset[0])}")
    if hasattr(dataset, "column_names"):  # A datasets.Dataset reads one column far faster.
        return list(dataset[group_by])
    return [dataset[i][group_by] for i in range(len(dataset))]
