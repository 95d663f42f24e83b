"""Checks the gradients on the first batch that has examples, before any budget is spent."""

from typing import Any

import torch

from torch_bridge._per_sample.for_engine import LossFn, verify_if_affordable


class FirstBatchCheck:
    def __init__(self, module: torch.nn.Module, verify: bool) -> None:
        self._module, self._is_due = module, verify

    def run(self, loss_fn: LossFn, batch: Any, microbatch_size: int | None, has_aux: bool) -> None:
        """Call this before each backward pass. It does nothing once a batch has passed."""
        if self._is_due:
            arguments = loss_fn, self._module, batch, microbatch_size, has_aux
            self._is_due = not verify_if_affordable(*arguments)
