"""Checks the gradients on the first batch that has some, before any budget is spent."""

import warnings
from typing import Any

import torch

from torch_bridge._per_sample.for_engine import LossFn, check_batch, is_out_of_memory

_SKIPPED = (
    "the check of the first batch's gradients was skipped, because even its cheapest form ran out "
    "of memory; run torch_bridge.verify on shorter examples or a smaller model of the same kind"
)


class FirstBatchCheck:
    """Runs `verify` on each batch until one has gradients to compare."""

    def __init__(self, module: torch.nn.Module, verify: bool) -> None:
        self._module, self._is_due = module, verify
        self._warned_of: set[str] = set()
        self._too_large: set[int | None] = set()  # The microbatch sizes that ran out of memory.

    def run(self, loss_fn: LossFn, batch: Any, microbatch_size: int | None, has_aux: bool) -> None:
        """Call this before each backward pass. It does nothing once a batch has passed."""
        if not self._is_due or microbatch_size in self._too_large:
            return
        try:
            outcome = check_batch(loss_fn, self._module, batch, microbatch_size, has_aux)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._warn(_SKIPPED)
            self._too_large.add(microbatch_size)
            return
        if outcome:
            for message in outcome.warnings:
                self._warn(message)
            self._is_due = outcome.needs_another_batch

    @property
    def may_refuse(self) -> bool:
        return self._is_due and not self._too_large

    def _warn(self, message: str) -> None:
        if message not in self._warned_of:
            warnings.warn(f"{message}. verify=False turns this check off.", stacklevel=3)
            self._warned_of.add(message)
