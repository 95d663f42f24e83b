"""Saves the privacy budget and report beside a trainer's weights, and in its model card."""

import copy
import dataclasses
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from jaxattn._accounting import history
from jaxattn._accounting.report import PrivacyReport
from torch_bridge.dp._accounting import files
from torch_bridge.dp._engine import PrivacyEngine

BUDGET_FILE, _REPORT_FILE, _MODEL_CARD = "privacy_state.pt", "privacy_report.json", "README.md"

_START, _END = "<!-- jaxattn privacy report -->", "<!-- end of the privacy report -->"
_SECTION = re.compile(f"{_START}.*?{_END}", re.DOTALL)
_EARLIER_STAGE = "the earlier private training of the weights that this run started from"


class _CachedReport(NamedTuple):
    """A report, with the accountant's history and the step count for which it was computed."""

    history: Any
    steps: int
    report: PrivacyReport


class Records:
    """Writes a trainer's privacy files, and warns of saved budgets that its epsilon leaves out."""

    def __init__(self, engine: PrivacyEngine, delta: float) -> None:
        self._engine, self._delta = engine, delta
        self._cached: _CachedReport | None = None  # Epsilon can take seconds.
        self._warned_of: set[Path] = set()
        self._earlier_runs: dict[str, int] = {}  # Those that trained the weights we started from.

    def warn_of_uncounted_budgets(self, model: Any, *destinations: str | Path) -> None:
        """Looks for budget files in the folder that the model came from, and in `destinations`."""
        source = getattr(model, "name_or_path", None)
        for folder in filter(None, (source, *destinations)):
            path = Path(folder, BUDGET_FILE).resolve()
            if path in self._warned_of or not path.is_file():
                continue
            if self._engine._ledger.includes_steps(runs := self._runs_in(path)):
                continue
            self._warned_of.add(path)
            if folder is source:
                self._earlier_runs = runs
            place = "the model was loaded from" if folder is source else "this trainer writes to"
            warnings.warn(
                f"{place} {folder}, whose {BUDGET_FILE} records private training that this "
                "trainer's epsilon leaves out. If that used the same people's data, count it with "
                f"trainer.privacy_engine.load_state_dict(torch.load({str(path)!r})) before "
                "train(), or continue that run with resume_from_checkpoint. Otherwise a second "
                "stage with the same seed repeats the first one's noise.",
                stacklevel=3,
            )

    def epsilon(self) -> float:
        """Returns epsilon, from the cache if the history is unchanged, as in most BandMF steps."""
        if self._cached and self._cached.history == self._engine.accountant.history:
            return self._cached.report.epsilon
        return self._report().epsilon

    def write(self, folder: Path) -> None:
        """Saves the budget and the report, and updates the report in an existing model card."""
        folder.mkdir(parents=True, exist_ok=True)
        files.write(self._engine.state_dict(), folder / BUDGET_FILE, {})
        self._report().save(folder / _REPORT_FILE)
        if (card := folder / _MODEL_CARD).is_file() and _START.encode() in card.read_bytes():
            self.add_to_model_card(folder)

    def add_to_model_card(self, folder: Path) -> None:
        section = f"{_START}\n## Differential privacy\n\n{self._report()}\n{_END}"
        card = folder / _MODEL_CARD
        text = card.read_text("utf-8") if card.is_file() else ""
        text, count = _SECTION.subn(lambda _: section, text)
        card.write_text(text if count else f"{text.rstrip()}\n\n{section}\n", "utf-8")

    def _report(self) -> PrivacyReport:
        ledger = self._engine._ledger
        progress = copy.copy(ledger.accountant.history), ledger.randomness.steps
        if not self._cached or self._cached[:2] != progress:
            self._cached = _CachedReport(*progress, self._engine.report(self._delta))
        report = self._cached.report
        if ledger.includes_steps(self._earlier_runs):
            return report
        return dataclasses.replace(report, not_covered=(_EARLIER_STAGE, *report.not_covered))

    def _runs_in(self, path: Path) -> dict[str, int]:
        """Returns a budget file's steps by run. An unreadable file counts as one unknown run."""
        try:
            saved = self._engine._ledger.parse_for_any_accountant(files.read(path, {}))
        except (ValueError, LookupError, TypeError):
            return {str(path): 1}
        return history.lengths(saved.lineage, history.steps_in(saved.history))
