"""Makes sure that Trainer really calls the methods that the mixin overrides."""

from typing import Any

import transformers

from torch_bridge._compat.probes import unsupported

_LOOP = ("transformers", "Trainer's loop")
_IN_EACH_STEP = ("get_batch_samples", "training_step", "floating_point_ops", "_get_grad_norm")


class HookCalls(transformers.TrainerCallback):
    """Raises if Trainer skips one of the mixin's overrides, as a new release might.

    Each override reports its call with `note`. This callback checks at each of Trainer's events
    that the overrides which should have run by then have done so.
    """

    def __init__(self, mixin: type) -> None:
        self._mixin, self._called, self._exempt = mixin, set[str](), set[str]()

    def start(self, trainer: Any) -> None:
        """Begins a run. Methods that the user overrides are exempt, as they need not call ours."""
        self._called = set()
        self._exempt = {
            name
            for name, ours in vars(self._mixin).items()
            if getattr(getattr(trainer, name, None), "__func__", None) is not ours
        }

    def note(self, name: str) -> None:
        self._called.add(name)

    def require(self, *names: str, caller: tuple[str, str] = _LOOP) -> None:
        for name in names:
            if name not in self._called | self._exempt:
                detail = (
                    f"it did not call {name}, which a private trainer needs; if your subclass "
                    f"replaces a method that calls self.{name}, it must make that call too"
                )
                raise unsupported(*caller, detail)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.require("_prepare_for_training")

    def on_pre_optimizer_step(self, args: Any, *_: Any, **__: Any) -> None:
        expected = [*_IN_EACH_STEP, *(["_clip_grad_norm"] if args.max_grad_norm > 0 else [])]
        self.require(*expected)
        self._called -= set(expected)

    def on_log(self, *_: Any, **__: Any) -> None:
        self.require("log")

    def on_save(self, *_: Any, **__: Any) -> None:
        self.require("save_model")
        self._called.discard("save_model")
