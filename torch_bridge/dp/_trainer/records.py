"""The budget and the privacy report beside a trainer's weights, and in its model card."""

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


class _Cached(NamedTuple):
    history: Any
    steps: int
    report: PrivacyReport


class Records:
    def __init__(self, engine: PrivacyEngine, delta: float) -> None:
        self._engine, self._delta = engine, delta
        self._cached: _Cached | None = None  # Epsilon can take seconds.
        self._warned_of: set[Path] = set()
        self._starts_from: dict[str, int] = {}  # The runs that trained the model's first weights.

    def warn_of_uncounted_budgets(self, model: Any, *destinations: str | Path) -> None:
        """Looks where the model was loaded from, and where this trainer will write."""
        source = getattr(model, "name_or_path", None)
        for folder in filter(None, (source, *destinations)):
            path = Path(folder, BUDGET_FILE).resolve()
            if path in self._warned_of or not path.is_file():
                continue
            if self._engine._ledger.counts(runs := self._runs_in(path)):
                continue
            self._warned_of.add(path)
            if folder is source:
                self._starts_from = runs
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
        """Under BandMF, most steps leave the history as it is, and so epsilon too."""
        if self._cached and self._cached.history == self._engine.accountant.history:
            return self._cached.report.epsilon
        return self._report().epsilon

    def write(self, folder: Path) -> None:
        """A model card that has the report is brought up to date, since the weights are new."""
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
            self._cached = _Cached(*progress, self._engine.report(self._delta))
        report = self._cached.report
        if ledger.counts(self._starts_from):
            return report
        return dataclasses.replace(report, not_covered=(_EARLIER_STAGE, *report.not_covered))

    def _runs_in(self, path: Path) -> dict[str, int]:
        """Reads a budget of any accountant. One that cannot be read is taken to be uncounted."""
        try:
            saved = self._engine._ledger.parse_for_any_accountant(files.read(path, {}))
        except (ValueError, LookupError, TypeError):
            return {str(path): 1}
        return history.lengths(saved.lineage, history.steps_in(saved.history))
