"""The ledger, tied to torch's data loader and optimizer and to Opacus' accountants."""

import math
import weakref
from collections.abc import Mapping
from typing import Any

from jaxattn._accounting import ledger
from jaxattn._accounting.accountant import Accountant, Bound
from jaxattn._accounting.history import History
from jaxattn._accounting.ledger import ACCOUNTANT, COUNTS
from jaxattn._accounting.progress import Progress
from jaxattn._accounting.report import Settings
from jaxattn._mechanisms.sampling import Position
from torch_bridge.dp._accounting import opacus_bounds
from torch_bridge.dp._accounting.earlier_stages import EarlierStages
from torch_bridge.dp._randomness import Randomness
from torch_bridge.dp._sampling.loader import PoissonLoader

BUDGET = "jaxattn"  # A key in the first parameter group, which any torch optimizer saves and loads.


class Ledger(ledger.Ledger):
    """Adds the data loader's position, optimizer states and Opacus' accountants to the ledger."""

    randomness: Randomness
    settings = Settings()  # The latest run's, for the report.
    earlier_stages: EarlierStages | None = None

    def __init__(self, accountant: Any, randomness: Randomness) -> None:
        super().__init__(accountant, randomness)
        self._loader: PoissonLoader | None = None
        self._resumed = Position(0, 0)

    def draw_from(self, loader: PoissonLoader) -> None:
        """Begins a run on `loader`, and retires the previous loader, which would repeat batches."""
        if self._loader is not None:
            self._loader.batch_sampler.replaced = True
        if self._resumed.next_batch == self.randomness.batches:
            loader.batch_sampler.resume(self._resumed)
        # A new run has its own settings, and its data may put an example in another pool.
        if not self._is_just_loaded:
            self.update_mechanism(adaptive_bound=None, loss_scale=None, segment=None)
        self._loader, self._is_just_loaded = loader, False

    def warn_of_earlier_stages(self, stacklevel: int) -> None:
        if self.earlier_stages:
            self.earlier_stages.warn_if_uncounted(self, stacklevel + 1)

    def spend(self, noise_multiplier: float, sample_rate: float) -> None:
        super().spend(noise_multiplier, sample_rate)
        if self.earlier_stages:
            self.earlier_stages.record(self)

    def has_custom_accountant(self) -> bool:
        if type(self.accountant).__module__.startswith("opacus."):
            return "step" in vars(self.accountant)
        return super().has_custom_accountant()

    def bound_of(self, history: History, delta: float) -> Bound:
        if isinstance(self.accountant, Accountant):
            return super().bound_of(history, delta)
        return opacus_bounds.bound_of(self.accountant.mechanism(), history, delta)

    def true_bound(self, delta: float) -> Bound:
        bound = self.bound(delta)
        if self.only_estimates() and self.accountant.history and math.isfinite(bound.epsilon):
            return opacus_bounds.bound_of("prv", self.accountant.history, delta)
        return bound

    def only_estimates(self) -> bool:
        return self.accountant.mechanism() == "gdp" and not self.has_custom_accountant()

    def least_noise(self, epsilon: float, delta: float, rate: float, steps: int) -> float:
        if isinstance(self.accountant, Accountant):
            return super().least_noise(epsilon, delta, rate, steps)
        return opacus_bounds.least_noise(self.accountant.mechanism(), epsilon, delta, rate, steps)

    def parse_for_any_accountant(self, state: Mapping[str, Any]) -> Progress:
        """Like `parse`, but accepts a state that another kind of accountant wrote."""
        accountant = {**state[ACCOUNTANT], "mechanism": self.accountant.mechanism()}
        return self.parse({**state, ACCOUNTANT: accountant})

    def merge_from_optimizer(self, state: Mapping[str, Any]) -> None:
        """Like `merge`, but starts a whole epoch, since frameworks skip finished steps anyway."""
        saved = self.parse_for_any_accountant(state)
        # Frameworks reload the current state, to move it between devices.
        if (saved.history, state[COUNTS]) != (self.accountant.history, self.state_dict()[COUNTS]):
            self.merge(saved._replace(position=Position(saved.position.next_batch, 0)))

    def take_from(self, optimizer: Any) -> None:
        """Merges the budget that a private optimizer's state has left in a plain optimizer."""
        if BUDGET in (group := optimizer.param_groups[0]):
            self.merge_from_optimizer(*group[BUDGET])
            del group[BUDGET]

    def take_from_later_loads(self, optimizer: Any) -> None:
        """Makes the plain optimizer hand over any budget that it loads, while this ledger lives."""
        take_from = weakref.WeakMethod(self.take_from)

        def hook(loaded: Any) -> None:
            if take := take_from():
                take(loaded)

        # It comes first, or an earlier engine on this optimizer would take the loaded budget.
        handle = optimizer.register_load_state_dict_post_hook(hook, prepend=True)
        weakref.finalize(self, handle.remove)

    def require_accountable(self, history: History) -> None:
        if self.accountant.mechanism() == "gdp" and len({tuple(run[:2]) for run in history}) > 1:
            raise ValueError(
                'the "gdp" accountant would count only the last of these runs of steps, which '
                f'differ in noise or sample rate: {history}. Use accountant="prv"'
            )

    def _position(self) -> Position:
        return self._resumed if self._loader is None else self._loader.batch_sampler.position

    def _resume(self, position: Position) -> None:
        self._resumed = position
        super()._resume(position)
        if self._loader is not None:
            self._loader.batch_sampler.resume(position)
