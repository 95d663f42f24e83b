"""Where the files that earlier releases wrote are kept."""

from pathlib import Path

FOLDER = Path(__file__).parent / "format_1"
ADDITIONS = Path(__file__).parent / "format_1_additions"
