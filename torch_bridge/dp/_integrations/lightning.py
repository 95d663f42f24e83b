"""Lets a private optimizer work inside Lightning's `LightningOptimizer`."""

from typing import Any

from torch_bridge._compat import lightning
from torch_bridge.dp._optimizer import PrivateOptimizer


class LightningAdapter(PrivateOptimizer):
    """Forwards attribute writes from Lightning's wrapper to the optimizer, and checks the strategy.

    The wrapper is a new subclass of the optimizer's own class, so our methods run on it. It
    forwards reads but not writes, so `step`, which runs on the optimizer itself, would never see a
    new `noise_multiplier`.
    """

    _has_checked_strategy = False

    def __setattr__(self, name: str, value: Any) -> None:
        wrapped = self._unwrapped()
        if wrapped is not self and name == lightning.STRATEGY:
            _check_setup(value)
            _take_loss_scale(wrapped, value)
            wrapped._has_checked_strategy = True
        if wrapped is self or name in vars(self):  # A wrapper keeps those that it was made with.
            super().__setattr__(name, value)
        else:
            setattr(wrapped, name, value)

    def _unwrapped(self) -> "LightningAdapter":
        own = vars(self)
        if "original_optimizer" in own:
            return self
        return next((x for x in own.values() if isinstance(x, LightningAdapter)), self)

    def _check_frameworks(self) -> None:
        if not (optimizer := self._unwrapped())._has_checked_strategy:
            lightning.refuse_if_run_by_trainer(optimizer)
        super()._check_frameworks()


def _take_loss_scale(optimizer: Any, strategy: Any) -> None:
    """Reads Lightning's loss scale now. In `step` it would arrive one backward pass too late."""
    scaler = getattr(strategy.precision_plugin, "scaler", None)
    if scaler is not None and optimizer.loss_scale is None:
        optimizer.loss_scale = scaler.get_scale()


def _check_setup(strategy: Any) -> None:
    module = strategy.lightning_module
    if module is None:
        return
    kinds = {kind.__name__ for kind in strategy.__class__.__mro__}
    if module.automatic_optimization:
        fault = (
            "automatic optimization, which calls loss.backward(). Set self.automatic_optimization "
            "= False, and call optimizer.backward(loss_fn, batch) and optimizer.step() in "
            "training_step"
        )
    elif kinds & {"DeepSpeedStrategy", "FSDPStrategy", "XLAStrategy", "XLAFSDPStrategy"}:
        fault = f'{strategy.__class__.__name__}, which sums unclipped gradients; use strategy="ddp"'
    elif "DDPStrategy" in kinds and lightning.trains_in_child_processes(strategy):
        fault = (
            "ddp_spawn, ddp_fork or ddp_notebook, because the spent budget would stay in the child "
            'processes and be lost when fit returns; use strategy="ddp"'
        )
    elif "DDPStrategy" in kinds and lightning.uses_distributed_sampler(module.trainer):
        fault = (
            "use_distributed_sampler=True, because the private data loader already gives each "
            "process its share; pass use_distributed_sampler=False to the Trainer"
        )
    else:
        return
    raise ValueError(f"a private optimizer cannot run under Lightning's {fault}")
